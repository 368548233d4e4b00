"""Reads and writes the JSON of an RdmaNode, whose schema is api/rdma-node.schema.json."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from dra_driver.fabric.api import KnownNeighbour, PathTests, ProbeSpec, RdmaNodeStatus

Json = Mapping[str, Any]

# A spec or status of another version reads as empty, so that it cannot withhold a NIC by mistake.
VERSION = 1
_STATUS, _SPEC = TypeAdapter(RdmaNodeStatus), TypeAdapter(ProbeSpec)
_TESTS = TypeAdapter[PathTests](PathTests)

read_tests, write_tests = _TESTS.validate_python, _TESTS.dump_python
read_neighbour = TypeAdapter[KnownNeighbour](KnownNeighbour).validate_python


def write_status(status: RdmaNodeStatus) -> Json:
    return {"version": VERSION, **_STATUS.dump_python(status)}


def read_status(status: Json) -> RdmaNodeStatus:
    return _STATUS.validate_python(status if status.get("version") == VERSION else {})


def write_spec(spec: ProbeSpec) -> Json:
    return {"version": VERSION, **_SPEC.dump_python(spec)}


def read_spec(spec: Json) -> ProbeSpec:
    probes = spec.get("probes", {})
    return _SPEC.validate_python(probes if probes.get("version") == VERSION else {})
