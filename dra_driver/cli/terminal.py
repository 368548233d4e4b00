"""Output for people: coloured on a terminal, plain in a pipe, and free of control characters."""

import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dra_driver.runtime.logs import printable

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


class Cell(NamedTuple):
    """Cell is a piece of text, and the colour that it has on a terminal."""

    text: str
    colour: str = ""


def paint(text: str, colour: str = "") -> str:
    plain = (
        not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    )
    text = printable(text)
    return text if plain or not colour else f"\x1b[{_CODES[colour]}m{text}\x1b[0m"


def table(header: Sequence[str], rows: Sequence[Sequence[str | Cell]]) -> str:
    cells = [[Cell(title, "bold") for title in header]]
    for row in rows:
        styled = (cell if isinstance(cell, Cell) else Cell(cell) for cell in row)
        cells.append([Cell(printable(text) or "-", colour) for text, colour in styled])
    widths = [max(len(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            paint(*cell) + " " * (width - len(cell.text))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )
