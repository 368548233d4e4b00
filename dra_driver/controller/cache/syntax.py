"""What the text of a CEL expression shows: its clauses, what it reads, and its greatest cost."""

import math
import re
from collections import Counter

from dra_driver.runtime.logs import printable

_STRING = (
    r'''[rR](?:""".*?"""|\'\'\'.*?\'\'\'|"[^"]*"|'[^']*')'''
    r'''|"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\''''
    r"""|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)
_TOKEN = re.compile(rf"//[^\n]*|[bB]?(?:{_STRING})|\w+|&&|\|\||[.\[]\?|\S", re.DOTALL)
_DOMAIN = r"""device\.(attributes|capacity)\[["']([\w.-]+)["']\]"""
_READ = re.compile(rf"""{_DOMAIN}(?:\.\??(\w+)\b(?!\()|\[\??["'](\w+)["']\])""")
_SCALAR = re.compile(r"device\.(?:driver|allowMultipleAllocations)\b")
_VARIABLE = re.compile(r"\bdevice\b")
_LOOPS = {"all", "exists", "exists_one", "filter", "map"}
_BINDERS = _LOOPS | {"bind", "optMap", "optFlatMap"}
_MAX_ITERATIONS = 10_000  # The engine stops an evaluation there.
_LONGEST_VALUE = 64
_QUOTED_LENGTH = 160

Read = tuple[str, str]  # "attributes" or "capacity", and a name with its domain.


def clauses(expression: str) -> list[str]:
    """Returns the operands of an outermost &&, or else the whole expression."""
    cuts, depth = [0], 0
    for token in _TOKEN.finditer(expression):
        depth += (token[0] in ("(", "[", "[?", "{")) - (token[0] in (")", "]", "}"))
        if not depth and token[0] in ("||", "?"):  # Both bind more loosely than &&.
            return [expression]
        if not depth and token[0] == "&&":
            cuts += token.span()
    cuts.append(len(expression))
    return [expression[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]


def reads(expression: str) -> tuple[tuple[Read, ...], bool]:
    """Returns the attributes and capacities that it names, and whether it reads no others."""
    text = _compact(expression)
    found = _READ.findall(text)
    names = ((kind, f"{domain}/{dotted or indexed}") for kind, domain, dotted, indexed in found)
    complete = len(found) + len(_SCALAR.findall(text)) == len(_VARIABLE.findall(text))
    return tuple(dict.fromkeys(names)), complete


def domains(expression: str) -> set[str] | None:
    """Returns the domains that it looks up, or None if it uses the maps of domains otherwise."""
    text = _compact(expression)
    found = re.findall(_DOMAIN, text)
    complete = len(found) + len(_SCALAR.findall(text)) == len(_VARIABLE.findall(text))
    return {domain for _, domain in found} if complete else None


def cost(expression: str) -> float:
    """Returns a generous estimate of the bytes that one evaluation can touch.

    An evaluation cannot be interrupted, and a short expression can double a value many times.
    """
    words = tokens(expression)
    counts, size = Counter(words), len(expression) + _LONGEST_VALUE
    calls = [
        n for n, token in enumerate(words[:-2]) if words[n + 1] == "(" and token.isidentifier()
    ]
    called = Counter(words[n] for n in calls)
    if called["format"]:  # Its precision can ask for any length.
        return math.inf
    copies = math.prod(max(1, counts[words[n + 2]] - 1) for n in calls if words[n] in _BINDERS)
    iterations = min(_MAX_ITERATIONS, size ** sum(called[name] for name in _LOOPS))
    growth: int = size ** (called["replace"] + called["join"])
    # A counted repetition makes a short pattern slow to compile.
    patterns = called["matches"] * (20_000 if "{" in expression else 100) or 1
    return int(size * copies * iterations * growth * patterns)


def quote(expression: str) -> str:
    """Shortens an expression for a message: one line, and no prefix before each attribute."""
    uncommented = _TOKEN.sub(lambda t: "" if t[0].startswith("//") else t[0], expression)
    text = printable(" ".join(_READ.sub(lambda m: m[3] or m[4], uncommented).split()))
    return f"`{text[:_QUOTED_LENGTH]}{'...' * (len(text) > _QUOTED_LENGTH)}`"


def tokens(expression: str) -> list[str]:
    return [token for token in _TOKEN.findall(expression) if not token.startswith("//")]


def _compact(expression: str) -> str:
    """Keeps a space only between two words, such as those of `x in device.attributes`."""
    return re.sub(r"(?<!\w) | (?!\w)", "", " ".join(tokens(expression)))
