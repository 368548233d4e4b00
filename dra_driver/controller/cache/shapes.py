"""The large kinds, each with only the fields that its digest reads.

Most of an object's JSON is managedFields, images and the like, and a list is decoded without them.
A digest that reads a further field must name it here. `test_shapes.py` compares the two readings.
"""

from typing import Any, TypedDict

from dra_driver.kube import client as api
from dra_driver.kube import dra_objects, objects


class _Name(TypedDict, total=False):
    name: str
    uid: str


class _Labels(_Name, total=False):
    labels: dict[str, str]


class _LabelledNode(TypedDict):
    metadata: _Labels


class _Condition(TypedDict, total=False):
    type: str
    status: str
    reason: str
    message: str


class _DeviceStatus(dra_objects.DeviceKey, total=False):
    conditions: list[_Condition] | None


class _ClaimStatus(TypedDict, total=False):
    allocation: dra_objects.Allocation
    reservedFor: list[dra_objects.Consumer]
    devices: list[_DeviceStatus]


class _Claim(objects.Stored, total=False):
    spec: dra_objects.ClaimSpec
    status: _ClaimStatus


class _NicAttributes(TypedDict, total=False):
    rdmaDevice: Any
    ifName: Any
    group: Any
    linkLayer: Any
    rateGbps: Any
    role: Any
    rail: Any
    simulated: Any
    leafSwitch: Any
    pfAddress: Any


class _Nic(dra_objects.Sharing, total=False):
    name: str
    attributes: _NicAttributes
    taints: list[dra_objects.Taint]


class _NicsSpec(TypedDict, total=False):
    pool: dra_objects.SlicePool
    devices: list[_Nic] | None


class _NicsSlice(objects.Stored):
    spec: _NicsSpec


class _ReportSpec(TypedDict, total=False):
    cordons: dict[str, Any]


class _ReportStatus(TypedDict, total=False):
    agent: dict[str, Any]


class _Report(objects.Stored, total=False):
    spec: _ReportSpec
    status: _ReportStatus


class _Faults(TypedDict, total=False):
    version: Any
    verdicts: Any


class _FaultsSpec(TypedDict, total=False):
    probes: _Faults


class _Findings(objects.Stored, total=False):
    spec: _FaultsSpec
    status: dict[str, Any]


NODES = api.NODES.only(objects.Node)
NODE_LABELS = api.NODES.only(_LabelledNode)
CLAIMS = api.CLAIMS.only(_Claim)
SLICES = api.SLICES.only(dra_objects.ResourceSlice)
SLICE_NICS = api.SLICES.only(_NicsSlice)  # for `nodes.read_nics`
RDMA_NODES = api.RDMA_NODES.only(objects.RdmaNode)
FINDINGS = api.RDMA_NODES.only(_Findings)  # Of the probe spec, this has only the faults.
REPORTS = api.RDMA_NODES.only(_Report)  # for `status`, which shows nothing of the probes
