"""A grant as the bytes of its ledger file. CONTRIBUTING.md describes the format.

Keys are the model's field names, so renaming a field there is a change of format. A new field with
a default is not: a reader keeps the keys that it does not know, and writes them back.
"""

import json
import types
import typing
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any

from dra_driver.model import Grant
from dra_driver.model.stored import Stored

VERSION = 1
_NEEDED = {"rdmaDevice", "ifName"}  # A device cannot even be named without these attributes.


def encode(grant: Grant) -> bytes:
    body = _compact(grant)
    return f'{{"version":{VERSION},"crc32":{zlib.crc32(body.encode())},"grant":{body}}}\n'.encode()


def decode(data: bytes) -> Grant:
    """Raises ValueError, saying what is wrong, unless `data` is a whole grant."""
    try:
        document = json.loads(data)
        if document["version"] != VERSION:
            raise ValueError(f"it has format version {document['version']}, not {VERSION}")
        if document["crc32"] != zlib.crc32(_compact(document["grant"]).encode()):
            raise ValueError("its checksum does not match")
        grant: Grant = _build(Grant, document["grant"])
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not a grant ({error!r})") from error
    if not grant.holdings:
        raise ValueError("it holds no device")
    for granted in grant.holdings:
        if lacking := _NEEDED - granted.device.attributes.keys():
            raise ValueError(f"a device in it has no {min(lacking)}")
    return grant


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_fields)


def _fields(value: Any) -> dict[str, Any]:
    known = {name: getattr(value, name) for name in _hints(value.__class__)}
    return known | dict(value.later_fields)


@cache
def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    del hints["later_fields"]
    return hints


def _build(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return tuple(_build(arguments[0], item) for item in _build(list, value))
    if origin is Mapping:
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if origin is types.UnionType and types.NoneType in arguments:
        return None if value is None else _build(arguments[0], value)
    if Stored in getattr(kind, "__mro__", ()):
        hints = _hints(kind)
        known = {key: _build(hints[key], item) for key, item in value.items() if key in hints}
        later = tuple((key, item) for key, item in value.items() if key not in hints)
        return kind(**known, later_fields=later)
    if not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"{type(value).__name__} in place of {kind}")
    return value
