"""One node as a QEMU guest: its configuration files and its command line."""

import json
import os
import subprocess
from pathlib import Path

from tests.e2e.lab import images, newer_qemu, topology

_CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  enable_cdi = true
  sandbox_image = "{images.PAUSE}"
  cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.nri.v1.nri"]
  disable = false
  # An emulated CPU on a busy machine can stall for longer than the default 2 s.
  plugin_request_timeout = "60s"
  plugin_registration_timeout = "60s"
"""
_KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 net.ifnames=0 mitigations=off cryptomgr.notests "
    # Emulated, fine-grained timers and the sampling of memory would take most of the CPU.
    "highres=off damon_stat.enabled=0 "
    # A guest that lives for one test run needs no hardening, auditing or pressure statistics.
    "init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off lsm=capability audit=0 "
    "psi=0 nowatchdog preempt=none "
    # QEMU 7.2 emulates CMPXCHG16B with stale flags, so the slab allocator can panic the guest.
    # QEMU 10 does not, but it runs these guests at little over half the speed.
    "clearcpuid=cx16 "
    "norandmaps"  # QEMU reuses translated code only when a program loads at the same address
)
_KVM = ("-accel", "kvm", "-cpu", "host", "-smp", "2")
# Emulating newer vector instructions is slower than going without them.
_TCG = ("-accel", "tcg", "-cpu", "Westmere", "-smp", "1")


def accelerator(kernel: Path) -> tuple[str, ...]:
    """QEMU's options for KVM if a guest runs under it, which nested hosts do not ensure."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return _TCG
    try:
        probe = subprocess.run(
            _qemu(kernel, _KVM, "LAB_PROBE=1"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=5,
        )
    except subprocess.TimeoutExpired:
        return _TCG
    return _KVM if b"the guest runs" in probe.stdout else _TCG


def command(
    variant: topology.Variant, number: int, kernel: Path, disks: list[Path], cpu: tuple[str, ...]
) -> list[str]:
    arguments = _qemu(
        kernel,
        cpu,
        f"LAB_NAME={topology.node_name(number)} LAB_ADDRESS={topology.address(number)} "
        f"LAB_RDMA_NETNS={variant.rdma_netns}",
    )
    if variant.sriov:
        arguments[:1] = newer_qemu.command()
    for disk in disks:  # with `snapshot`, writes go to a temporary file that has no name
        arguments += ["-drive", f"file={disk},format=raw,if=virtio,snapshot=on,cache=unsafe"]
    arguments += ["-virtfs", f"local,path={variant.share},mount_tag=lab,security_model=none"]
    for index, network in enumerate(topology.NETWORKS):
        mac = f"52:54:00:00:{index:02x}:{number:02x}"
        model = "virtio-net-pci"
        if variant.sriov and network == topology.NETWORKS[-1]:
            model = "igb,bus=igb-port"
            arguments += ["-device", "pcie-root-port,id=igb-port,chassis=1"]
        arguments += [
            *("-netdev", f"tap,id={network},ifname={network}-{number},script=no,downscript=no"),
            *("-device", f"{model},netdev={network},mac={mac},romfile="),
        ]
    return arguments


def write_files(variant: topology.Variant, number: int) -> Path:
    """Writes the tree that the node's init copies over its root, and returns its /etc."""
    etc = variant.share / topology.node_name(number) / "etc"
    files = {
        "hosts": f"127.0.0.1 localhost {topology.node_name(number)}\n",
        "resolv.conf": "",
        "machine-id": f"{number:032x}\n",
        "network.sh": _network_script(variant, number),
        "containerd/config.toml": _CONTAINERD,
        "cni/net.d/lab.conflist": json.dumps(_pod_network(number)),
        "kubelet.json": json.dumps(_kubelet(variant)),
    }
    for name, text in files.items():
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_text(text)
    return etc


def _qemu(kernel: Path, cpu: tuple[str, ...], variables: str) -> list[str]:
    return [
        "qemu-system-x86_64",
        *("-machine", "q35", "-m", "2560", *cpu),
        *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-kernel", str(kernel / "vmlinuz"), "-initrd", str(kernel / "initrd")),
        *("-append", f"{_KERNEL_OPTIONS} {variables}"),
    ]


def _network_script(variant: topology.Variant, number: int) -> str:
    lines = ["ip link set lo up", *["modprobe -a igb igbvf"] * variant.sriov]
    for index, network in enumerate(topology.NETWORKS):
        lines.append(f"ip link set eth{index} name {network} up")
        lines.append(f"ip address add {topology.address(number, network)}/24 dev {network}")
    lines.append(f"ip route add default via {topology.GATEWAY}")
    # The lab's Soft-RoCE adds itself to each function of an igb.
    for device, netdev in {} if variant.sriov else topology.RDMA_DEVICES.items():
        lines.append(f"rdma link add {device} type rxe netdev {netdev}")
    return "\n".join(lines) + "\n"


def _pod_network(number: int) -> dict:
    bridge = {
        "type": "bridge",
        "bridge": "cni0",
        "isDefaultGateway": True,
        "ipam": {"type": "host-local", "subnet": topology.pod_subnet(number)},
    }
    return {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]}


def _kubelet(variant: topology.Variant) -> dict:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": dict(variant.feature_gates),
        # Only the lab's own network namespace can reach a kubelet.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "makeIPTablesUtilChains": False,
        # Nothing answers there. With no address, the kubelet posts a warning at each sync of a pod.
        "clusterDNS": [topology.GATEWAY],
        # An image that was collected could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        # With nothing to evict for, the kubelet does not gather statistics every 10 s.
        "evictionHard": {},
        "localStorageCapacityIsolation": False,
    }
