#!/bin/bash
# kernel.sh SUITE: run in a scratch node root, makes /out/vmlinuz and /out/initrd from Debian's
# kernel. The initrd carries the modules, so that one node disk serves every kernel.
set -euo pipefail
suite=$1
modules=(
  virtio_pci virtio_blk virtio_net 9pnet_virtio 9p ext4 overlay
  bridge veth dummy macvlan ipvlan bonding 8021q sch_ingress cls_u32 act_gact sch_netem sch_tbf
  sch_prio igb igbvf
  rdma_rxe rdma_ucm ib_uverbs ib_umad
)

if [ "$suite" != trixie ]; then
  sed "s/ trixie / $suite /" /etc/apt/sources.list >/etc/apt/sources.list.d/kernel.list
fi
apt-get update
mkdir -p /out /tmp/kernel /tmp/initrd/{bin,dev,new,proc}
cd /tmp/kernel
# Newer kernels are split over several packages. Unpacking them spares their install scripts.
apt-get install --simulate --no-install-recommends -t "$suite" linux-image-amd64 |
  awk '$1 == "Inst" && $2 ~ /^linux-(base|binary|image|modules)-[0-9]/ {print $2}' |
  xargs apt-get download -t "$suite"
for package in *.deb; do dpkg-deb -x "$package" .; done
cp "$(find . -type f -name 'vmlinuz*' -print -quit)" /out/vmlinuz
version=$(ls usr/lib/modules)
ln -s usr/lib lib
depmod -b . "$version"

# Older kernels load these by algorithm name, so no dependency lists them.
modules+=($(find usr -name 'crc32*_generic.ko*' -printf '%f\n' | cut -d. -f1))
target=/tmp/initrd/usr/lib/modules/$version
mkdir -p "$target"
cp "usr/lib/modules/$version"/modules.{builtin,builtin.modinfo,order} "$target"
# Unpacked here, because that is slow under emulation.
modprobe -d "$PWD" -S "$version" -a --show-depends "${modules[@]}" |
  awk '$1 == "insmod" {print $2}' | sort -u |
  while read -r file; do xz -dc "$file" >"$target/$(basename "$file" .xz)"; done
# Later kernels have their own support for namespaces, and are tested as they are.
[ "$suite" != trixie ] || bash /tmp/rxe.sh "$version" "$target/rdma_rxe.ko"

cd /tmp/initrd
ln -s usr/lib lib
depmod -b . "$version"
cp /usr/bin/busybox bin/
install -m 755 /tmp/initrd-init.sh init
find . | busybox cpio -o -H newc >/out/initrd
