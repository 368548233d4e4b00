#!/bin/bash
# PID 1 of a node. The LAB_ variables come from the kernel's command line, and /lab from the host.
set -e
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
mount --make-rshared /
ln -s /proc/self/fd /dev/fd

# QEMU drops its address caches at each switch between programs, so these get long turns. The
# kernel's threads, which carry Soft-RoCE's packets, keep their short ones and still preempt.
chrt --batch --sched-runtime 30000000 --pid 0 $$
# The nodes have memory to spare, and no CPU for Go's garbage collection or preemption signals.
export GOGC=400 GODEBUG=asyncpreemptoff=1
python3 -IS /lab/sealed_runc.py &

cp -r "/lab/$LAB_NAME/." /
hostname "$LAB_NAME"
modprobe -a virtio_net overlay bridge veth rdma_rxe rdma_ucm ib_uverbs ib_umad
mount -t configfs configfs /sys/kernel/config
# The mode can change only while there is no other network namespace.
rdma system set netns "$LAB_RDMA_NETNS"
bash -e /etc/network.sh
busybox nc -ll -p 2323 -e /bin/bash &

# As under systemd, a daemon that is killed comes back.
supervise() {
  while :; do
    while [ -e "/run/$1.stopped" ]; do sleep 0.2; done
    "$@" >>"/var/log/$1.log" 2>&1 &
    echo $! >"/run/$1.pid"
    wait $! || sleep 0.5
  done
}
supervise containerd &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.2; done
supervise kubelet --config=/etc/kubelet.json --kubeconfig=/etc/kubeconfig --node-ip="$LAB_ADDRESS" \
  --housekeeping-interval=10m -v=2 &
wait
