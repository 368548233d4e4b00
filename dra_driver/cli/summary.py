"""`status --summary`: one row for each set of nodes that are in the same state."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from dra_driver import phrases
from dra_driver.cli import cells, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.controller import overview
from dra_driver.kube.client import Object

_NAMED_NODES = 3


def table(nodes: Iterable[Object]) -> str:
    """Puts the nodes in trouble first, and the most numerous last."""
    alike: dict[tuple[bool, str, str], list[Object]] = defaultdict(list)
    for node in nodes:
        sound = node["healthy"] and not any(map(cells.has_failed, node["devices"]))
        alike[sound, _health(node), _nics(node)].append(node)
    rows: list[list[str | Cell]] = []
    for (sound, health, nics), members in sorted(alike.items(), key=lambda e: (e[0][0], len(e[1]))):
        devices = [device for node in members for device in node["devices"]]
        free = sum(not d["withheld"] and overview.held(d) < d["shares"] for d in devices)
        held = sum(bool(overview.held(device)) for device in devices)
        names = phrases.name_some([node["name"] for node in members], _NAMED_NODES)
        state = Cell(health, "green" if sound else "red")
        rows.append([str(len(members)), nics, state, str(free), str(held), names])
    header = ("NODES", "EACH HAS", "HEALTH", "FREE", "HELD", "NAMES")
    return terminal.table(header, rows) if rows else ""


def _health(node: Object) -> str:
    reasons = Counter(device["reason"] for device in node["devices"] if not device["healthy"])
    counts = ", ".join(f"{count} {reason}" for reason, count in sorted(reasons.items()))
    return str(node["reason"] or counts or "healthy")


def _nics(node: Object) -> str:
    groups = Counter(device["group"] or "unknown" for device in node["devices"])
    return ", ".join(f"{count} {group}" for group, count in sorted(groups.items()))
