"""Lists and counts, as messages give them."""

from collections.abc import Collection
from itertools import islice


def name_some(names: Collection[str], most: int) -> str:
    """Returns text such as "a, b and 3 more"."""
    more = len(names) - most
    return ", ".join(islice(names, most)) + (f" and {more} more" if more > 0 else "")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
