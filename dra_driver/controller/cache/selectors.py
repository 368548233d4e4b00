"""What can be said for certain about CEL selectors without evaluating them."""

import re
from collections.abc import Iterable
from sys import intern
from typing import NamedTuple

from dra_driver.controller.cache import syntax
from dra_driver.kube.dra_objects import Selector
from dra_driver.model import COMPUTE, DRIVER

COMPUTE_NICS = "role=compute"  # A pseudo-group. No real group can have this name.

# The patterns below would misread an escape or a triple-quoted string.
_UNREAD = re.compile(r"""\"\"\"|'''|\\""")
_QUOTED = re.escape(f'"{DRIVER}"')
_DRIVER = re.compile(rf"device\.driver=={_QUOTED}|{_QUOTED}==device\.driver")
_GROUP = re.compile(rf'device\.attributes\[{_QUOTED}\](?:\.group|\["group"\])=="([^"]+)"')
_COMPUTE = re.compile(
    rf'device\.attributes\[{_QUOTED}\]\.(role|\?role\.orValue\(""\))=="{COMPUTE}"'
)
# Only this driver's devices have attributes in its domain.
_COMPARISON = re.compile(rf'device\.attributes\[{_QUOTED}\]\.\w+([<>]=?|==)("[^"]*"|\w+)')


class Scope(NamedTuple):
    """Scope holds every device that some selectors match, and perhaps more."""

    ours: bool = False  # only this driver's devices
    group: str = ""  # only that group's

    def within(self, other: "Scope") -> "Scope":
        return Scope(self.ours or other.ours, self.group or other.group)


def expressions(selectors: Iterable[Selector] | None) -> tuple[str, ...]:
    return tuple(intern(each.get("cel", {}).get("expression", "")) for each in selectors or ())


def scope(selectors: Iterable[Selector] | None) -> Scope:
    result = Scope()
    for expression in expressions(selectors):
        for clause in map(_plain, syntax.clauses(expression)):
            if _DRIVER.fullmatch(clause):
                result = result.within(Scope(ours=True))
            elif _COMPUTE.fullmatch(clause):
                result = result.within(Scope(ours=True, group=COMPUTE_NICS))
            elif match := _GROUP.fullmatch(clause):
                result = result.within(Scope(ours=True, group=match[1]))
            else:
                result = result.within(Scope(bool(_COMPARISON.fullmatch(clause))))
    return result


def _plain(clause: str) -> str:
    """Returns the clause with double quotes and no spaces, or "" if its meaning could change."""
    tokens = syntax.tokens(clause)
    if any(map(_UNREAD.search, tokens)):
        return ""
    return "".join(f'"{token[1:-1]}"' if token.startswith("'") else token for token in tokens)
