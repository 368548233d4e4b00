#!/bin/bash
# rxe.sh RELEASE OUTPUT: run in a scratch node root, builds Soft-RoCE for Debian's kernel RELEASE
# with the changes that let it carry a pod's own address. CONTRIBUTING.md lists them.
set -euo pipefail
release=$1 output=$2
series=$(cut -d. -f1,2 <<<"$release")

apt-get install -y --no-install-recommends gcc-14 make libelf1t64 libssl3t64
mkdir /tmp/rxe && cd /tmp/rxe
# Unpacked, because installing the headers would install the kernel and build an initrd too.
base=${release%-amd64}
apt-get download "linux-headers-$release" "linux-headers-$base-common" "linux-kbuild-$base"
apt-get download "linux-source-$series=$(dpkg-deb -f linux-kbuild-*.deb Version)"
for package in *.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C /; done
tar -xf "/usr/src/linux-source-$series.tar.xz" --strip-components=5 --wildcards '*/infiniband/sw/rxe/*'

change() {
  local file=${2:-rxe_net.c}
  cp "$file" before
  sed -i -z -E "$1" "$file"
  ! cmp -s before "$file" || { echo "this kernel's $file has no match for $1" >&2; exit 1; }
}
change 's/(ip_route_output_key\()&init_net/\1dev_net(ndev)/'
change 's/(ipv6_dst_lookup_flow\()[^,]+,[^,]+,/\1dev_net(ndev), NULL,/'
change 's/static int rxe_udp_encap_recv/static struct rxe_dev *lab_device_below(struct net_device *);\n&/'
change 's/if \(!rxe && is_vlan_dev/if (!rxe) rxe = lab_device_below(ndev);\n&/'
change 's/case NETDEV_UNREGISTER:/& if (ndev->reg_state == NETREG_REGISTERED) break;/'
change 's/\n(int|void) rxe_(net_init|net_exit)\(/\nstatic \1 stock_\2(/g'
change 's/cpu_to_be16\(qp->src_port\)/cpu_to_be16(av->grh.flow_label ? rdma_flow_label_to_udp_sport(av->grh.flow_label) : qp->src_port)/g'
change 's/\n\terr = rxe_add\(/\n\trxe->ib_dev.dev.parent = lab_function_of(ndev);&/'
change 's/static struct rxe_recv_sockets recv_sockets;/&\nstatic struct device *lab_function_of(struct net_device *);/'
below='netif_is_macvlan(skb->dev) ? macvlan_dev_real_dev(skb->dev) : skb->dev'
change "s/(is_vlan_dev|vlan_dev_vlan_id)\(skb->dev\)/\1($below)/g" rxe_resp.c
change 's|#include "rxe.h"|#include <linux/if_macvlan.h>\n&|' rxe_resp.c
cat /tmp/rxe_namespaces.c >>rxe_net.c

make -j"$(nproc)" -C "/usr/src/linux-headers-$release" M="$PWD" CONFIG_DEBUG_INFO_BTF_MODULES= modules
x86_64-linux-gnu-strip --strip-debug -o "$output" rdma_rxe.ko
