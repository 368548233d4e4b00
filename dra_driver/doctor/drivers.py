"""Whether the kernel has what it takes to turn each NIC into a device node."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dra_driver.doctor.findings import Finding, Status, from_message, ok, problem, unknown
from dra_driver.host import nic_models, pci, roles, sysfs
from dra_driver.host.discovery import Host
from dra_driver.model import DeviceState


def devices(host: Host, states: Sequence[DeviceState], exclusive: bool | None) -> Iterator[Finding]:
    if any(state.device.simulated for state in states):
        yield Finding(
            Status.WARNING,
            f"this is a sample host: its {len(states)} devices are simulated, and carry no traffic",
            "for real NICs, set the chart value `simulate: false`",
        )
    elif states:
        present = [state for state in states if not state.gone]
        yield ok(f"{len(present)} found, {sum(state.offered for state in present)} offered")
    elif exclusive and any(
        name.startswith("uverbs") for name in sysfs.entries(f"{host.sys}/class/infiniband_verbs")
    ):
        yield unknown(
            "every RDMA device is inside a pod's network namespace",
            "run `rdma-dra doctor --in-pod` there",
        )
    else:
        yield from_message(Status.PROBLEM, host.why_empty())


def pci_drivers(host: Host, states: Sequence[DeviceState]) -> Iterator[Finding]:
    bus = f"{host.sys}/bus/pci/devices"
    if not Path(bus).is_dir():
        yield unknown(f"cannot list PCI devices, as {bus} does not exist", "check --host-root")
        return
    # A hardware bond is one RDMA device, on the first of its card's functions.
    bonded = {o.device.pci_path[-1][:-2] for o in states if o.device.bonded and o.device.pci_path}
    gpus = pci.gpus(host.sys)
    beside_gpus = {card for gpu in gpus for card in gpu.undriven_cards} - bonded
    rails = beside_gpus if roles.are_rails(len(beside_gpus), len(gpus)) else set()
    findings = []
    for address in sysfs.entries(bus):
        function = pci.Function(os.path.realpath(f"{bus}/{address}"), ("", address))
        family, card = nic_models.undriven(function.directory), address[:-2]
        if family and not (card in bonded and function.driver()):
            findings.append(_undriven(function, family, needed=not states or card in rails))
    yield from findings or [ok("no RDMA-capable NIC of a known model lacks its driver")]


def _undriven(function: pci.Function, family: nic_models.Family, *, needed: bool) -> Finding:
    model = f"{function.identifier('vendor')}:{function.identifier('device')}"
    load = f"run `modprobe -a {family.modules}`" if family.modules else "load its vendor's driver"
    if driver := function.driver():
        cause = f"is bound to {driver}, but has no RDMA device"
        cure = f"{load}, and check that RDMA is enabled in its firmware"
    else:
        cause, cure = "has no driver", f"{load}, and check dmesg if it does not bind"
    spare = family.plain_ethernet or bool(sysfs.link_name(f"{function.directory}/physfn"))
    status = Status.WARNING if spare and not needed else Status.PROBLEM
    return Finding(status, f"this RDMA-capable NIC ({model}) {cause}", cure, (function.address,))


def ib_uverbs(host: Host, states: Sequence[DeviceState]) -> Iterator[Finding]:
    lacking = [state.device.kernel_name for state in states if not state.device.uverbs]
    if states and not lacking:
        yield ok("every device has its uverbs node")
    elif not states and _is_loaded(host, "ib_uverbs", "infiniband_verbs"):
        yield ok("the module is loaded")
    else:
        loss = "no pod can get the device"
        yield _no_node(host, "ib_uverbs", "infiniband_verbs", "uverbs", loss).about(*lacking)


def rdma_ucm(host: Host) -> Iterator[Finding]:
    if "rdma_cm" in sysfs.entries(f"{host.root}/dev/infiniband"):
        yield ok("/dev/infiniband/rdma_cm exists")
    else:
        loss = "programs that use librdmacm fail"
        yield _no_node(host, "rdma_ucm", "misc/rdma_cm", "rdma_cm", loss)


def _is_loaded(host: Host, module: str, class_entry: str) -> bool:
    """A built-in module may have no entry in sys/module."""
    return Path(f"{host.sys}/module/{module}").is_dir() or bool(
        sysfs.entries(f"{host.sys}/class/{class_entry}")
    )


def _no_node(host: Host, module: str, class_entry: str, node: str, loss: str) -> Finding:
    shows_nodes = Path(f"{host.root}/dev").is_dir()
    loaded = _is_loaded(host, module, class_entry)
    if not loaded and (shows_nodes or Path(f"{host.sys}/module").is_dir()):
        return problem(
            f"the module {module} is not loaded, so {loss}",
            f"run `modprobe {module}`, and add it to /etc/modules-load.d",
        )
    if not shows_nodes:
        return unknown(
            f"cannot look for {node} nodes, as {host.root}/dev does not exist",
            "mount the host's /dev there",
        )
    return problem(
        f"{module} is loaded, but /dev/infiniband lacks the {node} node, so {loss}",
        f"mount the host's /dev if this is a container; else reload {module} and check dmesg",
    )
