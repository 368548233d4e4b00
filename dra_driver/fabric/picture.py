"""Draws the fabric as SVG, or for Graphviz. Names come from switches, so every one is escaped."""

import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from dra_driver.fabric.api import Neighbour
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.findings import Kind
from dra_driver.fabric.overview import Cable, Node, Overview, natural
from dra_driver.fabric.topology.blocks import Labels

# No rail is red, which is for faults.
_RAILS = ("#0969da", "#1a7f37", "#8250df", "#9a6700", "#1b7c83", "#bf3989", "#57606a", "#4d2d00")
_RED, _INK, _FRAME = "#cf222e", "#1f2328", "#d0d7de"
_MARGIN, _GAP, _BOX_HEIGHT, _BLOCK_HEIGHT, _LINE = 16, 14, 28, 230, 18
_LETTER = 7.3  # The width of a character of the 12-pixel monospace font.
_LEAF_Y, _NODE_Y = 40, 186
_MIN_WIDTH, _ROW_WIDTH = 640, 1000
_LISTED = 20


def dot(overview: Overview) -> str:
    lines = ["graph fabric {", "  rankdir=BT; node [shape=box, fontname=monospace];"]
    leaves = {leaf.id: leaf for leaf in _leaves(overview.nodes)}
    for number, (labels, nodes) in enumerate(overview.blocks().items()):
        lines.append(f"  subgraph cluster_{number} {{ label={_quoted(_title(labels))};")
        lines += [f"    {_quoted(node.name)};" for node in nodes]
        lines.append("  }")
    for key, leaf in leaves.items():
        lines.append(f"  {_quoted(f'switch {key}')} [label={_quoted(leaf.switch)}, style=rounded];")
    for node in overview.nodes:
        for cable in node.rails:
            if end := cable.nic.neighbour:
                note = " ".join([f"rail {cable.nic.rail}", *cable.faults]) if cable.faults else ""
                style = f'color="{_colour(cable)}", label={_quoted(note)}'
                style += f", tooltip={_quoted(_tooltip(cable))}"
                lines.append(f"  {_quoted(node.name)} -- {_quoted(f'switch {end.id}')} [{style}];")
    return "\n".join([*lines, "}"])


def svg(overview: Overview) -> str:
    parts, x, y, width = [], _MARGIN, _MARGIN, _MIN_WIDTH
    for labels, nodes in overview.blocks().items():
        block, needed = _block(labels, nodes)
        if x > _MARGIN and x + needed > _ROW_WIDTH:
            x, y = _MARGIN, y + _BLOCK_HEIGHT + _MARGIN
        parts.append(f'<g transform="translate({x} {y})">\n{block}\n</g>')
        x += needed + _MARGIN
        width = max(width, x)
    y += _BLOCK_HEIGHT + _MARGIN // 2
    notes = [f"{each.kind}: {each.message}" for each in overview.findings[:_LISTED]]
    if more := overview.findings[_LISTED:]:
        notes.append(f"{len(more)} more are in `rdma-dra fabric`")
    for note in notes:
        for line in textwrap.wrap(
            note, int((width - 2 * _MARGIN) / _LETTER), break_on_hyphens=False
        ):
            parts.append(_text(_MARGIN, y := y + _LINE, line, _RED, "start"))
    size = f'width="{width}" height="{y + _MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


def _block(labels: Labels, nodes: Sequence[Node]) -> tuple[str, int]:
    """Returns a row of leaves above a row of nodes, and its width."""
    leaves = _leaves(nodes)
    names = [leaf.switch for leaf in leaves], [node.name for node in nodes]
    leaf_box, node_box = (_LETTER * max(map(len, row), default=0) + _GAP for row in names)
    rows = (len(leaves) * (leaf_box + _GAP), len(nodes) * (node_box + _GAP))
    width = round(max(*rows, _LETTER * len(_title(labels))) + 2 * _GAP)
    tops = dict(zip((leaf.id for leaf in leaves), _spread(len(leaves), 0, width), strict=True))
    frame = (
        f'<rect width="{width}" height="{_BLOCK_HEIGHT}" rx="8" fill="#f6f8fa" stroke="{_FRAME}"/>'
    )
    lines: list[tuple[bool, str]] = []
    boxes = [_box(tops[leaf.id], _LEAF_Y, leaf_box, leaf.switch, _INK, 10) for leaf in leaves]
    for node, x in zip(nodes, _spread(len(nodes), 0, width), strict=True):
        ports = _spread(len(node.rails), x - node_box / 2, node_box)
        for cable, port in zip(node.rails, ports, strict=True):
            if end := cable.nic.neighbour:
                lines.append((bool(cable.faults), _line(port, tops[end.id], cable)))
                if Kind.LOW_BANDWIDTH in cable.faults and (
                    found := rates.best(cable.nic.bandwidth)
                ):
                    boxes.append(
                        _text(port, _NODE_Y - _GAP, rates.text(found.slower), _RED, "middle")
                    )
        ink = _RED if any(cable.faults for cable in node.cables) else _INK
        boxes.append(_box(x, _NODE_Y, node_box, node.name, ink, 2))
    title = _text(_GAP, _LINE + 4, _title(labels), _INK, "start")
    lines.sort(key=lambda each: each[0])  # Faults are drawn on top.
    return "\n".join([frame, title, *(line for _, line in lines), *boxes]), width


def _leaves(nodes: Iterable[Node]) -> list[Neighbour]:
    """Returns the nodes' switches, in the order of the rails that they serve."""
    cables = [cable for node in nodes for cable in node.rails]
    cables.sort(key=lambda cable: (cable.should_be is not None, natural(cable.nic.rail)))
    return list({end.id: end for cable in cables if (end := cable.nic.neighbour)}.values())


def _spread(count: int, left: float, width: float) -> Iterator[float]:
    return (left + width * (index + 0.5) / count for index in range(count))


def _line(bottom: float, top: float, cable: Cable) -> str:
    ends = f'x1="{bottom:.0f}" y1="{_NODE_Y}" x2="{top:.0f}" y2="{_LEAF_Y + _BOX_HEIGHT}"'
    dashes = ' stroke-dasharray="7 4"' * (Kind.MISCABLED in cable.faults)
    weight = 3 if cable.faults else 1.3
    title = f"<title>{html.escape(_tooltip(cable))}</title>"
    return f'<line {ends} stroke="{_colour(cable)}" stroke-width="{weight}"{dashes}>{title}</line>'


def _tooltip(cable: Cable) -> str:
    found = rates.best(cable.nic.bandwidth)
    return f"{cable.device}: {rates.text(found.slower)}" if found else cable.device


def _box(x: float, y: int, width: float, name: str, ink: str, corner: int) -> str:
    shape = f'x="{x - width / 2:.0f}" y="{y}" width="{width:.0f}" height="{_BOX_HEIGHT}"'
    outline = f'<rect {shape} rx="{corner}" fill="white" stroke="{ink}"/>'
    return outline + _text(x, y + _LINE, name, ink, "middle")


def _text(x: float, y: int, words: str, ink: str, anchor: str) -> str:
    place = f'x="{x:.0f}" y="{y}" text-anchor="{anchor}"'
    return f'<text {place} fill="{ink}">{html.escape(words)}</text>'


def _colour(cable: Cable) -> str:
    rail = cable.nic.rail
    number = int(rail) if rail.isdecimal() else sum(rail.encode())
    return _RED if cable.faults else _RAILS[number % len(_RAILS)]


def _title(labels: Labels) -> str:
    return f"block {labels.block}" if labels.block else "no known block"


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
