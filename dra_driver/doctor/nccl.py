"""Whether NCCL_IB_HCA agrees with the devices that a container has."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dra_driver.doctor.findings import Finding, ok, problem, warning
from dra_driver.host.libraries import MAX_NCCL_DEVICES


class _Entry(NamedTuple):
    name: str
    port: str
    exact: bool

    def matches(self, name: str, port: int) -> bool:
        named = name == self.name if self.exact else name.startswith(self.name)
        return named and self.port in ("", str(port))


def check(value: str, ports: Mapping[str, int]) -> Iterator[Finding]:
    """`ports` has the port in use of each device here, by kernel name."""
    excludes, entries = _parse(value)
    if not entries and not excludes:
        yield ok("not set, so NCCL uses every device that opens")
        return
    skipped = [
        name
        for name, port in ports.items()
        if not entries or any(entry.matches(name, port) for entry in entries) == excludes
    ]
    strays = [e.name for e in entries if not any(e.matches(*each) for each in ports.items())]
    right = ",".join(f"{name}:{port}" for name, port in ports.items())
    cure = f"remove it from the pod and its image, or set NCCL_IB_HCA=={right}"
    if len(skipped) == len(ports):
        yield problem(f'"{value}" selects no device here, so NCCL falls back to TCP', cure)
    elif skipped:
        meant = excludes and all(any(e.name == name for e in entries) for name in skipped)
        yield (warning if meant else problem)(
            f'"{value}" makes NCCL skip {", ".join(skipped)}', cure
        )
    elif strays and not excludes:
        yield problem(
            f'"{value}" names {", ".join(strays)}, which this container does not hold', cure
        )
    else:
        yield ok(f'"{value}" selects every device here')


def _parse(value: str) -> tuple[bool, list[_Entry]]:
    """A leading ^ turns the list into exclusions. A = after that makes names exact."""
    listed = value.removeprefix("^")
    fields = (f"{text}:".split(":") for text in listed.removeprefix("=").split(","))
    entries = [_Entry(name, port, listed.startswith("=")) for name, port, *_ in fields if name]
    return value.startswith("^"), entries[:MAX_NCCL_DEVICES]
