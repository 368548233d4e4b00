"""Reads and writes the JSON of an RdmaNode, whose schema is api/rdma-node.schema.json."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from dra_driver.fabric import inspections
from dra_driver.fabric.api import (
    BandwidthTest,
    KnownNeighbour,
    PathTests,
    ProbeSpec,
    RdmaNodeStatus,
)
from dra_driver.fabric.inspections import Inspection, InspectionRequest

Json = Mapping[str, Any]

# A spec or status of another version reads as empty, so that it cannot withhold a NIC by mistake.
VERSION = 1
_STATUS, _SPEC = TypeAdapter(RdmaNodeStatus), TypeAdapter(ProbeSpec)
_TESTS = TypeAdapter[PathTests](PathTests)
_BANDWIDTH_TESTS = TypeAdapter(dict[str, BandwidthTest])
_REQUEST, _INSPECTION = TypeAdapter(InspectionRequest), TypeAdapter(Inspection)

read_tests, write_tests = _TESTS.validate_python, _TESTS.dump_python
read_bandwidth_tests = _BANDWIDTH_TESTS.validate_python
write_bandwidth_tests = _BANDWIDTH_TESTS.dump_python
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


def write_inspection_request(request: InspectionRequest) -> Json:
    return dict(_REQUEST.dump_python(request, mode="json"))


def read_inspection_requests(spec: Json) -> dict[str, InspectionRequest]:
    """Returns the requests by name. One of another version has that version, and no pods."""
    return {
        name: _REQUEST.validate_python(each)
        if each.get("version") == inspections.VERSION
        else InspectionRequest(each.get("version", 0))
        for name, each in spec.get("inspections", {}).items()
    }


def write_inspection(answer: Inspection) -> Json:
    return dict(_INSPECTION.dump_python(answer, mode="json"))


def read_inspection(status: Json, name: str) -> Inspection | None:
    """Returns None until the node has answered the request of that name."""
    if (answer := status.get("inspections", {}).get(name)) is None:
        return None
    if answer.get("version") != inspections.VERSION:
        problem = "its agent is of another release; use the kubectl plugin of that release"
        return Inspection(problem=problem)
    return _INSPECTION.validate_python(answer)
