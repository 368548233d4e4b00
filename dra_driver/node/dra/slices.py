"""What the node's ResourceSlices should say: a pure function of the snapshot and the ledger."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.kube.dra_objects import Sharing, SliceDevice, Taint
from dra_driver.kube.withheld import Entry, Holder, fit, with_reason
from dra_driver.model import FRONTEND, UNHEALTHY_TAINT, Fault, Offer, Reason, Value
from dra_driver.node.inventory import holder_health
from dra_driver.node.inventory.tracker import Snapshot
from dra_driver.node.ledger import limits
from dra_driver.node.ledger.store import Hold
from dra_driver.service.logs import one_line

DEVICES_PER_SLICE = 64  # the API's limit once any device has a taint
_WITHDRAWN = (Reason.SPARE, Reason.EXPOSED)  # No toleration may get such a device.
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

    inputs: tuple[Offer, Sequence[Hold], Features, str]
    devices: list[SliceDevice | None]
    note: Entry | None


Parts = dict[str, _Part]


def needs_features(snapshot: Snapshot) -> bool:
    return any(o.for_claims and (o.fault or o.shares > 1) for o in snapshot.offers.values())


def contents(
    snapshot: Snapshot,
    held: Mapping[str, Sequence[Hold]],
    features: Features,
    parts: Parts | None = None,
) -> list[Content]:
    """Returns at least one slice, so that a node with no devices differs from one with no driver.

    A withdrawn device keeps its place, so a change of health rewrites one slice and not all.
    `parts` is kept between calls, so that a grant costs the work of one device.
    """
    result, places = [Content()], 0
    parts = {} if parts is None else parts
    for name in parts.keys() - snapshot.offers.keys():
        del parts[name]
    # The scheduler takes the first devices that fit, so front-end ports come last.
    for name, offer in sorted(snapshot.offers.items(), key=lambda each: each[1].role == FRONTEND):
        holds = held.get(name, ())
        if not (holds or (offer.offered and offer.group)):
            continue
        inputs = offer, holds, features, snapshot.boot
        if name not in parts or parts[name].inputs != inputs:
            devices = list(_devices(offer, holds, features))
            note = _withheld(offer, holds, snapshot.boot, complete=all(devices))
            parts[name] = _Part(inputs, devices, note)
        _, devices, note = parts[name]
        for n, device in enumerate(devices):
            if places and not places % DEVICES_PER_SLICE:
                result.append(Content())
            places += 1
            if device:
                result[-1].devices.append(device)
            if note and not n:
                result[-1].withheld.append(note)
    for content in result:
        content.withheld = fit(content.withheld)
    return result


def _devices(
    offer: Offer, holds: Sequence[Hold], features: Features
) -> Iterator[SliceDevice | None]:
    """Returns each place that the device takes in a slice, with None where it is withdrawn."""
    if not offer.for_claims:
        yield None
        return
    fault = offer.trouble or offer.fault
    listed = not fault or (features.taints and fault.reason not in _WITHDRAWN and not offer.gone)
    attributes = {key: _typed(value) for key, value in offer.device.attributes.items()}
    name = offer.device.name
    whole = SliceDevice(name=name, attributes=attributes)
    if offer.fault:
        whole["taints"] = [taint(offer.fault.reason)]
    if offer.shares > 1 and features.consumable_capacity:
        # The scheduler subtracts the shares that it knows of. We subtract all others.
        known = sum(1 for hold in holds if hold.grant.claim and hold.holding.unit == name)
        shares = min(offer.shares, known + limits.room(offer, holds))
        yield shared(whole, shares) if listed and shares else None
        return
    available = limits.open_units(offer, holds, "") if listed else set()
    for n, unit in enumerate(offer.units):
        # Replicas with one number are on distinct NICs, which a claim can ask for by matching it.
        own = attributes | {"replica": _typed(n)} if offer.shares > 1 else attributes
        yield {**whole, "name": unit, "attributes": own} if unit in available else None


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


def _typed(value: Value) -> dict[str, Value]:
    kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "string"
    return {kind: value}


def _withheld(offer: Offer, holds: Sequence[Hold], boot: str, *, complete: bool) -> Entry | None:
    """Returns what the slice alone would hide from `rdma-dra status` and from the controller."""
    outside = [hold for hold in holds if not hold.grant.claim]
    if offer.fault:
        fault = offer.fault
    elif not (offer.offered and offer.group):
        fault = Fault(Reason.HELD, f"{limits.describe(offer, holds)}, and is no longer offered")
    elif not offer.for_claims:
        fault = Fault(Reason.EXTENDED_RESOURCE_ONLY, "its group has dra: false")
    elif outside or not complete:
        fault = Fault(Reason.HELD, limits.describe(offer, outside or holds))
    else:
        return None
    attributes = offer.device.attributes
    entry: Entry = {
        "name": offer.device.name,
        "reason": str(fault.reason),
        "message": one_line(fault.message),
        "shares": max(offer.shares, len(holds)),
        # The first release reads a cordon as Held, and would count a tainted device as free.
        "forClaims": offer.for_claims and fault.reason is not Reason.CORDONED,
        "attributes": {key: attributes[key] for key in _SUMMARY if key in attributes}
        | {key: attributes[key] for key in _WHEN_SET if attributes.get(key)},
        "holders": [_holder(each, offer, boot) for each in sorted(outside, key=_unit)],
    }
    return with_reason(entry)


def _unit(hold: Hold) -> str:
    return hold.holding.unit


def _holder(hold: Hold, offer: Offer, boot: str) -> Holder:
    pods = [str(pod) for pod in hold.grant.pods]
    holder = Holder(unit=hold.holding.unit, resourceName=hold.grant.resource_name, pods=pods)
    if (fault := holder_health.fault(*hold, offer, boot)) and fault != offer.fault:
        holder["reason"], holder["message"] = str(fault.reason), fault.message
    return holder
