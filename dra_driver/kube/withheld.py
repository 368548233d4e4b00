"""The annotation in which a slice lists the devices that cannot be claimed now, and why.

The agent writes it, and the controller and `status` read it. They may be of different releases, so
`reason` only ever has a value that the first release knows: that release drops the whole annotation
when it meets another. A later reason goes in `exactReason`.
"""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import NotRequired, TypedDict

from dra_driver.kube.objects import Metadata
from dra_driver.model import WITHHELD_ANNOTATION, Reason, Value

log = logging.getLogger(__name__)

MAX_BYTES = 200 * 1024  # The API server refuses an object with 256 KiB of annotations.
_MAX_UNITS = 1024

# Each later reason maps to the nearest one that the first release knows.
_FIRST_RELEASE_REASON: Mapping[Reason, Reason] = {
    Reason.DEGRADED: Reason.SLOW_LINK,
    Reason.ERROR_RATE: Reason.FLAPPING,
    Reason.MISSING: Reason.GONE,
    Reason.UNREACHABLE: Reason.LINK_DOWN,
    Reason.DRIVER_NOT_READY: Reason.RECOVERING,
    Reason.SPARE: Reason.LINK_DOWN,
    Reason.CORDONED: Reason.HELD,
    Reason.EXPOSED: Reason.RECOVERING,
    Reason.REPLACED: Reason.GONE,
    Reason.UNAVAILABLE: Reason.UNRESPONSIVE,
}


class Holder(TypedDict):
    """Holder has a device through an extended resource. Its pods are written namespace/name."""

    unit: str
    resourceName: str
    pods: list[str]
    reason: NotRequired[str]  # With `message`, this is a fault that the entry's own does not show.
    message: NotRequired[str]
    units: NotRequired[int]  # It has this many, of which only the first is named.


class Entry(TypedDict):
    """Entry describes a device that is withdrawn, tainted, or partly held outside claims."""

    name: str
    reason: str
    exactReason: NotRequired[str]
    message: str
    shares: int
    forClaims: bool
    attributes: dict[str, Value]
    holders: list[Holder]


def with_reason(entry: Entry) -> Entry:
    """Returns the entry as it is written, with a later reason moved to `exactReason`."""
    known = _FIRST_RELEASE_REASON.get(Reason(entry["reason"]))
    return {**entry, "reason": str(known), "exactReason": entry["reason"]} if known else entry


def fit(entries: list[Entry]) -> list[Entry]:
    """Keeps the annotation within MAX_BYTES, so that no pod can stop a slice from being written."""
    if not entries or len(encode(entries)) <= MAX_BYTES:
        return entries
    entries = [{**entry, "holders": _by_pod(entry["holders"])} for entry in entries]
    most = max(len(entry["holders"]) for entry in entries)
    while most and len(encode(entries)) > MAX_BYTES:
        most = most * 3 // 4
        entries = [{**entry, "holders": entry["holders"][:most]} for entry in entries]
    return entries


def _by_pod(holders: list[Holder]) -> list[Holder]:
    merged: dict[tuple[str, ...], Holder] = {}
    for holder in holders:
        first = merged.setdefault((holder["resourceName"], *holder["pods"]), {**holder, "units": 0})
        first["units"] += 1
    return list(merged.values())


def encode(entries: Iterable[Entry]) -> str:
    return json.dumps(list(entries))


def decode(metadata: Metadata) -> list[Entry]:
    """Returns the entries that can be read. The API server does not check annotations."""
    try:
        items = json.loads(metadata.get("annotations", {}).get(WITHHELD_ANNOTATION, "[]"))
        entries = [_entry(item) for item in items]
    except (ValueError, TypeError, RecursionError):
        entries = [None]
    if None in entries:
        log.warning("%s of %s is not all readable", WITHHELD_ANNOTATION, metadata.get("name"))
    return list(filter(None, entries))


def reason(text: str) -> Reason:
    """Returns UNAVAILABLE for a reason of a later release, so that the device never looks free."""
    try:
        return Reason(text)
    except ValueError:
        return Reason.UNAVAILABLE


def _entry(item: Entry) -> Entry | None:
    """Checks the type of each field, since anyone who may write a slice may write anything here."""
    try:
        entry = Entry(
            name=str(item["name"]),
            reason=str(item["reason"]),
            message=str(item.get("message", "")),
            shares=int(item.get("shares", 1)),
            forClaims=bool(item.get("forClaims", item["reason"] != Reason.EXTENDED_RESOURCE_ONLY)),
            attributes=dict(item.get("attributes", {})),
            holders=[holder for each in item.get("holders", ()) for holder in _holders(each)],
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
    if "exactReason" in item:
        entry["exactReason"] = str(item["exactReason"])
    return entry


def _holders(item: Holder) -> list[Holder]:
    pods = [str(pod) for pod in item["pods"]]
    holder = Holder(
        unit=str(item.get("unit", "")), resourceName=str(item["resourceName"]), pods=pods
    )
    if "reason" in item:
        holder["reason"], holder["message"] = str(item["reason"]), str(item.get("message", ""))
    return [holder] * min(int(item.get("units", 1)), _MAX_UNITS)
