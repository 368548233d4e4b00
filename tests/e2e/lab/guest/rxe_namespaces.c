// SPDX-License-Identifier: GPL-2.0 OR Linux-OpenIB
/*
 * Lets Soft-RoCE carry traffic on an address in a pod, as a real NIC does.
 * rxe.sh appends this to the module's rxe_net.c.
 */
#include <net/netns/generic.h>

static unsigned int lab_slot;

/* A pod's macvlan or ipvlan, perhaps on a VLAN, has no device of its own. */
static struct rxe_dev *lab_device_below(struct net_device *upper)
{
	struct rxe_dev *found = NULL;
	int depth;

	for (depth = 0; depth < 2 && !found; depth++) {
		upper = dev_get_by_index_rcu(&init_net, dev_get_iflink(upper));
		if (!upper)
			break;
		found = rxe_get_dev_from_net(upper);
	}
	return found;
}

static struct socket *lab_listen(struct net *net, bool ipv6)
{
	struct socket *made = rxe_setup_udp_tunnel(net, htons(ROCE_V2_UDP_DPORT), ipv6);

	return IS_ERR(made) ? NULL : made;
}

static int lab_namespace_made(struct net *net)
{
	struct rxe_recv_sockets *own = net_generic(net, lab_slot);

	if (!net_eq(net, &init_net)) {
		own->sk4 = lab_listen(net, false);
		own->sk6 = lab_listen(net, true);
	}
	return 0;
}

static void lab_namespace_ended(struct net *net)
{
	struct rxe_recv_sockets *own = net_generic(net, lab_slot);

	rxe_release_udp_tunnel(own->sk4);
	rxe_release_udp_tunnel(own->sk6);
}

static struct pernet_operations lab_namespaces = {
	.init = lab_namespace_made,
	.exit = lab_namespace_ended,
	.id = &lab_slot,
	.size = sizeof(struct rxe_recv_sockets),
};

int rxe_net_init(void)
{
	int failure = stock_net_init();

	if (!failure && (failure = register_pernet_subsys(&lab_namespaces)))
		stock_net_exit();
	return failure;
}

void rxe_net_exit(void)
{
	unregister_pernet_subsys(&lab_namespaces);
	stock_net_exit();
}
