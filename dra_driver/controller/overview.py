"""The cluster's devices, their health and their holders, as `rdma-dra status` shows them."""

import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dra_driver.controller.cache import nodes
from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.nodes import Nic
from dra_driver.controller.cache.placement import Taint
from dra_driver.controller.explain.budget import Budget
from dra_driver.controller.explain.view import View
from dra_driver.controller.reader import Reader, Report
from dra_driver.kube.client import Client, Object
from dra_driver.model import DRIVER, Condition, Conditions, Reason, device_of

TAINTED = "Tainted"
# Reasons that withhold a device although nobody has to repair it.
OUT_OF_SERVICE = (*(reason for reason in Reason if not reason.rule.alerts), TAINTED)

_Holds = Sequence[tuple[Claim, Result]]
_UNLISTED = Conditions(
    [Condition(Reason.GONE, "a claim holds it, but the node no longer publishes it")]
)
_SETTLE_SECONDS = 0.5


class _Marks(NamedTuple):
    absence: tuple[str, str] | None
    taints: Mapping[str, Taint]


def fetch(client: Client, only: str | None = None) -> list[Object]:
    """Returns each node that publishes devices or has a claim allocated. It needs no controller."""
    return _look(Reader(client, only), only)


def follow(client: Client, only: str | None = None) -> Iterator[list[Object]]:
    """Yields what `fetch` would return, now and after each burst of changes."""
    reader, changed = Reader(client, only), threading.Event()
    reader.watch(changed.set)
    while True:
        changed.clear()
        yield _look(reader, only)
        changed.wait()
        time.sleep(_SETTLE_SECONDS)


def _look(reader: Reader, only: str | None) -> list[Object]:
    reports = reader.reports()
    found = describe(reader.view(reports), reports, only)
    latest = functools.cache(reader.config_digest)
    for config in filter(None, (node["config"] for node in found)):
        if digest := latest(config["source"]):
            config["current"] = config["digest"] == digest
    return found


def describe(view: View, reports: Mapping[str, Report], only: str | None = None) -> list[Object]:
    holds: dict[str, list[tuple[Claim, Result]]] = defaultdict(list)
    for claim in view.claims:
        for result in claim.results:
            holds[result.node].append((claim, result))
    names = view.nics.keys() | holds.keys() | {n for n, each in reports.items() if each.cordons}
    if only:
        names = {only} & (names | view.nodes.keys())
    return [_node(view, name, holds[name], reports.get(name, Report())) for name in sorted(names)]


def _node(view: View, name: str, holds: _Holds, report: Report) -> Object:
    absence = nodes.absence(name, view.nodes.get(name), published=name in view.nics)
    nics = dict(view.nics.get(name, {}))
    by_device: dict[str, list[tuple[Claim, Result]]] = defaultdict(list)
    for claim, result in holds:
        device = device_of(result.unit)
        by_device[device].append((claim, result))
        nics.setdefault(device, Nic(device, conditions=_UNLISTED))
    marks = _Marks(absence, _taints(view, name, nics))
    devices = [_device(nics[each], by_device[each], marks) for each in sorted(nics)]
    # The RdmaNode outlives the agent, so only a node that is present can vouch for its config.
    config = {**report.config._asdict(), "current": None} if report.config and not absence else None
    head = {"name": name, **_health(absence)}
    return {**head, "devices": devices, "cordons": report.cordons, "config": config}


def _taints(view: View, node: str, names: Iterable[str]) -> dict[str, Taint]:
    """Returns the taint of a DeviceTaintRule for each NIC that one selects."""
    rules = [rule for rule in view.taint_rules if rule.pool in ("", node)]
    found = {
        name: rule.taint
        for rule in rules
        for name in names
        if not rule.class_name and not rule.expressions and rule.names(DRIVER, node, name)
    }
    for device in view.devices(node) if rules else ():
        for taint in view.taints(device, Budget(math.inf)):
            if taint.rule and device.driver == DRIVER:
                found[device_of(device.name)] = taint
    return found


def held(device: Object) -> int:
    """Returns how many shares of a device of the overview are taken."""
    return sum(each.get("shares", 1) for each in device["holders"] if not each.get("adminAccess"))


def _device(nic: Nic, holds: _Holds, marks: _Marks) -> Object:
    conditions, taint = _conditions(nic, holds), marks.taints.get(nic.name)
    withheld_for = marks.absence or _summary(conditions.blocking)
    withheld_for = withheld_for or (taint and (TAINTED, f"tainted {taint}"))
    return {
        "name": nic.name,
        "rdmaDevice": nic.rdma_device,
        "ifName": nic.netdev,
        "group": nic.group,
        "linkLayer": nic.link_layer,
        "rateGbps": nic.rate_gbps,
        "role": nic.role,
        "rail": nic.rail,
        "leafSwitch": nic.leaf_switch,
        "pfAddress": nic.pf_address,
        "simulated": nic.simulated,
        **_health(withheld_for or _summary(next(iter(conditions), None))),
        "withheld": bool(withheld_for),
        "conditions": list(map(Condition.as_json, conditions)),
        "shares": nic.shares if nic.conditions is not _UNLISTED else None,
        "holders": list(_holders(nic, holds)),
    }


def _conditions(nic: Nic, holds: _Holds) -> Conditions:
    """Adds Replaced, which the node reports for a holder and not for the device."""
    if not (nic.conditions or nic.holders) and all(r.ready and r.ready.ok for _, r in holds):
        return nic.conditions
    of_units = (holder.failure for holder in nic.holders if holder.failure)
    of_claims = (
        Condition(Reason.REPLACED, result.ready.message.removeprefix(f"{nic.label}: "))
        for _, result in holds
        if result.ready and result.ready.reason == Reason.REPLACED
    )
    return Conditions.of([*nic.conditions, *of_units, *of_claims])


def _summary(condition: Condition | None) -> tuple[str, str] | None:
    return (str(condition.reason), condition.description) if condition else None


def _health(problem: tuple[str, str] | None) -> Object:
    reason, message = problem or ("", "")
    return {"healthy": not problem, "reason": reason, "message": message}


def _holders(nic: Nic, holds: _Holds) -> Iterable[Object]:
    for claim, result in holds:
        pods = [str(pod) for pod in claim.pods]
        entry: Object = {"claim": str(claim.ref), "pods": pods, "adminAccess": result.admin}
        shares = dict(nic.units).get(result.unit, 1)
        if shares > 1 and (DRIVER, result.node, result.unit) in claim.whole:
            entry["shares"] = shares
        yield entry
    for holder in nic.holders:
        yield {"resourceName": holder.resource_name, "pods": [str(pod) for pod in holder.pods]}
