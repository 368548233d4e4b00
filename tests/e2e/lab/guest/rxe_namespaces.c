// SPDX-License-Identifier: GPL-2.0 OR Linux-OpenIB
/*
 * Lets Soft-RoCE carry traffic on an address in a pod, as a real NIC does, and makes each function
 * of an igb look like one of an RDMA NIC.
 * rxe.sh appends this to the module's rxe_net.c.
 */
#include <linux/rtnetlink.h>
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

/* The RDMA device of an igb or of its VF lies below that PCI function in sysfs. */
static struct device *lab_function_of(struct net_device *ndev)
{
	struct device *function = ndev->dev.parent;

	return function && str_has_prefix(dev_driver_string(function), "igb") ? function : NULL;
}

struct lab_arrival {
	struct work_struct work;
	struct net_device *ndev;
};

static void lab_add(struct work_struct *work)
{
	struct lab_arrival *arrival = container_of(work, struct lab_arrival, work);
	struct rxe_dev *existing = rxe_get_dev_from_net(arrival->ndev);

	rtnl_lock(); /* The netdev is whole once whoever registers it has let go. */
	rtnl_unlock();
	if (existing)
		ib_device_put(&existing->ib_dev);
	else if (arrival->ndev->reg_state == NETREG_REGISTERED)
		rxe_net_add("rxe%d", arrival->ndev);
	dev_put(arrival->ndev);
	kfree(arrival);
}

/* A real NIC's driver makes the RDMA device by itself. Here that must wait for the RTNL. */
static int lab_notify(struct notifier_block *block, unsigned long event, void *info)
{
	struct net_device *ndev = netdev_notifier_info_to_dev(info);
	struct lab_arrival *arrival;

	if (event != NETDEV_REGISTER || !net_eq(dev_net(ndev), &init_net) || !lab_function_of(ndev))
		return NOTIFY_DONE;
	arrival = kmalloc(sizeof(*arrival), GFP_KERNEL | __GFP_NOFAIL);
	INIT_WORK(&arrival->work, lab_add);
	arrival->ndev = ndev;
	dev_hold(ndev);
	schedule_work(&arrival->work);
	return NOTIFY_OK;
}

static struct notifier_block lab_arrivals = {.notifier_call = lab_notify};

int rxe_net_init(void)
{
	int failure = stock_net_init();

	if (!failure && (failure = register_pernet_subsys(&lab_namespaces)))
		stock_net_exit();
	return failure ?: register_netdevice_notifier(&lab_arrivals);
}

void rxe_net_exit(void)
{
	unregister_netdevice_notifier(&lab_arrivals);
	unregister_pernet_subsys(&lab_namespaces);
	stock_net_exit();
}
