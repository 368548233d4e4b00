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
    return _coloured(printable(text), colour if colour and _shows_colour() else "")


def table(header: Sequence[str], rows: Sequence[Sequence[str | Cell]]) -> str:
    """Pads each distinct cell of a column once, since a large cluster repeats most of them."""
    shows_colour, columns = _shows_colour(), []
    for column in zip([Cell(title, "bold") for title in header], *rows, strict=True):
        styled = {cell: cell if isinstance(cell, Cell) else (cell, "") for cell in set(column)}
        texts = {cell: printable(text) or "-" for cell, (text, _) in styled.items()}
        width = max(map(len, texts.values()))
        padded = {
            cell: _coloured(text, styled[cell][1] * shows_colour) + " " * (width - len(text))
            for cell, text in texts.items()
        }
        columns.append([padded[cell] for cell in column])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _shows_colour() -> bool:
    refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not refused


def _coloured(text: str, colour: str) -> str:
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m" if colour else text
