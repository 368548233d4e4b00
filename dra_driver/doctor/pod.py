"""The checks of a container, from the inside.

sysfs lists every device of the host. Only the device nodes say which are this container's.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from dra_driver.doctor import findings, libraries, memlock, nccl
from dra_driver.doctor.addresses import local_addresses
from dra_driver.doctor.findings import Finding, Status, from_message, ok, problem, unknown, warning
from dra_driver.health import checks
from dra_driver.host import gids, sysfs
from dra_driver.host import ports as port_files
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.libraries import LIBRARIES, NCCL, Nic
from dra_driver.host.scan import discover
from dra_driver.model import Device

_NODES = "/dev/infiniband"
_NULL = os.makedev(1, 3)  # what a sample host's nodes are
_NOTHING_REQUESTED = problem(
    f"this container has no RDMA device: there is no uverbs node in {_NODES}",
    "ask for one. Either put `nvidia.com/rdma0: 1` (RoCE) or `nvidia.com/ib0: 1` (InfiniBand) in "
    "the container's resources.limits, or name a ResourceClaimTemplate for the DeviceClass "
    "`rdma-compute` in both the pod's resourceClaims and the container's resources.claims",
)
_GIVE_NETWORK = "give the group's `network` a subnet, or follow the pod's Event RdmaNoInterface"


def examine(root: Path, environment: Mapping[str, str]) -> findings.Report:
    host = Host(root)
    nodes = [n for n in sysfs.entries(host.root + _NODES) if n.startswith("uverbs")]
    granted = granted_ports(environment)
    if not nodes and not granted:
        return {"devices": [_NOTHING_REQUESTED]}
    own = [reading for reading in discover(host) if reading.device.uverbs]
    own.sort(key=lambda reading: sysfs.natural(reading.device.kernel_name))
    others = _not_held(host, [reading.device for reading in own], nodes, granted)
    if others is not None:
        own = [reading for reading in own if reading.device.kernel_name in granted]
        nodes = [Path(r.device.uverbs.path).name for r in own if r.device.uverbs]
    to_run: dict[str, findings.Check]
    if any(r.device.simulated for r in own) or any(_is_null(host, node) for node in nodes):
        ports = granted or {r.device.kernel_name: r.device.port for r in own}
        message = "simulated: a sample host's device carries no traffic"
        simulated = warning(message, "for real NICs, set the chart value `simulate: false`")
        to_run = {"devices": lambda: [simulated.about(*ports)]}
    else:
        ports = {reading.device.kernel_name: reading.device.port for reading in own}
        to_run = {
            "devices": partial(_devices, host, [r.device for r in own], nodes, granted),
            "rdma_cm": partial(_rdma_cm, host),
            "link": partial(_links, own),
            "gid": lambda: (_gid(host, r.device).about(r.device.kernel_name) for r in own),
            "libraries": partial(
                _libraries, host, [r.device for r in own], others or (), environment
            ),
            "pkey": partial(_partitions, host, [r.device for r in own], environment),
        }
    to_run["memlock"] = memlock.check
    if ports:
        to_run["NCCL_IB_HCA"] = partial(nccl.check, environment.get("NCCL_IB_HCA", ""), ports)
    return findings.run(to_run)


def granted_ports(environment: Mapping[str, str]) -> dict[str, int]:
    """Returns the kernel name and port in each of the driver's variables."""
    values = (v.rpartition(":") for k, v in environment.items() if k.startswith("RDMA_DEVICE_"))
    return {name: int(port) for name, _, port in sorted(values) if name and port.isdecimal()}


def _not_held(
    host: Host, visible: Sequence[Device], nodes: Sequence[str], granted: Mapping[str, int]
) -> list[str] | None:
    """Returns the devices beyond its grant if it has every node, as a privileged container has."""
    names = [device.kernel_name for device in visible]
    every = {n for n in sysfs.entries(f"{host.sys}/class/infiniband_verbs") if "uverbs" in n}
    if granted and granted.keys() <= set(names) and every <= set(nodes):
        return [name for name in names if name not in granted]
    return None


def _is_null(host: Host, node: str) -> bool:
    try:
        return Path(f"{host.root}{_NODES}/{node}").stat().st_rdev == _NULL
    except OSError:
        return False


def _devices(
    host: Host, own: Sequence[Device], nodes: Sequence[str], granted: Mapping[str, int]
) -> Iterator[Finding]:
    names = {device.uverbs.path: device.kernel_name for device in own if device.uverbs}
    for path, name in names.items():
        yield _opens(host, path).about(name)
    hidden = [node for node in nodes if f"{_NODES}/{node}" not in names]
    if hidden:
        yield problem(
            "its device is not visible in this network namespace, or has left the host",
            "run `rdma-dra doctor` on the node: exclusive RDMA netns mode needs NRI",
        ).about(*hidden)
    elif lost := [name for name in granted if name not in names.values()]:
        yield problem(
            "it was granted, but no node here leads to a device of that name",
            "delete the pod, so that it is allocated afresh",
        ).about(*lost)


def _opens(host: Host, path: str) -> Finding:
    try:
        os.close(os.open(host.root + path, os.O_RDWR))
    except OSError as error:
        return problem(
            f"{path} does not open ({error.strerror})",
            "get it through a claim or an extended resource, as a hostPath mount gives no access. "
            "If it came that way, check its mode, and run `rdma-dra doctor` on the node",
        )
    return ok(f"{path} opens")


def _rdma_cm(host: Host) -> Iterator[Finding]:
    if "rdma_cm" in sysfs.entries(host.root + _NODES):
        yield _opens(host, f"{_NODES}/rdma_cm")
    else:
        yield warning(
            f"{_NODES}/rdma_cm is missing, so programs that use librdmacm fail",
            "run `modprobe rdma_ucm` on the node, and create the pod again",
        )


def _links(own: Sequence[Reading]) -> Iterator[Finding]:
    for device, link in own:
        if fault := checks.why_inactive(link, device):
            yield from_message(Status.PROBLEM, fault.message).about(device.kernel_name)
        else:
            yield ok(f"active at {link.rate_gbps:g} Gb/s").about(device.kernel_name)


def _libraries(
    host: Host, own: Sequence[Device], others: Sequence[str], environment: Mapping[str, str]
) -> Iterator[Finding]:
    nics = [
        Nic("roce", gids=gids.table(host, d), steady=not d.bonded, name=d.kernel_name)
        for d in own
        if d.attributes["transport"] == "roce"
    ]
    yield from libraries.check(nics, local_addresses(host) or (), environment)
    yield from libraries.check_confinement(others, environment)


def _partitions(
    host: Host, own: Sequence[Device], environment: Mapping[str, str]
) -> Iterator[Finding]:
    """Libraries use slot 0 unless they are told, and two limited members cannot talk."""
    for device in own:
        if device.attributes["linkLayer"] != "InfiniBand" or not device.attributes["pkeys"]:
            continue
        port = f"{host.directory(device.kernel_name)}/ports/{device.port}"
        chosen, slot = environment.get(NCCL.pkey_index, "0"), port_files.full_member_slot(port)
        key = sysfs.hexadecimal(f"{port}/pkeys/{chosen}") if chosen.isdecimal() else None
        if key and key > 0x8000:
            finding = ok(f"it is a full member of partition {key:#06x}, at index {chosen}")
        elif slot is None:
            finding = problem(
                "it is only a limited member of its partitions, so it cannot reach its like",
                "have the subnet manager make it a full member",
            )
        else:
            finding = problem(
                f"the partition at index {chosen} cannot carry its traffic, and it is a full "
                f"member of {sysfs.text(f'{port}/pkeys/{slot}')} at index {slot}",
                f"set NCCL_IB_PKEY={slot}, or give other programs pkey index {slot}",
                details={"pkeyIndex": slot},
            )
        yield finding.about(device.kernel_name)
        for library in LIBRARIES if finding.status == Status.OK else ():
            index = environment.get(library.pkey_index, "0")
            if library.pkey_index and index != chosen:
                yield warning(
                    f"{library.name} uses partition index {index}, and NCCL uses {chosen}",
                    f"set {library.pkey_index}={chosen}",
                ).about(device.kernel_name)


def _gid(host: Host, device: Device) -> Finding:
    transport = device.attributes["transport"]
    if not transport:
        return unknown("its link layer cannot be read")
    if transport != "roce":
        return ok("use GID index 0: only RoCE needs another", details={"gidIndex": 0})
    table, local = gids.table(host, device), local_addresses(host)
    if local is None:
        return unknown("this namespace's addresses cannot be read", "mount /proc")
    own = [gid for gid in table if gid.address in local]
    if usable := [gid for gid in own if gid.kind == gids.ROCE_V2]:
        return _use(min(usable, key=lambda gid: (gid.automatic, gid.address.version, gid.slot)))
    if not all(gid.kind for gid in own):
        return unknown("the types of its GIDs cannot be read", "run `ibv_devinfo -v`")
    if own:
        return problem("this pod's GIDs are all RoCE v1", "enable RoCE v2 on the NIC")
    return _no_gid(device, table)


def _use(gid: gids.Gid) -> Finding:
    place = f" on {gid.netdev}" if gid.netdev else ""
    message = f"use GID index {gid.slot} ({gid.kind}, {gid.address}{place})"
    details: dict[str, str | int] = {"gidIndex": gid.slot, "address": str(gid.address)}
    if gid.automatic:
        return warning(f"{message}, which no router forwards", _GIVE_NETWORK, details=details)
    return ok(message, details=details)


def _no_gid(device: Device, table: Sequence[gids.Gid]) -> Finding:
    cause = "no GID belongs to an address of this pod, which has no addressed netdev on this NIC"
    hosts = [gid for gid in table if gid.kind == gids.ROCE_V2 and not gid.automatic]
    if hosts and not device.pci_path:
        return warning(
            f"{cause}. rping and all else that uses rdma_cm fails, and other programs take the "
            f"host's GID index {hosts[0].slot} ({hosts[0].address})",
            _GIVE_NETWORK,
        )
    return problem(f"{cause}, so RoCE connections fail", _GIVE_NETWORK)
