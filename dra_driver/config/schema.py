"""The types that configs are declared with. One declaration checks a file and documents it."""

import difflib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dra_driver.config.document import Bare

JsonSchema = dict[str, Any]

MAX_UNKNOWN_KEYS = 5  # These are named in one mapping, and the rest are counted.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append to a message, or "" if nothing is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:100].lower(), by_lower, n=1)
    close = close or [key for key in by_lower if key.endswith(f"/{word.lower()}")]
    return f'. Did you mean "{by_lower[close[0]]}"?' if close else ""


@dataclass(frozen=True)
class Place:
    """Place is a field path. What is found there goes to lists that the whole document shares."""

    path: str = ""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def at(self, step: str | int) -> "Place":
        path = f"{self.path}[{step}]" if isinstance(step, int) else f"{self.path}.{_visible(step)}"
        return Place(path.removeprefix("."), self.problems, self.warnings)

    def fail(self, message: str) -> None:
        self.problems.append(f"{self.path}: {message}" if self.path else message)

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.path}: {message}")

    @property
    def failed(self) -> bool:
        """Returns whether a problem was just found here or below.

        What follows from it goes untold.
        """
        return any(problem.startswith(self.path) for problem in self.problems[-50:])

    def expected(self, wanted: str, value: Any, hint: str = "") -> None:
        self.fail(f"expected {wanted}, found {_show(value)}{hint}")


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:80])


def _show(value: Any) -> str:
    if isinstance(value, str):
        text = _visible(value)
        return text if isinstance(value, Bare) else f'"{text}"'
    return "nothing" if value is None else "a list" if isinstance(value, list) else "a mapping"


class Type(ABC):
    """Type checks one value of a config, and describes it as JSON Schema."""

    @abstractmethod
    def read(self, value: Any, place: Place) -> Any:
        """Returns the clean value, or None after telling `place` what is wrong."""

    @abstractmethod
    def json_schema(self) -> JsonSchema: ...


@dataclass(frozen=True)
class Text(Type):
    """Text accepts a string that matches `pattern` whole, and returns it through `clean`."""

    wanted: str = "text"
    pattern: str = ""
    clean: Callable[[str], str] = str  # may raise ValueError

    def read(self, value: Any, place: Place) -> str | None:
        try:
            return self.check(value)
        except ValueError:
            place.expected(self.wanted, value)
            return None

    def check(self, value: Any) -> str:
        """Returns the clean text, or raises ValueError."""
        if not isinstance(value, str) or not re.fullmatch(self.pattern or ".*", value):
            raise ValueError(value)
        return self.clean(str.__str__(value))

    def json_schema(self) -> JsonSchema:
        return {"type": "string"} | ({"pattern": f"^(?:{self.pattern})$"} if self.pattern else {})


@dataclass(frozen=True)
class Choice(Type):
    """Choice accepts one of a few words, and suggests the nearest for any other."""

    choices: tuple[str, ...]

    def read(self, value: Any, place: Place) -> str | None:
        if value in self.choices:
            return self.choices[self.choices.index(value)]
        hint = did_you_mean(value, self.choices) if isinstance(value, str) else ""
        place.expected(" or ".join(self.choices), value, hint)
        return None

    def json_schema(self) -> JsonSchema:
        return {"enum": list(self.choices)}


@dataclass(frozen=True)
class Number(Type):
    """Number accepts an unquoted number from `low` to `high`."""

    low: int
    high: int
    whole: bool = True

    def read(self, value: Any, place: Place) -> float | None:
        try:
            number = (int if self.whole else float)(value)
        except (ValueError, TypeError):
            number = math.nan
        if self.low <= number <= self.high and isinstance(value, Bare):
            return number
        hint = ". Remove the quotes" if self.low <= number <= self.high else ""
        kind = "whole number" if self.whole else "number"
        place.expected(f"a {kind} from {self.low} to {self.high}", value, hint)
        return None

    def json_schema(self) -> JsonSchema:
        kind = "integer" if self.whole else "number"
        return {"type": kind, "minimum": self.low, "maximum": self.high}


class Boolean(Type):
    """Boolean accepts YAML's unquoted words for true and false."""

    def read(self, value: Any, place: Place) -> bool | None:
        known = isinstance(value, str) and value.lower() in _BOOLEANS
        if known and isinstance(value, Bare):
            return _BOOLEANS[value.lower()]
        place.expected("true or false", value, ". Remove the quotes" if known else "")
        return None

    def json_schema(self) -> JsonSchema:
        return {"type": "boolean"}


@dataclass(frozen=True)
class ListOf(Type):
    """ListOf accepts a list of one type. A single value stands for a list of one."""

    item: Type
    if_empty: str = ""  # the problem with an empty list, if it is one

    def read(self, value: Any, place: Place) -> tuple[Any, ...]:
        if not isinstance(value, list):
            return (self.item.read(value, place),)
        if not value and self.if_empty:
            place.fail(self.if_empty)
        return tuple(self.item.read(item, place.at(n)) for n, item in enumerate(value))

    def json_schema(self) -> JsonSchema:
        item = self.item.json_schema()
        least = {"minItems": 1} if self.if_empty else {}
        array = {"type": "array", "items": item, **least}
        return array if isinstance(self.item, Record) else {"anyOf": [array, item]}


@dataclass(frozen=True)
class Field:
    """Field is one key of a Record."""

    type: Type
    description: str = ""
    required: bool = False
    strict: bool = False  # a key with no value is an error, where its absence would widen a match


@dataclass(frozen=True)
class Record(Type):
    """Record accepts a mapping with known keys, and returns those that are present and valid.

    `lenient` follows Go's encoding/json: keys match in any case, and an unknown key, which Go
    drops in silence, is only a warning.
    """

    fields: Mapping[str, Field]
    check: Callable[[dict[str, Any], Place], None] = lambda *_: None  # for rules across fields
    lenient: bool = False

    def read(self, value: Any, place: Place) -> dict[str, Any] | None:
        if not isinstance(value, dict):
            place.expected(f"a mapping with keys such as {next(iter(self.fields))}", value)
            return None
        report = Place.warn if self.lenient else Place.fail
        for key in getattr(value, "repeated", ()):
            report(place.at(key), "is given twice. Keep one")
        names = {name.lower(): name for name in self.fields} if self.lenient else {}
        given, unknown = {}, 0
        for key, item in value.items():
            if (name := names.get(key.lower(), key)) not in self.fields:
                if (unknown := unknown + 1) > MAX_UNKNOWN_KEYS:
                    continue
                hint = did_you_mean(key, self.fields) or f". Known keys: {', '.join(self.fields)}"
                report(place.at(key), f"unknown key{', ignored' if self.lenient else ''}{hint}")
            elif item is not None or self.fields[name].strict:
                given[name] = self.fields[name].type.read(item, place.at(name))
        if unknown > MAX_UNKNOWN_KEYS:
            report(place, f"has {unknown - MAX_UNKNOWN_KEYS} more unknown keys")
        for name, spec in self.fields.items():
            if spec.required and name not in given:
                place.at(name).fail(f"is required. {spec.description}")
        valid = {name: item for name, item in given.items() if item is not None}
        self.check(valid, place)
        return valid

    def json_schema(self) -> JsonSchema:
        properties = {
            name: ({"description": spec.description} if spec.description else {})
            | spec.type.json_schema()
            for name, spec in self.fields.items()
        }
        required = [name for name, spec in self.fields.items() if spec.required]
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        return schema | ({"required": required} if required else {})
