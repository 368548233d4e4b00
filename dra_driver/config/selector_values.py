"""Reads the names and addresses in `match` and `exclude`, as people type them.

A value that no NIC can have would exclude nothing, so it is understood or refused.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dra_driver.config.schema import JsonSchema, ListOf, Place, Text, Type

EMPTY = "is empty. List a value, or remove the key"
GLOB = re.compile(r"[*?\[]")
_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_WORD = re.compile(r"(?:\[[^\]]*\]|[^\s,;|])+")  # A glob's brackets can hold a comma.
# No name has a colon or a slash, and ".*" after a letter is a regular expression, not a VLAN.
_NAME = re.compile(r"(?!.*[a-z_]\.\*$)(?:[\w.@#+*?-]|\[[!-~]+?\])+", re.ASCII)
_PLAIN = r"(?:\S(?:.*\S)?)?"


def _visible(text: str) -> str:
    """What cannot be seen would make a selector match nothing, for no apparent reason."""
    if text != text.strip() or not text.isprintable():
        raise ValueError(text)
    return text


def _unquoted(text: str) -> str:
    if _visible(text) != text.strip(_QUOTES):
        raise ValueError(text)
    return text


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError(text)
    return text


def _pci_address(text: str) -> str:
    """lspci leaves the domain out, and nvidia-smi writes it with eight digits, in upper case."""
    text = re.sub(r"^0+(?=[0-9a-f]{4}:)", "", text.lower())
    if re.match(r"[0-9a-f]{2}:", text) and text.count(":") == 1:
        text = f"0000:{text}"
    exact = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
    if not re.fullmatch(r"[0-9a-f:.,*?!\[\]-]+" if GLOB.search(text) else exact, text):
        raise ValueError(text)
    return text


def _pkeys(text: str) -> str:
    """Several keys with commas stand for a port's whole list."""
    if GLOB.search(text) or not text:
        return _unquoted(text).lower()
    keys = [each.strip().lower() for each in text.split(",")]
    if not all(re.fullmatch(r"0x[0-9a-f]{1,4}|[0-9a-f]{4}", each) for each in keys):
        raise ValueError(text)
    return ",".join(f"{int(each, 16):#06x}" for each in keys)


TEXT = Text("text with no control characters, and no spaces or quotes around it", _PLAIN, _unquoted)
PKEYS = Text("a partition key in hex, such as 0x8001, or a glob", _PLAIN, _pkeys)
_VISIBLE = ListOf(
    Text("text with no control characters, and no spaces around it", _PLAIN, _visible), EMPTY
)


@dataclass(frozen=True)
class Words(Type):
    """Words accepts a list of values, and also several in one string."""

    wanted: str
    clean: Callable[[str], str]  # may raise ValueError

    def read(self, value: Any, place: Place) -> tuple[str, ...]:
        found: list[str] = []
        for text in _VISIBLE.read(value, place):
            try:
                words = _WORD.findall(text or "") or [text]
                found += [self.clean(w.strip(_QUOTES)) for w in words] if text else [""]
            except ValueError:
                place.expected(self.wanted, text)
        return tuple(found)

    def json_schema(self) -> JsonSchema:
        return _VISIBLE.json_schema()


NAMES = Words("a name, or a glob with *, ? or [0-3] and no regular expression", _name)
PCI_ADDRESSES = Words("a PCI address such as 0000:3b:00.0, or a glob", _pci_address)
