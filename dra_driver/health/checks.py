"""The health checks. Each is a pure function from one observation to the conditions that it finds.

`model/conditions.py` has each reason's precedence and effect, so the order here does not matter.
"""

from collections.abc import Callable, Iterator

from dra_driver.config import cautions
from dra_driver.health import error_history, holder_health, mtu, qos
from dra_driver.health.observation import Observation, Presence
from dra_driver.host import pf_or_vfs
from dra_driver.host.vf_pools import VfPool
from dra_driver.model import Condition, Device, Link, PortState, Reason

Check = Callable[[Observation], Iterator[Condition]]
CHECKS: list[Check] = []

DRIVER_LABEL = "network.nvidia.com/operator.mofed.wait"
_UNRESPONSIVE = Condition(
    Reason.UNRESPONSIVE,
    "the port's state cannot be read from sysfs: check dmesg for a firmware fault",
)


def check(function: Check) -> Check:
    CHECKS.append(function)
    return function


def run(seen: Observation) -> list[Condition]:
    return [condition for each in CHECKS for condition in each(seen)]


@check
def presence(seen: Observation) -> Iterator[Condition]:
    if seen.presence is Presence.GONE:
        yield holder_health.GONE
    elif seen.presence is Presence.MISSING:
        yield Condition(
            Reason.MISSING,
            "this node had it before, and it is not in /sys/class/infiniband: check dmesg and "
            f"lspci. If it was removed on purpose, run `rdma-dra forget {seen.state.device.name}` "
            "in the agent's pod",
        )
    elif seen.presence is Presence.BLOCKED:
        yield _UNRESPONSIVE


@check
def link_state(seen: Observation) -> Iterator[Condition]:
    device, link = seen.state.device, seen.state.link
    if seen.presence is Presence.PRESENT and (down := why_inactive(link, device)):
        idle_vf = pf_or_vfs.is_idle(seen.state)
        unused = (idle_vf or seen.baseline.never_used) and not seen.held
        if not unused or down.reason is not Reason.LINK_DOWN:
            yield down
        elif idle_vf:
            yield Condition(Reason.SPARE, f"it is an idle VF: {_cure(link, device)}")
        else:
            message = "it is a spare port, which has never been up: connect it to use it"
            yield Condition(Reason.SPARE, message)


@check
def pf_link(seen: Observation) -> Iterator[Condition]:
    """A VF can be set to show a link whatever its cable does. A PF that is off may have one."""
    link = seen.pf_link
    if seen.state.link.active and link and link.state == PortState.DOWN and not link.switched_off:
        yield Condition(
            Reason.LINK_DOWN, "the link of its PF is down: check the cable and the switch port"
        )


@check
def vf_pool(seen: Observation) -> Iterator[Condition]:
    """The PF speaks for its pool, so that one cause gives one message."""
    device, group = seen.state.device, seen.state.group
    if not (seen.state.offered and group and (wanted := group.vfs) and device.pci_path):
        return
    pool = seen.node.vf_pools.get(device.function_name)
    if device.attributes["isVF"]:
        if not (pool and pool.is_ready(device, wanted)):
            yield Condition(
                Reason.RECONFIGURING,
                "it has yet to get its group's `vfs` settings: it gets them once no pod holds it",
            )
    elif not device.virtual:
        yield _of_pool(pool or VfPool(), wanted.count)


def _of_pool(pool: VfPool, count: int) -> Condition:
    if pool.problem:
        return Condition(Reason.MISCONFIGURED, pool.problem)
    if pool.waits_for:
        message = f"its pool of {count} VFs waits for {pool.waits_for}: it is made when that ends"
        return Condition(Reason.RECONFIGURING, message)
    return Condition(Reason.RECONFIGURING, f"its {count} VFs are being made: see the agent's log")


@check
def link_rate(seen: Observation) -> Iterator[Condition]:
    link, least, baseline = seen.state.link, seen.state.min_rate_gbps, seen.baseline
    runs, cure = f"the link runs at {link.rate_gbps:g} Gb/s", "the switch port's speed"
    if link.active and link.rate_gbps < least:
        message = f"{runs}, below minRateGbps {least:g}: check the cable and {cure}"
        yield Condition(Reason.SLOW_LINK, message)
    elif link.active and 0 < link.rate_gbps < baseline.rate_gbps and not (least or link.lost):
        yield Condition(
            Reason.SLOW_LINK,
            f"{runs}, and {baseline.rate_source}: check the cable and {cure}. If it is meant, "
            "give its group a minRateGbps",
        )


@check
def degraded(seen: Observation) -> Iterator[Condition]:
    link = seen.state.link
    if link.active and link.lost:
        cure = "check that cable and its switch port"
        yield Condition(Reason.DEGRADED, f"it has lost {' and '.join(link.lost)}: {cure}")
    if link.active and seen.baseline.pcie_fault:
        cure = "reseat the card, and compare LnkSta with LnkCap in `lspci -vv`"
        yield Condition(Reason.DEGRADED, f"{seen.baseline.pcie_fault}: {cure}")


@check
def link_errors(seen: Observation) -> Iterator[Condition]:
    limits, name = error_history.limits_of(seen.state), seen.state.device.function_name
    for counter in error_history.over_limit(seen.history, limits, seen.now):
        yield Condition(
            Reason.ERROR_RATE,
            f"{counter} rose by more than {limits[counter]} in an hour: clean or replace the "
            f"cable and its transceivers. It returns after a quiet hour, or after {_forget(name)}",
        )


@check
def slow_flapping(seen: Observation) -> Iterator[Condition]:
    """A link that is down is reported as LinkDown, whatever its past."""
    if seen.state.link.active and error_history.drops_often(seen.history, seen.now):
        yield Condition(
            Reason.FLAPPING,
            f"the link dropped {error_history.FLAP_DROPS} times within "
            f"{error_history.FLAP_WINDOW_HOURS} hours: replace the cable. It returns after "
            f"{error_history.FLAP_RECOVERY_HOURS} steady hours, or after "
            f"{_forget(seen.state.device.function_name)}",
        )


@check
def exposure(seen: Observation) -> Iterator[Condition]:
    present = seen.presence in (Presence.PRESENT, Presence.BLOCKED)
    if present and (leak := holder_health.exposure(seen.state.device, seen.openers)):
        yield leak


@check
def cordon(seen: Observation) -> Iterator[Condition]:
    """A VF is cordoned with its PF, since they have one cable."""
    device, cordons = seen.state.device, seen.node.cordons
    if message := cordons.get(device.name) or cordons.get(device.function_name):
        yield Condition(Reason.CORDONED, message)


@check
def driver(seen: Observation) -> Iterator[Condition]:
    """The Network Operator reloads ib_core, which takes every NIC with it."""
    if seen.node.driver_loading:
        yield Condition(
            Reason.DRIVER_NOT_READY,
            "the Network Operator's driver is not ready, as this Node has the label "
            f"{DRIVER_LABEL}=true: look at the operator's driver pod on this node",
        )


@check
def reachability(seen: Observation) -> Iterator[Condition]:
    """A VF is cut off with its PF. Probes say nothing new about a link that is down."""
    if seen.state.link.active:
        yield from seen.node.faults.get(seen.state.device.function_name, ())


@check
def small_mtu(seen: Observation) -> Iterator[Condition]:
    probed = seen.node.small_mtus.get(seen.state.device.name)
    if seen.state.link.active and (found := mtu.mismatch(seen.state, seen.rail_mtus, probed)):
        yield found


@check
def lossless_settings(seen: Observation) -> Iterator[Condition]:
    """A VF has the settings of its PF, and the traffic class of its own group."""
    port = seen.node.qos.get(seen.state.device.function_name)
    if port and seen.state.link.active and (found := qos.mismatch(seen.state, port)):
        yield found


@check
def worsening_link(seen: Observation) -> Iterator[Condition]:
    found = seen.node.link_errors.get(seen.state.device.function_name)
    if found and seen.state.link.active:
        yield found


@check
def ledger(seen: Observation) -> Iterator[Condition]:
    """Shared-plugin pools have no group and write no grants, so the ledger cannot fail them."""
    if not (seen.state.offered and seen.state.group):
        return
    if problem := seen.node.agent.ledger_problem:
        yield Condition(Reason.LEDGER_UNWRITABLE, problem)
    for grant_id, devices in seen.node.agent.damaged.items():
        if devices is None or seen.state.device.name in devices:
            yield Condition(
                Reason.LEDGER_DAMAGED,
                f"it may be held by {grant_id}, whose ledger file is damaged: it is handed out "
                "again once the agent has found that holder or seen it end",
            )
            return


@check
def pod_network(seen: Observation) -> Iterator[Condition]:
    """Finds what would leave a new pod without the interface or the tuning that its group gives."""
    device, group, agent = seen.state.device, seen.state.group, seen.node.agent
    if not (seen.state.offered and group) or seen.presence is not Presence.PRESENT:
        return
    if group.network and (why := cautions.unfit(device, group.network, shared=group.shares > 1)):
        yield Condition(Reason.MISCONFIGURED, f"it {why}")
    if agent.exclusive_netns and device.attributes["transport"] == "efa":
        yield Condition(
            Reason.MISCONFIGURED,
            "EFA cannot enter a pod's namespace, and the RDMA netns mode is exclusive: run "
            "`rdma system set netns shared` on the node",
        )
    need = group.nri_need(exclusive_netns=agent.exclusive_netns)
    if agent.nri_problem and (
        need := need or "its pods' memlock and variables" * agent.nri_required
    ):
        yield Condition(Reason.NRI_UNAVAILABLE, f"it needs NRI for {need}, and {agent.nri_problem}")


def why_inactive(link: Link, device: Device | None = None) -> Condition | None:
    """Returns None for an active port. With `device`, the cure fits that kind of device."""
    if link.state is None:
        return _UNRESPONSIVE
    if link.state in (PortState.INIT, PortState.ARMED):
        state = f"port {link.port} is in {PortState(link.state).name}"
        if device and device.attributes["transport"] == "iwarp":
            message = f"{state}, as its netdev has no IPv4 address: give {device.netdev} one"
            return Condition(Reason.LINK_DOWN, message)
        return Condition(
            Reason.NO_SUBNET_MANAGER,
            f"{state}, so no subnet manager has configured it: start one (opensm) or check the "
            "fabric's",
        )
    if link.active:
        return None
    detail = f", physical state {link.physical_state}" if link.physical_state else ""
    message = f"link down on port {link.port}{detail}: {_cure(link, device)}"
    return Condition(Reason.LINK_DOWN, message)


def _forget(name: str) -> str:
    return f"`rdma-dra forget {name}` in the agent's pod"


def _cure(link: Link, device: Device | None) -> str:
    if device and device.virtual and device.attributes["linkLayer"] == "InfiniBand":
        if pf_or_vfs.lacks_guid(device):
            return "this VF has no GUID. Have the driver make the VFs, with `vfs` in its PF's group"
        if link.physical_state == "LinkUp":
            return (
                "the link is good, but this VF is not on the fabric. Check that its GUID is "
                "unique, that its state is auto, and that the subnet manager has virtualization on"
            )
    if device and link.switched_off:
        return f"its interface is switched off. Run `ip link set {device.netdev} up`"
    return "check the cable, the switch port and that the interface is up"
