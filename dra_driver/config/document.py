"""Turns YAML or JSON text into a tree, within limits that keep a hostile file harmless."""

import codecs
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from dra_driver.model import UsageError
from dra_driver.runtime.exhaustion import raise_if_ours

MAX_BYTES = 1024 * 1024
_MAX_DEPTH = 32
_MAX_VALUES = 20_000  # counted with aliases expanded
_BYTES_A_VALUE = 64
_NULLS = ("", "~", "null", "Null", "NULL")
_UNSEEN = {
    "\t": ". Replace the tab there with spaces",
    "\N{NO-BREAK SPACE}": ". Replace the no-break space there with a plain one",
    "```": ". Remove the Markdown fence",
}
_TOO_DEEP = f"it nests more than {_MAX_DEPTH} levels deep, which no config needs"
_TOO_MANY = f"it holds or expands to more than {_MAX_VALUES} values, which no config needs"


class Bare(str):
    """Bare is a scalar that had no quotes, kept as it was written.

    The schema decides what it means. YAML's own guesses would make `0x15B3` 5555, `0010` 8 and
    `no` False.
    """

    __slots__ = ()


class Fields(dict[str, Any]):
    """Fields is a mapping that remembers which keys were written more than once."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.repeated: list[str] = []
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self[key] = value


class ConfigError(UsageError):
    """ConfigError lists all that is wrong with one document."""

    def __init__(self, source: str, problems: list[str]) -> None:
        self.problems = problems
        lines = [f" {problems[0]}"] if len(problems) == 1 else [f"\n  {p}" for p in problems]
        super().__init__(f"{source}:{''.join(lines)}")


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise_if_ours(error)
        raise ConfigError(
            str(path), [f"{error.strerror}. Give the path of a config file"]
        ) from None


def parse(data: bytes, source: str) -> Any:
    """Returns the file's one document, as nested Fields, lists, str, Bare and None."""
    return only(parse_all(data, source), source)


def only(documents: Sequence[Any], source: str) -> Any:
    if len(documents) > 1:
        raise ConfigError(source, [f"it holds {len(documents)} YAML documents. Keep one"])
    return documents[0] if documents else None


def parse_all(data: bytes, source: str) -> list[Any]:
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(
                "it is larger than 1 MiB, which no config needs. Is it the right file?"
            )
        text = _decode(data)
        try:
            return [_parse_json(text)]
        except json.JSONDecodeError as json_error:
            if text.startswith(("//", "/*"), json_error.pos):  # YAML would take it for a key.
                comment = ". JSON has no comments: remove this one"
                raise ValueError(_syntax(json_error, text) + comment) from None
            try:
                return _YamlReader(text).read()
            except yaml.YAMLError as error:
                looks_like_json = text.lstrip().startswith("{")
                raise ValueError(_syntax(json_error if looks_like_json else error, text)) from None
    except ValueError as error:
        raise ConfigError(source, [str(error)]) from None


def from_json(document: Any) -> Any:
    """Returns the tree for a value that is already decoded, such as a claim's parameters."""
    values = itertools.count(1)

    def convert(value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH or next(values) > _MAX_VALUES:
            raise ValueError(_TOO_DEEP if depth > _MAX_DEPTH else _TOO_MANY)
        if isinstance(value, dict):
            fields = Fields([(key, convert(item, depth + 1)) for key, item in value.items()])
            fields.repeated = getattr(value, "repeated", [])
            return fields
        if isinstance(value, list):
            return [convert(item, depth + 1) for item in value]
        return value if value is None or isinstance(value, str) else Bare(json.dumps(value))

    return convert(document, 0)


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not valid text. Save the file as UTF-8") from None


def _parse_json(text: str) -> Any:
    try:
        tree = json.loads(text, object_pairs_hook=Fields, parse_int=Bare, parse_float=Bare)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return from_json(tree)


def _syntax(error: Exception, text: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        nearby = "".join(text.splitlines()[max(0, mark.line - 1) : mark.line + 1])
        hint = next((hint for unseen, hint in _UNSEEN.items() if unseen in nearby), "")
        where = f"line {mark.line + 1}, column {mark.column + 1}"
        return f"{where}: not valid YAML: {error.problem}{hint}"
    return f"not valid YAML: {str(error).splitlines()[0]}"


class _YamlReader:
    """Builds the tree from parser events, so that it can stop the moment a limit is passed."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def read(self) -> list[Any]:
        documents = [
            self._value(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        return [document for document in documents if document is not None]

    def _value(self, event: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        before = self._values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"{_line(event)}: *{event.anchor} names no finished anchor above")
            value, size = self._anchors[event.anchor]
            self._count(size)
            return value
        # A long scalar counts as many, or a few aliases of it could stand for gigabytes.
        self._count(1 + len(getattr(event, "value", "")) // _BYTES_A_VALUE)
        if isinstance(event, yaml.ScalarEvent):
            bare = not event.style and event.tag != "tag:yaml.org,2002:str"
            value = (None if event.value in _NULLS else Bare(event.value)) if bare else event.value
        else:
            value = self._children(depth)
            if isinstance(event, yaml.MappingStartEvent):
                value = _mapping(value, _line(event))
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _children(self, depth: int) -> list[Any]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._value(event, depth + 1))
        return children

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > _MAX_VALUES:
            raise ValueError(_TOO_MANY)


def _mapping(children: list[Any], where: str) -> Fields:
    pairs = list(zip(children[::2], children[1::2], strict=True))
    if not all(isinstance(key, str) for key, _ in pairs):
        raise ValueError(f"{where}: a key of this mapping is not text")
    fields = Fields([(str(key), value) for key, value in pairs])
    merged = fields.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if not isinstance(base, dict):
            raise ValueError(f"{where}: << merges mappings only")
        for key, value in base.items():
            fields.setdefault(key, value)
    return fields


def _line(event: Any) -> str:
    return f"line {event.start_mark.line + 1}"
