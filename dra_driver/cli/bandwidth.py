"""`rdma-dra check --bandwidth`. It gives the agents their tests itself, and needs no controller."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Collection, Mapping

from dra_driver import phrases
from dra_driver.cli import node_requests, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.controller.cache.rdma_nodes import RdmaNode
from dra_driver.fabric import documents, findings, overview, path_faults
from dra_driver.fabric.api import CORDONED, Nic, all_nics, device_in, node_of
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.bandwidth.survey import Outcome, Survey
from dra_driver.kube.client import RDMA_NODES, ApiError, Client, Object
from dra_driver.model import Error

_FIELD, _ROOM = "bandwidthChecks", 8
_MOST_ROWS = 64  # With more NICs than this, the table leaves out those that are fine.
_OLD_CRD = "the RdmaNode CRD has no bandwidth tests: upgrade the chart to this command's version"
_UNPROVEN = (
    "is slow, but three other nodes on its leaf did not show that the fault is its own: try again "
    "when more of them are idle. If its leaf is unknown, turn on LLDP at the switch"
)
_STARVED = (
    "read slow while its host or its partner's was short of CPU: try again when they are idle"
)
_COLOURS = {"ok": "green", "slow": "red", "unproven": "yellow", "unknown": "yellow", "skipped": ""}


def run(
    client: Client, items: Mapping[str, RdmaNode], nodes: Collection[str], seconds: int, output: str
) -> int:
    nics = all_nics({name: item.status for name, item in items.items()})
    chosen = {name for name, nic in nics.items() if nic.rail and node_of(name) in nodes}
    survey = Survey(node_requests.new_name(), nics, chosen, seconds)
    _carry_out(client, survey, nics)
    shown = sorted((chosen | survey.faults.keys()) & nics.keys(), key=overview.natural)
    outcomes = {name: survey.outcome(name) for name in shown}
    words = Counter(map(_word, outcomes.values()))
    passed = bool(words["ok"]) and words.keys() <= {"ok", "skipped"}
    if output == "json":
        found = [_document(name, nics[name], each) for name, each in outcomes.items()]
        print(json.dumps({"passed": passed, "nics": found}, indent=2))
    else:
        print(_text(outcomes, nics, words))
    return 0 if passed else 1


def _carry_out(client: Client, survey: Survey, nics: dict[str, Nic]) -> None:
    given: dict[str, list[str]] = {}  # The tests in each node's spec.

    def write(node: str, orders: Object) -> Mapping[str, object]:
        patch = dict.fromkeys(given.get(node, ())) | orders
        given[node] = list(patch)  # If the write fails, the last step withdraws all of these.
        body = {"metadata": {"name": node}, "spec": {_FIELD: patch}}
        spec: Mapping[str, object] = client.merge(RDMA_NODES, body).get("spec", {})
        given[node] = list(orders)
        return spec

    def order(node: str) -> None:
        orders = documents.write_bandwidth_tests(survey.runs.orders(node))
        spec = write(node, orders)
        if orders and _FIELD not in spec:
            raise Error(_OLD_CRD)
        given[node] += node_requests.surplus(spec, _FIELD, _ROOM)

    def read(node: str) -> dict[str, Nic]:
        status = client.get(RDMA_NODES, node).get("status", {})
        return all_nics({node: documents.read_status(status)})

    def withdraw(node: str) -> None:
        with contextlib.suppress(ApiError):
            write(node, {})

    with node_requests.exiting_on_signals():
        try:
            node_requests.on_each(order, survey.step(time.time()))
            while survey.runs.by_leaf:
                time.sleep(node_requests.POLL_SECONDS)
                testing = {node_of(n) for run in survey.runs.by_leaf.values() for n in run.orders}
                for found in node_requests.on_each(read, testing).values():
                    nics.update(found)
                node_requests.on_each(order, survey.step(time.time()))
        finally:
            node_requests.on_each(withdraw, [node for node, names in given.items() if names])


def _word(outcome: Outcome) -> str:
    if outcome.rates:
        return "slow" if outcome.fault else "unproven" if outcome.looks_slow else "ok"
    return "skipped" if outcome.skipped or outcome.problem == CORDONED else "unknown"


def _message(name: str, nic: Nic, outcome: Outcome) -> str:
    label = path_faults.label(name, nic)
    if outcome.fault:
        return f"{label} is slow, as {findings.why_faulty(outcome.fault, nic.neighbour)}"
    if outcome.rates:
        return f"{label} {_STARVED if outcome.starved else _UNPROVEN}" if outcome.looks_slow else ""
    return f"{label} was not tested, as {outcome.skipped or outcome.problem}"


def _document(name: str, nic: Nic, outcome: Outcome) -> Object:
    sent, received = outcome.rates or (None, None)
    return {
        "name": name,
        "result": _word(outcome),
        "sent": sent,
        "received": received,
        "expected": outcome.expected or None,
        "message": _message(name, nic, outcome),
    }


def _text(outcomes: Mapping[str, Outcome], nics: Mapping[str, Nic], words: Counter[str]) -> str:
    rows: list[list[str | Cell]] = []
    notes = []
    for name, each in outcomes.items():
        word = _word(each)
        if len(outcomes) > _MOST_ROWS and word in ("ok", "skipped"):
            continue
        numbers = [rates.text(n) for n in each.rates] if each.rates else ["", ""]
        usual = rates.text(each.expected) if each.expected else ""
        rows.append([node_of(name), device_in(name), *numbers, usual, Cell(word, _COLOURS[word])])
        if message := _message(name, nics[name], each):
            notes.append(terminal.paint(message))
    header = ("NODE", "DEVICE", "SENDS", "RECEIVES", "LIKE NICS", "RESULT")
    counts = ", ".join(f"{words[word]} {word}" for word in _COLOURS if words[word])
    summary = f"{phrases.count(len(outcomes), 'NIC')}: {counts or 'nothing to test'}"
    parts = terminal.table(header, rows) if rows else "", "\n".join(notes), summary
    return "\n\n".join(filter(None, parts))
