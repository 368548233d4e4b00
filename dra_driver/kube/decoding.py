"""Reads the API server's JSON, in which a tenant's opaque parameters can be anything at all."""

import contextlib
import json
import re
from typing import Any

MAX_DEPTH = 100
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}]')
_MAX_DIGITS = 100


def loads(data: bytes, shape: Any = None) -> Any:
    """Raises ValueError if it is not JSON. What Python cannot hold is cut out of it.

    Otherwise one claim that nests too deep, or has an endless number, would hide all the others.

    With a TypedDict as `shape`, the fields that it does not name are skipped, which is several
    times as fast. JSON that does not fit the shape is read whole.
    """
    if shape:
        import msgspec  # The agent reads no long lists, and saves this memory.

        with contextlib.suppress(RecursionError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(data, type=shape)
    try:
        return json.loads(data)
    except (RecursionError, ValueError):
        text = _prune(data.decode(errors="replace"))
        return json.loads(text, parse_int=lambda digits: int(digits[:_MAX_DIGITS]))


def _prune(text: str) -> str:
    """Puts null in place of each list or object that is nested more than MAX_DEPTH deep."""
    kept, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in "[{" and (depth := depth + 1) == MAX_DEPTH + 1:
            kept.append(text[start : token.start()] + "null")
        elif token[0] in "]}" and (depth := depth - 1) == MAX_DEPTH:
            start = token.end()
    return "".join([*kept, text[start:]])
