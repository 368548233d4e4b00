"""The annotation in which a slice gives its devices' conditions and extended-resource holders.

The agent writes it, and the controller and `status` read it. They may be of different releases.
"""

import json
import logging
from collections.abc import Iterable
from typing import Annotated, NotRequired

from pydantic import AliasChoices, Field, TypeAdapter
from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this TypedDict.

from dra_driver.kube.objects import Metadata
from dra_driver.model import WITHHELD_ANNOTATION, Condition, Conditions, Reason, Value
from dra_driver.runtime.logs import one_line

log = logging.getLogger(__name__)

MAX_BYTES = 200 * 1024  # The API server refuses an object with 256 KiB of annotations.
# The reasons of an entry whose device has no condition.
HELD, EXTENDED_RESOURCE_ONLY = "Held", "ExtendedResourceOnly"


class WrittenCondition(TypedDict):
    """WrittenCondition is a Condition as JSON."""

    # A slice that version 0.1.0 wrote can have the true reason in `exactReason`.
    reason: Annotated[str, Field(validation_alias=AliasChoices("exactReason", "reason"))]
    message: str
    tolerated: NotRequired[bool]
    reportOnly: NotRequired[bool]


class Holder(TypedDict):
    """Holder has a device through an extended resource. Its pods are written namespace/name."""

    unit: str
    resourceName: str
    pods: list[str]
    reason: NotRequired[str]  # With `message`, a failure that only this holder has.
    message: NotRequired[str]
    units: NotRequired[Annotated[int, Field(le=1024)]]  # How many it has. Only the first is named.


class Entry(WrittenCondition):
    """Entry describes a device that has a condition, or that claims cannot have all of."""

    name: str
    also: NotRequired[list[WrittenCondition]]  # Its conditions after the first.
    shares: int
    forClaims: bool
    attributes: dict[str, Value]
    holders: list[Holder]


_ENTRY = TypeAdapter(Entry)


def write_condition(condition: Condition) -> WrittenCondition:
    written = WrittenCondition(reason=str(condition.reason), message=one_line(condition.message))
    if condition.tolerated:
        written["tolerated"] = True
    if not condition.tolerated and not condition.withholds:
        written["reportOnly"] = True
    return written


def conditions(entry: Entry) -> Conditions:
    if entry["reason"] in (HELD, EXTENDED_RESOURCE_ONLY):
        return Conditions()
    return Conditions(
        Condition(
            reason(c["reason"]), c["message"], c.get("tolerated", False), c.get("reportOnly", False)
        )
        for c in (entry, *entry.get("also", ()))
    )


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


def _entry(item: object) -> Entry | None:
    """Anyone who may write a slice may write anything here, so each entry is checked by itself."""
    try:
        return _ENTRY.validate_python(item)
    except ValueError:
        return None
