"""Whether each link is up, addressed, and like its peers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dra_driver.config import cautions
from dra_driver.doctor import gids
from dra_driver.doctor.findings import Finding, Status, from_message, ok, problem, unknown, warning
from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.net import netns
from dra_driver.model import COMPUTE, FRONTEND, HOST_SUBNET, Error, Offer, Reason
from dra_driver.node.network.interfaces import Interfaces


def state(offers: Sequence[Offer]) -> Iterator[Finding]:
    for offer in offers:
        fault = offer.fault or offer.tolerated
        if offer.device.unusable:
            finding = from_message(Status.OK, f"not offered, as {offer.device.unusable}")
        elif fault and not fault.alarming:
            finding = from_message(Status.OK, fault.message)
        elif fault:
            # A device that does not answer has no attributes to join a group by.
            matters = offer.fault and (_in_use(offer) or fault.reason is Reason.UNRESPONSIVE)
            finding = from_message(Status.PROBLEM if matters else Status.WARNING, fault.message)
        else:
            finding = ok(f"active at {offer.link.rate_gbps:g} Gb/s")
        yield finding.about(offer.device.kernel_name)


def networks(offers: Sequence[Offer], exclusive: bool | None) -> Iterator[Finding]:
    """Says beforehand what would keep a pod from getting its interface or its GID."""
    for offer in offers:
        for message, fatal in cautions.of(offer):
            status = Status.PROBLEM if fatal else Status.WARNING
            yield from_message(status, message).about(offer.device.kernel_name)
        if exclusive and offer.offered and offer.device.attributes["transport"] == "efa":
            cause = "EFA cannot enter a pod's namespace, and the RDMA netns mode is exclusive"
            yield problem(cause, "run `rdma system set netns shared`").about(
                offer.device.kernel_name
            )


def pod_addresses(host_root: Path, offers: Sequence[Offer]) -> Iterator[Finding]:
    """Warns of RoCE NICs that give a pod no address, and tries out each `subnet: host`."""
    bare: dict[str, list[str]] = defaultdict(list)
    for offer in offers:
        device, group = offer.device, offer.group
        if not (group and offer.offered) or offer.gone or device.simulated:
            continue
        if group.network and group.network.subnet == HOST_SUBNET:
            try:
                subnet = Interfaces(host_root).resolve(group.network, device).subnet
                yield ok(f"pods get addresses in {subnet}").about(device.kernel_name)
            except Error as error:
                yield from_message(Status.PROBLEM, str(error)).about(device.kernel_name)
        elif not group.network and device.attributes["transport"] == "roce":
            bare[group.name] += [device.kernel_name] * (offer.role == COMPUTE)
    for name, devices in bare.items():
        if devices:
            yield warning(
                f"group {name} has no `network`, so a pod gets no address on these RoCE NICs, and "
                "cannot connect unless it has hostNetwork or an interface from Multus",
                "run `rdma-dra config init --helm`, which proposes one",
            ).about(*devices)


def rates(offers: Sequence[Offer]) -> Iterator[Finding]:
    active = [offer for offer in offers if offer.link.active]
    mute = _names(offer for offer in active if not offer.link.rate_gbps)
    findings = [unknown("its rate cannot be read").about(*mute)] if mute else []
    # Uplinks and storage ports of one model are often meant to differ.
    for peers in _peers(o for o in active if o.link.rate_gbps and o.role == COMPUTE):
        fastest = max(peers, key=lambda offer: offer.link.rate_gbps)
        findings += [
            (warning if offer.group and Reason.SLOW_LINK in offer.group.tolerate else problem)(
                f"the link runs at {offer.link.rate_gbps:g} Gb/s, and its peer "
                f"{fastest.device.kernel_name} at {fastest.link.rate_gbps:g}",
                "check the cable and the switch port's speed. If it is meant to be slower, give "
                "its group a minRateGbps",
            ).about(offer.device.kernel_name)
            for offer in peers
            if offer.link.rate_gbps < fastest.link.rate_gbps and not offer.min_rate_gbps
        ]
    if active:
        yield from findings or [ok("no link is slower than its peers")]


def firmware(offers: Sequence[Offer]) -> Iterator[Finding]:
    hardware = [o for o in offers if o.device.pci_path or o.device.attributes["firmware"]]
    hardware = [offer for offer in hardware if not offer.gone]
    known = [offer for offer in hardware if offer.device.attributes["firmware"]]
    mute = _names(offer for offer in hardware if not offer.device.attributes["firmware"])
    findings = [unknown("its firmware version cannot be read").about(*mute)] if mute else []
    for peers in _peers(known):
        versions = defaultdict(list)
        for offer in peers:
            versions[str(offer.device.attributes["firmware"])].append(offer)
        newest = max(versions, key=sysfs.natural)
        findings += [
            problem(
                f"mixed firmware: it has {version}, and its peer "
                f"{versions[newest][0].device.kernel_name} has {newest}",
                "give NICs of one model the same firmware",
            ).about(*_names(older))
            for version, older in versions.items()
            if version != newest
        ]
    if hardware:
        yield from findings or [ok("NICs of one model have the same firmware")]


def roce_addresses(host: Host, offers: Sequence[Offer]) -> Iterator[Finding]:
    for offer in offers:
        if offer.device.attributes["transport"] == "roce" and offer.link.active and _in_use(offer):
            yield _roce_address(host, offer).about(offer.device.kernel_name)


def _roce_address(host: Host, offer: Offer) -> Finding:
    if offer.group and offer.group.network and offer.group.network.subnet:
        subnet = offer.group.network.subnet
        source = "the host's subnet" if subnet == HOST_SUBNET else subnet
        return ok(f"each pod gets its own address, from {source}")
    if offer.device.unusable:
        return unknown("it has no GID table")
    # NVIDIA's own driver shows a GID only to a reader in the namespace of its netdev.
    with netns.host_if_allowed(Path(host.root or "/")):
        table, netdev = gids.table(host, offer.device), offer.device.netdev or "NETDEV"
    if not table:
        return unknown("its GID table cannot be read", f"run `ip address show {netdev}`")
    if routable := [gid for gid in table if not gid.automatic]:
        return ok(f"it has the address {routable[0].address}")
    return Finding(
        # A VF usually gets its address inside a pod, from a CNI plugin.
        Status.WARNING if offer.device.virtual or offer.role == FRONTEND else Status.PROBLEM,
        "this RoCE port has no IP address, so it has only link-local GIDs",
        f"run `ip address add ADDRESS/PREFIX dev {netdev}`, or give its group a `network` with "
        "a subnet",
    )


def _in_use(offer: Offer) -> bool:
    return bool(offer.group or offer.pools)


def _peers(offers: Iterable[Offer]) -> list[list[Offer]]:
    """Groups the devices in use by their model, link layer and role, and keeps bonds apart."""
    kinds = defaultdict(list)
    for offer in (each for each in offers if _in_use(each) and not each.device.unusable):
        model = (offer.device.attributes[key] for key in ("vendorID", "deviceID", "linkLayer"))
        kinds[(*model, offer.device.board, offer.role, offer.device.bonded)].append(offer)
    return list(kinds.values())


def _names(offers: Iterable[Offer]) -> list[str]:
    return [offer.device.kernel_name for offer in offers]
