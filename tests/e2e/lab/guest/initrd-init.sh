#!/bin/busybox sh
# Mounts the node's disk and the host's share, and hands over to the init in the share.
set -e
/bin/busybox --install -s /bin
if [ -n "${LAB_PROBE:-}" ]; then
  echo "the guest runs"
  poweroff -f
fi
mount -t devtmpfs dev /dev
for module in /lib/modules/*/crc32*_generic.ko; do
  [ ! -f "$module" ] || insmod "$module"
done
modprobe -a virtio_pci virtio_blk ext4 9pnet_virtio 9p
until [ -b /dev/vdb ]; do sleep 0.1; done
mount -t ext4 -o noatime,nobarrier /dev/vda /new
mkdir -p /new/lab /new/var/lib/containerd
mount -t ext4 -o noatime,nobarrier /dev/vdb /new/var/lib/containerd
mount -t 9p -o trans=virtio,msize=512000 lab /new/lab
cp -a /usr/lib/modules /new/usr/lib/
cp /new/lab/init.sh /new/init
umount /dev
exec switch_root /new /bin/bash /init
