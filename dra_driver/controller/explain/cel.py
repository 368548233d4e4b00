"""Evaluates a selector on a device, in the environment that Kubernetes gives it."""

import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from dra_driver.controller.cache import syntax
from dra_driver.controller.cache.devices import REPLICA, Device, Fact
from dra_driver.controller.explain.budget import Budget
from dra_driver.kube import fields

_MAX_COST = 2e7
_KEPT_SELECTORS, _KEPT_OUTCOMES = 256, 256
_NUMBER = r"(0|[1-9][0-9]*)"
_VERSION = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([0-9A-Za-z.-]+))?")


class Failure(NamedTuple):
    """Failure is an error of evaluation, at which the scheduler gives up on the whole pod."""

    message: str


class Unknown(NamedTuple):
    """Unknown stands for a result that only the scheduler can work out."""

    message: str


Outcome = bool | Failure | Unknown


class Selector:
    """Selector is a compiled expression. Devices that are alike in what it reads cost one run."""

    def __init__(self, expression: str) -> None:
        self.source = expression
        self.text = syntax.quote(expression)
        self.reads, self._complete = syntax.reads(expression)
        self._domains = syntax.domains(expression)
        self._outcomes: dict[Hashable, Outcome] = {}
        self._program = self._compile(expression)
        self._clauses = syntax.clauses(expression) if isinstance(self._program, Unknown) else []

    def evaluate(self, device: Device, budget: Budget) -> Outcome:
        if isinstance(self._program, Unknown):
            # One false operand makes && false, whatever the others give.
            for clause in self._clauses if len(self._clauses) > 1 else ():
                budget.check()
                if selector(clause).evaluate(device, budget) is False:
                    return False
            return self._program
        key = device.driver, device.shared, *self.values(device)
        if (outcome := self._outcomes.get(key)) is None:
            budget.check()
            outcome = self._run(self._program, device)
            if self._complete and len(self._outcomes) < _KEPT_OUTCOMES:
                self._outcomes[key] = outcome
        return outcome

    def values(self, device: Device) -> list[Fact | None]:
        """Returns the device's value for each of `reads`."""
        return [
            device.attribute(name) if kind == "attributes" else device.capacity.get(name)
            for kind, name in self.reads
        ]

    def _compile(self, expression: str) -> cel.Expression | Unknown:
        if syntax.cost(expression) > _MAX_COST:
            return Unknown(f"{self.text} could cost too much to evaluate")
        try:
            return environment().compile(expression)
        except RuntimeError:  # Valid for the API server, but not supported by our engine.
            return Unknown(f"{self.text} uses a function that only the scheduler has")

    def _run(self, program: cel.Expression, device: Device) -> Outcome:
        replica = {} if device.replica is None else {REPLICA: device.replica}
        variable = {
            "driver": device.driver,
            "allowMultipleAllocations": device.shared,
            "attributes": self._by_domain({**device.attributes, **replica}),
            "capacity": self._by_domain(device.capacity),
        }
        try:
            result = program.eval(data={"device": variable})
        except RuntimeError:
            return Unknown(f"{self.text} takes too many steps to evaluate")
        if result.type() == cel.Type.BOOL:
            return bool(result.value())
        if result.type() != cel.Type.ERROR:
            return Failure("its result is neither true nor false")
        if self._domains is None:
            return Unknown(f"{self.text} may look up a domain that a device lacks")
        return Failure(str(result.value()).partition(": ")[2][:100])

    def _by_domain(self, facts: Mapping[str, Fact]) -> dict[str, dict[str, Fact]]:
        # The scheduler gives an empty map for a domain that the device lacks.
        nested: dict[str, dict[str, Fact]] = {domain: {} for domain in self._domains or ()}
        for full, value in facts.items():
            domain, _, name = full.partition("/")
            nested.setdefault(domain, {})[name] = value
        return nested


@functools.lru_cache(_KEPT_SELECTORS)
def selector(expression: str) -> Selector:
    return Selector(expression)


@functools.cache
def environment() -> cel.Env:
    overloads: dict[str, list[cel.Overload]] = {}
    for n, (name, result, parameters, function) in enumerate(_functions()):
        is_method = parameters[0] != cel.Type.STRING
        overload = cel.Overload(f"{name}{n}", result, parameters, is_method, function)
        overloads.setdefault(name, []).append(overload)
    ours = cel.CelExtension("kubernetes", [cel.FunctionDecl(*each) for each in overloads.items()])
    standard = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    variables = {"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)}
    return cel.NewEnv(variables=variables, extensions=[*standard, ours])


def _functions() -> Iterator[tuple[str, cel.Type, list[cel.Type], Callable[..., Any]]]:
    """Yields what Kubernetes adds for quantities, held as doubles, and versions, held as bytes."""
    quantity, version, kinds = cel.Type.DOUBLE, cel.Type.BYTES, cel.Type
    yield "quantity", quantity, [kinds.STRING], fields.quantity
    yield "semver", version, [kinds.STRING], _version
    for kind, rank in ((quantity, float), (version, _precedence)):
        for name, result, compare in (
            ("isLessThan", kinds.BOOL, operator.lt),
            ("isGreaterThan", kinds.BOOL, operator.gt),
            ("compareTo", kinds.INT, lambda one, other: (one > other) - (one < other)),
        ):
            yield name, result, [kind, kind], functools.partial(_compare, compare, rank)
    for place, name in enumerate(("major", "minor", "patch")):
        yield name, kinds.INT, [version], lambda text, place=place: _precedence(text)[place]


def _compare(compare: Callable[..., Any], rank: Callable[..., Any], *pair: object) -> Any:
    return compare(*map(rank, pair))


def _version(text: str) -> bytes:
    version = text.partition("+")[0].encode()
    _precedence(version)
    return version


def _precedence(version: bytes) -> tuple[object, ...]:
    """A release follows its pre-releases, in whose parts a number comes before a word."""
    if not (found := _VERSION.fullmatch(version.decode())):
        raise ValueError("not a semantic version")
    parts = found[4].split(".") if found[4] else []
    ranks = [(0, int(part), "") if part.isdecimal() else (1, 0, part) for part in parts]
    return *map(int, found.groups()[:3]), not parts, ranks
