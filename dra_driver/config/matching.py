"""Which group, or which pools, a device belongs to."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from dra_driver.config import node_selector
from dra_driver.config.schema import did_you_mean
from dra_driver.config.shared_plugin import ATTRIBUTE_OF, LINK_LAYERS
from dra_driver.model import (
    ATTRIBUTES,
    COMPUTE,
    FRONTEND,
    LATER_ATTRIBUTES,
    MAX_ATTRIBUTES,
    PCI_BUS_ID,
    Config,
    Device,
    DeviceState,
    Group,
    Link,
    Pool,
    Value,
)

Selector = Mapping[str, tuple[str, ...]]

DEFAULT_RESOURCES = ("nvidia.com/ib0", "nvidia.com/rdma0")
_NAMING = ("ifName", "netdevs", "rdmaDevice", "nodeGUID", "pfAddress", PCI_BUS_ID)
_OF_THE_PORT = ("rateGbps", "pkeys", "subnetPrefix")


def classify(
    config: Config,
    device: Device,
    link: Link,
    marks: Mapping[str, Value] | None = None,
    inherited: Group | None = None,
) -> DeviceState:
    """Finds the group or the pools of a device. Its health is for the caller to add.

    `marks` has the attributes that depend on the node's other NICs, such as the role. A VF has
    the `inherited` group if that has asked for the VFs of its PF.
    """
    marked = dataclasses.replace(device, attributes={**device.attributes, **(marks or {})})
    here = (group for group in config.groups if not node_selector.mismatch(config, group))
    group = inherited or next((group for group in here if _joins(marked, group)), None)
    if group and group.vfs and not inherited and device.virtual:  # Its PF is in no such group.
        group = dataclasses.replace(group, vfs=None)
    pools = tuple(pool for pool in config.pools if not pool_mismatch(device, pool))
    if not group and not pools:
        reason = device.unusable or _why_unmatched(config, marked)
    elif group and node_selector.is_undecided(config, group):
        # A later group could give it the subnet of another rack.
        reason = (
            f"group {group.name} has a nodeSelector, and this node's labels are not known: they "
            "come from the API server, through the agent"
        )
    elif not device.uverbs:
        reason = (
            "it has no uverbs node in /dev/infiniband: load the ib_uverbs module, and mount "
            "the host's /dev if this is a container"
        )
    else:
        reason = device.unusable
    placed = DeviceState(
        device=device, link=link, group=group, pools=pools, unavailable_reason=reason
    )
    return with_group(placed, device, marks)


def with_group(
    placed: DeviceState, device: Device, marks: Mapping[str, Value] | None
) -> DeviceState:
    """Gives the state the device's attributes, its group's, and as many of `marks` as fit."""
    group, marks = placed.group, dict(marks or {})
    attributes = {**device.attributes, **{k: v for k, v in marks.items() if k in ATTRIBUTES}}
    if group:
        attributes |= {**group.attributes, "group": group.name, "shared": group.shares > 1}
        marks |= {"role": group.role} if group.role else {}
    if marks.get("role") == FRONTEND:
        marks.pop("rail", None)
    # A VF has `replica`. A shared device has that too, or else its capacity.
    room = MAX_ATTRIBUTES - (placed.shares > 1) - device.virtual
    for name in LATER_ATTRIBUTES:
        if name in marks and len(attributes) < room:
            attributes.setdefault(name, marks[name])
    device = dataclasses.replace(device, attributes=attributes)
    return dataclasses.replace(placed, device=device, role=str(marks.get("role", COMPUTE)))


def follows_link(config: Config) -> bool:
    """Returns whether a change at a port can bring a device into a group."""
    selectors = (each for group in config.groups for each in (group.match, group.exclude))
    return any(key in _OF_THE_PORT for selector in selectors for key in selector)


def mismatch(device: Device, selector: Selector) -> str:
    """Returns the first key of `selector` that the device fails, as "wanted X, found Y", or ""."""
    for key, patterns in selector.items():
        value = ",".join(device.netdevs) if key == "netdevs" else device.attributes.get(key)
        text = (
            "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        )
        # A list attribute matches as a whole or by any one member.
        candidates = [text, *text.split(",")] if key in ("pkeys", "netdevs") else [text]
        if not any(fnmatchcase(each, pattern) for each in candidates for pattern in patterns):
            return _wanted(key, patterns, [text])
    return ""


def pool_mismatch(device: Device, pool: Pool) -> str:
    """Does for a pool what `mismatch` does.

    A pool has no globs, and matches any netdev of a NIC.
    """
    for key, wanted in pool.selectors.items():
        found = [str(device.attributes[ATTRIBUTE_OF[key]])]
        if key == "ifNames":
            found = list(dict.fromkeys([*found, *device.netdevs]))
        elif key == "linkTypes":
            found = [kind for kind, layer in LINK_LAYERS.items() if layer in found]
        if not set(filter(None, found)).intersection(wanted):
            return _wanted(key, wanted, found)
    return ""


def idle_excludes(config: Config, devices: Sequence[Device]) -> Iterator[str]:
    """Yields a warning for each `exclude` that names NICs, and misses those of this host."""
    for group in config.groups if devices else ():
        named = [(key, each) for key in _NAMING for each in group.exclude.get(key, ())]
        if not named or node_selector.mismatch(config, group):
            continue
        missed = [(k, each) for k, each in named if all(mismatch(d, {k: (each,)}) for d in devices)]
        for key, pattern in missed:
            hint = did_you_mean(pattern, (str(d.attributes.get(key, "")) for d in devices))
            yield f"group {group.name} excludes {key} {pattern}, which no NIC here has{hint}"
        if not missed and all(mismatch(device, group.exclude) for device in devices):
            yield f"group {group.name} excludes no NIC here, as a NIC must match every key"


def _joins(device: Device, group: Group) -> bool:
    excluded = bool(group.exclude) and not mismatch(device, group.exclude)
    return not excluded and not mismatch(device, group.match)


def _wanted(key: str, wanted: Iterable[str], found: Iterable[str]) -> str:
    return f"wanted {key} {' or '.join(wanted)}, found {' and '.join(found) or 'none'}"


def _why_unmatched(config: Config, device: Device) -> str:
    reasons = [
        f"{group.name}: "
        + (node_selector.mismatch(config, group) or mismatch(device, group.match) or "excluded")
        for group in config.groups
    ]
    reasons += [f"{pool.resource_name}: {pool_mismatch(device, pool)}" for pool in config.pools]
    kind = "pool" if config.pools else "group"
    return f"it matches no {kind} ({'; '.join(reasons) or 'the config has none'})"


def without_mixed_roles(states: Sequence[DeviceState]) -> list[DeviceState]:
    """Takes front-end ports out of a default resource name that also has rails on this node.

    NCCL uses every NIC that a pod has, so one slow port would hold back the whole job. Claims can
    still get such a port. A group that picks its devices by more than their link layer keeps them.
    """
    with_rails = {
        s.group.resource_name for s in states if s.group and s.offered and s.role == COMPUTE
    }

    def is_mixed_in(group: Group) -> bool:
        is_default = group.resource_name in DEFAULT_RESOURCES and group.match.keys() <= {
            "linkLayer"
        }
        return is_default and group.resource_name in with_rails

    return [
        dataclasses.replace(state, group=dataclasses.replace(state.group, resource_name=""))
        if state.role == FRONTEND and state.group and is_mixed_in(state.group)
        else state
        for state in states
    ]
