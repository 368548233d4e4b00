"""A list that is decoded to a shape gives the same digests as one that is decoded whole."""

import json

import pytest

from dra_driver.controller import reader
from dra_driver.controller.cache import claims, nodes, rdma_nodes, shapes
from dra_driver.kube import decoding, objects
from dra_driver.kube.device_status import CONTROLLER_MANAGER
from dra_driver.model import DRIVER, UNHEALTHY_TAINT

METADATA = {
    "namespace": "team",
    "name": "one",
    "uid": "u",
    "resourceVersion": "1",
    "labels": {"a": "b"},
    "ownerReferences": [
        {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "o", "controller": True}
    ],
    "managedFields": [{"manager": CONTROLLER_MANAGER, "fieldsV1": {"f:unread": {}}}],
}
TAINT = {"key": UNHEALTHY_TAINT, "value": "LinkDown", "effect": "NoSchedule"}
CONDITION = {"type": "Ready", "status": "Unknown", "reason": "LinkDown", "message": "m"}
NODE = {
    "spec": {"unschedulable": True, "taints": [TAINT]},
    "status": {"conditions": [CONDITION], "capacity": {"a/b": "1"}, "allocatable": {"a/c": "1"}},
}
TEXTS = ("rdmaDevice", "ifName", "group", "linkLayer", "role", "leafSwitch", "pfAddress", "other")
DEVICE = {
    "name": "nic",
    "attributes": {name: {"string": name} for name in TEXTS}
    | {"rail": {"int": 1}, "rateGbps": {"int": 400}, "simulated": {"bool": True}}
    | {"many": {"ints": [1]}, "firmware": {"version": "1.2.3"}},
    "capacity": {"shares": {"value": "4"}},
    "allowMultipleAllocations": True,
    "taints": [TAINT],
}
OTHERS = [{"name": "a", "consumesCounters": []}, {"name": "b", "bindingConditions": []}]
POOL = {"name": "n", "generation": 2, "resourceSliceCount": 3}
SLICE = {"spec": {"driver": "other", "nodeName": "n", "pool": POOL, "devices": [DEVICE, *OTHERS]}}
TERMS = {
    "deviceClassName": "rdma",
    "count": 2,
    "allocationMode": "All",
    "adminAccess": True,
    "selectors": [{"cel": {"expression": "true"}}],
    "tolerations": [TAINT | {"operator": "Exists"}],
    "capacity": {"requests": {"shares": "1"}},
}
REQUESTS = [
    {"name": "a", "exactly": TERMS},
    {"name": "b", "firstAvailable": [TERMS | {"name": "c"}]},
]
ASKED = {
    "requests": REQUESTS,
    "constraints": [{"matchAttribute": "a/b", "requests": ["a"]}, {"distinctAttribute": "a/c"}],
    "config": [{"opaque": {"driver": DRIVER, "parameters": {"wrong": 1}}}],
}
KEY = {"driver": DRIVER, "pool": "n", "device": "nic", "shareID": "s"}
NAMED = [{"key": "metadata.name", "operator": "In", "values": ["n"]}]
HELD = {
    "allocation": {
        "devices": {
            "results": [KEY | {"request": "a"}, KEY | {"request": "b", "adminAccess": True}]
        },
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": NAMED, "matchExpressions": NAMED}]},
    },
    "reservedFor": [{"resource": "pods", "name": "p", "uid": "o"}],
    "devices": [KEY | {"conditions": [CONDITION, CONDITION | {"type": "Healthy"}]}],
}
PROBES = {"version": 1, "peers": {"d": {"n/d": "1"}}, "verdicts": {"d": {"episode": "e"}}}
RDMA_NODE = {
    "spec": {"cordons": {"d": {"by": "me"}}, "probes": PROBES},
    "status": {"version": 1, "nics": {"d": {"episode": "e"}}, "agent": {"config": {"digest": "x"}}},
}


def findings(item):
    node = rdma_nodes.read(item)
    return node.status, rdma_nodes.faults({"one": node})


@pytest.mark.parametrize(
    ("resource", "digest", "item"),
    [
        (shapes.NODES, nodes.read_node, NODE),
        (shapes.NODE_LABELS, lambda item: item["metadata"]["labels"], NODE),
        (shapes.SLICES, nodes.read_slice, SLICE),
        (shapes.SLICE_NICS, nodes.read_nics, SLICE),
        (shapes.CLAIMS, claims.read_claim, {"spec": {"devices": ASKED}}),
        (shapes.CLAIMS, claims.read_claim, {"spec": {"devices": ASKED}, "status": HELD}),
        (shapes.RDMA_NODES, rdma_nodes.read, RDMA_NODE),
        (shapes.FINDINGS, findings, RDMA_NODE),
        (shapes.REPORTS, reader._report, RDMA_NODE),
    ],
)
def test_a_shape_has_every_field_that_its_digest_reads(resource, digest, item):
    item = item | {"metadata": METADATA}
    page = json.dumps({"metadata": {"resourceVersion": "1", "continue": "c"}, "items": [item]})
    read = decoding.loads(page.encode(), objects.Page[resource.shape])
    assert "f:unread" not in str(read)
    assert read["metadata"]["continue"] == "c"
    assert digest(read["items"][0]) == digest(item)


@pytest.mark.parametrize(
    "odd", ['"text"', "[" * 5000 + "]" * 5000, "9" * 5000, '"\\ud800"'], ids=len
)
def test_json_that_does_not_fit_the_shape_is_read_whole(odd):
    data = f'{{"unknown": {odd}, "spec": {odd}, "metadata": {json.dumps(METADATA)}}}'
    assert decoding.loads(data.encode(), objects.Node)["metadata"] == METADATA
