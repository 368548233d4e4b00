"""The self-test's report, which is safe to paste into a public issue."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from dra_driver.doctor.aliases import Aliases
from dra_driver.model import DRIVER, Error
from dra_driver.runtime.logs import one_line

LABELS = ("node A", "node B")
_PUBLIC = (
    rf"{re.escape(DRIVER)}|i/o|Gb/s|(?:\w+\.)*(?:k8s|kubernetes)\.io|nvidia\.com|libibverbs\.so"
)
# The forms in which Kubernetes, a runtime or the agent gives a name that we cannot know beforehand.
_NAMES = re.compile(
    r"""\w+://\S+"""  # a URL
    r"""|\\?"[^"\s]*"|(?<!\w)'[^'\s]+'"""  # a quoted name
    r"|\{[^}]*\}"  # a taint
    r"|\b(?:0x)?[0-9a-f]{16,}\b"  # a GUID or a container's ID
    rf"|(?<![\w./@-])(?!(?:{_PUBLIC})(?![\w-]|\.[a-z]))"
    r"(?:[\w.-]+(?::\d+)?[/@][\w./:@-]*\w"  # a namespace and a name, an image, or a user
    r"|[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}\b[\w./:@-]*)",  # a host, with its port and path
)


class Result(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True)
class Step:
    """Step is one line of the report. A failed one has a cure."""

    name: str
    result: Result
    message: str
    cure: str = ""


class StepError(Error):
    """StepError ends one API's test. Its texts are safe to paste already."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause)
        self.cause, self.cure = cause, cure


@dataclass
class Report:
    """Report has the versions of the cluster and of each node, and each node's NICs by rail."""

    versions: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)
    nics: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    def add(self, name: str, result: Result, message: str, cure: str = "") -> None:
        self.steps.append(Step(name, result, message, cure))

    @property
    def passed(self) -> bool:
        return all(step.result is not Result.FAIL for step in self.steps)


class Redactor:
    """Redactor takes names and addresses out of what others wrote, before the report quotes it."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._aliases = Aliases()
        self._names = dict(zip(nodes, LABELS, strict=True))

    def hide(self, *names: str) -> None:
        for name in filter(None, names):
            self._names.setdefault(name, "...")

    def hide_devices(self, *names: str) -> None:
        """Keeps a name that the kernel made, such as mlx5_0."""
        self.hide(*(name for name in names if self._aliases.name(name) != name))

    def __call__(self, text: str) -> str:
        def unknown(found: re.Match[str]) -> str:
            return self._names.get(found[0].strip("\\\"'"), "...")

        text = _NAMES.sub(unknown, one_line(text))
        known = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        text = re.sub(rf"(?<![\w-])(?:{known})(?![\w-])", lambda m: self._names[m[0]], text)
        return self._aliases.addresses(text)
