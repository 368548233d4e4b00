"""What the node's ResourceSlices should say: a pure function of the snapshot and the ledger."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.agent.allocator.availability import CLAIMS, availability, describe_holders
from dra_driver.agent.ledger.ledger import Holder
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish.device_order import DeviceOrder, Place
from dra_driver.health import holder_health
from dra_driver.kube import fields, withheld
from dra_driver.kube.dra_objects import Sharing, SliceDevice, Taint
from dra_driver.kube.withheld import Entry, fit
from dra_driver.model import FRONTEND, MAX_ATTRIBUTES, UNHEALTHY_TAINT, DeviceState
from dra_driver.runtime.logs import one_line

DEVICES_PER_SLICE = 64  # the API's limit once any device has a taint
_SUMMARY = ("rdmaDevice", "ifName", "group", "linkLayer", "rateGbps", "role", "rail", "simulated")
_WHEN_SET = ("pfAddress", "leafSwitch")  # `cordon` finds the VFs of a PF by the first.


@dataclass(frozen=True)
class Features:
    """Features says which gated fields the API server keeps. It drops the others in silence."""

    taints: bool = False
    consumable_capacity: bool = False


@dataclass
class Content:
    """Content is one slice's devices, and the entries of its withheld annotation."""

    devices: list[SliceDevice] = field(default_factory=list)
    withheld: list[Entry] = field(default_factory=list)


class _Part(NamedTuple):
    """_Part is what one device adds to the slices, with all that this depends on."""

    inputs: tuple[DeviceState, Sequence[Holder], Features, str]
    devices: list[SliceDevice | None]
    note: Entry | None
    places: list[Place]


@dataclass
class Memory:
    """Memory is kept between calls, so that a grant costs the work of one device, and no write."""

    parts: dict[str, _Part] = field(default_factory=dict)
    order: DeviceOrder = field(default_factory=DeviceOrder)


def needs_features(snapshot: Snapshot) -> bool:
    return any(
        o.for_claims and (o.conditions.blocking or o.shares > 1) for o in snapshot.states.values()
    )


def contents(
    snapshot: Snapshot,
    held: Mapping[str, Sequence[Holder]],
    features: Features,
    memory: Memory | None = None,
) -> list[Content]:
    """Returns at least one slice, so that a node with no devices differs from one with no driver.

    A withdrawn device keeps its place, so a change of health seldom moves another device.
    """
    memory = memory or Memory()
    parts, places = memory.parts, []
    entries: dict[str, tuple[SliceDevice | None, Entry | None]] = {}
    for name in parts.keys() - snapshot.states.keys():
        del parts[name]
    for name, state in snapshot.states.items():
        holders = held.get(name, ())
        if not (holders or (state.offered and state.group)):
            continue
        inputs = state, holders, features, snapshot.boot
        if name not in parts or parts[name].inputs != inputs:
            devices = list(_devices(snapshot, state, holders, features))
            note = _withheld(state, holders, snapshot.boot, complete=all(devices))
            parts[name] = _Part(inputs, devices, note, _places(state, holders, devices))
        _, devices, note, own = parts[name]
        places += own
        for n, (place, device) in enumerate(zip(own, devices, strict=True)):
            entries[place.name] = device, None if n else note
    result = [Content()]
    for n, (device, note) in enumerate(map(entries.__getitem__, memory.order.arrange(places))):
        if n and not n % DEVICES_PER_SLICE:
            result.append(Content())
        if device:
            result[-1].devices.append(device)
        if note:
            result[-1].withheld.append(note)
    for content in result:
        content.withheld = fit(content.withheld)
    return result


def _places(
    state: DeviceState, holders: Sequence[Holder], devices: Sequence[SliceDevice | None]
) -> list[Place]:
    taken, port = {each.granted.unit for each in holders}, state.device.function
    usable = len(holders) < state.shares and not state.conditions.blocking
    return [
        Place(unit, port, state.role == FRONTEND, bool(device) and usable and unit not in taken)
        for unit, device in zip(state.units, devices, strict=False)
    ]


def _devices(
    snapshot: Snapshot, state: DeviceState, holders: Sequence[Holder], features: Features
) -> Iterator[SliceDevice | None]:
    """Returns each place that the device takes in a slice, with None where it is withdrawn."""
    if not state.for_claims:
        yield None
        return
    # Where taints are kept, a device is listed if a claim that tolerates its taint would get it.
    available = availability(snapshot, state, holders, CLAIMS, lambda _: features.taints)
    name, virtual = state.device.name, state.device.virtual
    whole = SliceDevice(name=name, attributes=fields.typed_attributes(state.device.attributes))
    if blocking := state.conditions.blocking:
        whole["taints"] = [taint(blocking.reason)]
    if state.shares > 1 and features.consumable_capacity:
        # The scheduler subtracts the shares that it knows of. We subtract all others.
        known = sum(1 for holder in holders if holder.grant.claim and holder.granted.unit == name)
        shares = min(state.shares, known + available.room)
        own = _numbered(whole, state.vf_index, MAX_ATTRIBUTES - 1) if virtual else whole
        yield shared(own, shares) if shares and not available.unavailable_reason else None
        return
    for n, unit in enumerate(state.units, state.vf_index * state.shares):
        own = _numbered(whole, n, MAX_ATTRIBUTES) if virtual or state.shares > 1 else whole
        yield {**own, "name": unit} if unit in available.units else None


def _numbered(device: SliceDevice, replica: int, room: int) -> SliceDevice:
    """Devices with one `replica` are on distinct ports, so a claim can match on it."""
    if len(attributes := device["attributes"]) >= room:
        return device
    return {**device, "attributes": {**attributes, **fields.typed_attributes({"replica": replica})}}


def taint(value: str) -> Taint:
    return {"key": UNHEALTHY_TAINT, "value": str(value), "effect": "NoSchedule"}


def shared(device: SliceDevice, shares: int) -> SliceDevice:
    return {**device, **consumable(shares)}


def consumable(shares: int) -> Sharing:
    quantity = f"{shares // 1000}k" if shares and not shares % 1000 else str(shares)  # canonical
    # Without a default, a request that names no amount would take every share.
    policy = {"default": "1", "validValues": ["1"]}
    return {
        "allowMultipleAllocations": True,
        "capacity": {"shares": {"value": quantity, "requestPolicy": policy}},
    }


def _withheld(
    state: DeviceState, holders: Sequence[Holder], boot: str, *, complete: bool
) -> Entry | None:
    """Returns what the slice alone would hide from `rdma-dra status` and from the controller."""
    outside = [holder for holder in holders if not holder.grant.claim]
    written = [withheld.write_condition(each) for each in state.conditions]
    if written:
        first = written[0]
    elif not (state.offered and state.group):
        message = f"{describe_holders(state, holders)}, and is no longer offered"
        first = {"reason": withheld.HELD, "message": one_line(message)}
    elif not state.for_claims:
        first = {"reason": withheld.EXTENDED_RESOURCE_ONLY, "message": "its group has dra: false"}
    elif outside or not complete:
        message = describe_holders(state, outside or holders)
        first = {"reason": withheld.HELD, "message": one_line(message)}
    else:
        return None
    attributes = state.device.attributes
    entry: Entry = {
        "name": state.device.name,
        **first,  # type: ignore[typeddict-item]  # mypy wants Entry's optional keys in it too.
        "shares": max(state.shares, len(holders)),
        "forClaims": state.for_claims,
        "attributes": {key: attributes[key] for key in _SUMMARY if key in attributes}
        | {key: attributes[key] for key in _WHEN_SET if attributes.get(key)},
        "holders": [_holder(each, state, boot) for each in sorted(outside, key=_unit)],
    }
    if written[1:]:
        entry["also"] = written[1:]
    return entry


def _unit(holder: Holder) -> str:
    return holder.granted.unit


def _holder(holder: Holder, state: DeviceState, boot: str) -> withheld.Holder:
    pods = [str(pod) for pod in holder.grant.pods]
    item = withheld.Holder(unit=_unit(holder), resourceName=holder.grant.resource_name, pods=pods)
    if (own := holder_health.failure(*holder, state, boot)) and own not in state.conditions:
        item["reason"], item["message"] = str(own.reason), own.message
    return item


def unlisted(state: DeviceState, holders: Sequence[Holder], boot: str) -> Entry:
    """Returns the entry of a device on a node that offers nothing to claims."""
    entry = _withheld(state, holders, boot, complete=False)
    assert entry
    if not state.conditions:
        entry["reason"], entry["message"] = withheld.EXTENDED_RESOURCE_ONLY, ""
    return {**entry, "forClaims": False}
