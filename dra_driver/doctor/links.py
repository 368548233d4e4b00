"""Whether each link is up, addressed, and like its peers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.config import cautions
from dra_driver.doctor.findings import Finding, Status, from_message, ok, problem, unknown, warning
from dra_driver.host import gids, sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.net import netns
from dra_driver.model import (
    COMPUTE,
    FRONTEND,
    HOST_SUBNET,
    Condition,
    DeviceState,
    Error,
    Group,
    Reason,
    Scope,
)

# The agent's messages for these reasons name people and pods, and a bundle is made for sharing.
_WITHOUT_NAMES = {
    Reason.CORDONED: "it is cordoned: `kubectl rdma` shows by whom and why",
    Reason.EXPOSED: "after a driver reload, another NIC's holder can open it: restart or delete "
    "the pod that `kubectl rdma` names",
}


def conditions(states: Sequence[DeviceState]) -> Iterator[Finding]:
    """Reports each condition of the NIC itself. `agent` and `networks` report the others."""
    for state in states:
        own = [each for each in state.conditions if each.rule.scope is not Scope.AGENT]
        if state.device.unusable:
            findings = [from_message(Status.OK, f"not offered, as {state.device.unusable}")]
        else:
            findings = [_finding(state, each) for each in own]
        for finding in findings or [ok(f"active at {state.link.rate_gbps:g} Gb/s")]:
            yield finding.about(state.device.kernel_name)


def agent(states: Sequence[DeviceState]) -> Iterator[Finding]:
    """Reports what keeps the running agent from giving out a healthy NIC."""
    for state in states:
        for each in state.conditions:
            if each.rule.scope is Scope.AGENT and each.reason is not Reason.MISCONFIGURED:
                yield _finding(state, each).about(state.device.kernel_name)


def networks(states: Sequence[DeviceState]) -> Iterator[Finding]:
    """Says beforehand what would keep a pod from getting its interface or its GID."""
    for state in states:
        findings = [
            _finding(state, c) for c in state.conditions if c.reason is Reason.MISCONFIGURED
        ]
        findings += [from_message(Status.WARNING, message) for message in cautions.of(state)]
        yield from (finding.about(state.device.kernel_name) for finding in findings)


def _finding(state: DeviceState, condition: Condition) -> Finding:
    # A device that does not answer has no attributes by which to join a group.
    matters = _in_use(state) or condition.reason is Reason.UNRESPONSIVE
    status = Status.PROBLEM if matters and not condition.tolerated else Status.WARNING
    message = _WITHOUT_NAMES.get(condition.reason, condition.message)
    return from_message(status if condition in state.conditions.alerting else Status.OK, message)


def pod_addresses(host_root: Path, states: Sequence[DeviceState]) -> Iterator[Finding]:
    """Says what each RoCE NIC gives a pod, and tries out each `subnet: host`."""
    interfaces = Interfaces(host_root)
    for state in states:
        device, group = state.device, state.group
        if not (group and state.offered) or state.gone or device.simulated:
            continue
        if finding := _pod_address(interfaces, state, group):
            yield finding.about(device.kernel_name)


def _pod_address(interfaces: Interfaces, state: DeviceState, group: Group) -> Finding | None:
    device, network = state.device, group.network or group.auto_network
    if not group.network and device.attributes["transport"] == "roce":
        if not network:
            return ok("its group's network is `none`, so a pod needs hostNetwork or Multus")
        reason = cautions.why_never_moved(device, shared=state.shares > 1, role=state.role)
        if not reason and not (device.netdev and interfaces.has_netdev(device)):
            return ok("its netdev is not on the host, as while a pod has it")
        if not (reason := reason or interfaces.why_in_use(device)):
            return ok("a pod gets its netdev, with the addresses and routes")
        if not network.subnet:
            cause = f"{device.netdev} {reason}, so a pod gets no interface on it"
            if state.role != COMPUTE:
                return ok(cause)
            cause += ", and cannot connect unless it has hostNetwork or one from Multus"
            return warning(cause, cautions.NEEDS_RANGE)
    if not network or network.subnet != HOST_SUBNET:
        return None
    try:
        return ok(f"pods get addresses in {interfaces.resolve(network, device).subnet}")
    except Error as error:
        return from_message(Status.PROBLEM, str(error))


def rates(states: Sequence[DeviceState]) -> Iterator[Finding]:
    active = [state for state in states if state.link.active]
    mute = _names(state for state in active if not state.link.rate_gbps)
    findings = [unknown("its rate cannot be read").about(*mute)] if mute else []
    for state in active:
        if slow := state.conditions.find(Reason.SLOW_LINK):
            findings.append(_finding(state, slow).about(state.device.kernel_name))
    if active:
        yield from findings or [ok("no link is too slow")]


def firmware(states: Sequence[DeviceState]) -> Iterator[Finding]:
    hardware = [o for o in states if o.device.pci_path or o.device.attributes["firmware"]]
    hardware = [state for state in hardware if not state.gone]
    known = [state for state in hardware if state.device.attributes["firmware"]]
    mute = _names(state for state in hardware if not state.device.attributes["firmware"])
    findings = [unknown("its firmware version cannot be read").about(*mute)] if mute else []
    for peers in _peers(known):
        versions = defaultdict(list)
        for state in peers:
            versions[str(state.device.attributes["firmware"])].append(state)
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


def roce_addresses(host: Host, states: Sequence[DeviceState]) -> Iterator[Finding]:
    for state in states:
        if state.device.attributes["transport"] == "roce" and state.link.active and _in_use(state):
            yield _roce_address(host, state).about(state.device.kernel_name)


def _roce_address(host: Host, state: DeviceState) -> Finding:
    network = state.group and (state.group.network or state.group.auto_network)
    if network and (subnet := network.subnet):
        source = "the host's subnet" if subnet == HOST_SUBNET else subnet
        return ok(f"each pod gets its own address, from {source}")
    if state.device.unusable:
        return unknown("it has no GID table")
    # NVIDIA's own driver shows a GID only to a reader in the namespace of its netdev.
    with netns.host_if_allowed(host.path):
        table, netdev = gids.table(host, state.device), state.device.netdev or "NETDEV"
    if not table:
        return unknown("its GID table cannot be read", f"run `ip address show {netdev}`")
    if routable := [gid for gid in table if not gid.automatic]:
        return ok(f"it has the address {routable[0].address}")
    if network and not state.device.netdev:
        return unknown("its netdev is not on the host, as while a pod has it")
    return Finding(
        # A VF usually gets its address inside a pod, from a CNI plugin.
        Status.WARNING if state.device.virtual or state.role == FRONTEND else Status.PROBLEM,
        "this RoCE port has no IP address, so it has only link-local GIDs",
        f"run `ip address add ADDRESS/PREFIX dev {netdev}`, or give its group a `network` with "
        "a subnet",
    )


def _in_use(state: DeviceState) -> bool:
    return bool(state.group or state.pools)


def _peers(states: Iterable[DeviceState]) -> list[list[DeviceState]]:
    """Groups the devices in use by their model, link layer and role, and keeps bonds apart."""
    kinds = defaultdict(list)
    for state in (each for each in states if _in_use(each) and not each.device.unusable):
        model = (state.device.attributes[key] for key in ("vendorID", "deviceID", "linkLayer"))
        kinds[(*model, state.device.board, state.role, state.device.bonded)].append(state)
    return list(kinds.values())


def _names(states: Iterable[DeviceState]) -> list[str]:
    return [state.device.kernel_name for state in states]
