"""A stand-in for agents, which answers each request in their RdmaNodes as a sound node would."""

from dra_driver.demo import objects
from dra_driver.fabric import documents
from dra_driver.fabric.api import PathStats
from dra_driver.fabric.inspections import HeldNic, InspectedPod, Inspection, QpState, QueuePair
from dra_driver.kube.client import CLAIMS, PODS, RDMA_NODES
from dra_driver.model import DRIVER


def answer(client, item, devices, queue_pairs=1):
    """Each pod holds `devices`, and moves traffic. Returns whether there was a request."""
    spec = item.get("spec", {})
    pairs = tuple(QueuePair(n, n, QpState.RTS, sent=True) for n in range(1, queue_pairs + 1))
    pod = InspectedPod({d: HeldNic(d, queue_pairs=pairs, attributed=True) for d in devices})
    good = PathStats(10, 10, 10, 5)._asdict()
    status = {
        "inspections": {
            name: documents.write_inspection(Inspection(pods=dict.fromkeys(request.pods, pod)))
            for name, request in documents.read_inspection_requests(spec).items()
        },
        "surveys": {
            name: {device: dict.fromkeys(test["peers"], good) for device, test in tests.items()}
            for name, tests in spec.get("checks", {}).items()
        },
    }
    if status["inspections"]:
        body = {"metadata": {"name": item["metadata"]["name"]}, "status": status}
        client.merge(RDMA_NODES, body, "status")
    return bool(status["inspections"])


def add_rank(client, namespace, name, node, devices, labels):
    """Writes a running pod and its allocated claim, as the scheduler and a kubelet would."""
    metadata = {"namespace": namespace, "name": name}
    spec = objects.devices("rdma", count=len(devices))
    claim = client.create(CLAIMS, {"metadata": metadata, "spec": spec})
    pod = objects.pod(namespace, name, claim=name, nodeName=node)
    pod["metadata"]["labels"] = labels
    uid = client.create(PODS, pod)["metadata"]["uid"]
    results = [{"request": "nic", "driver": DRIVER, "pool": node, "device": d} for d in devices]
    claim["status"] = {
        "allocation": {"devices": {"results": results}},
        "reservedFor": [{"resource": "pods", "name": name, "uid": uid}],
    }
    client.replace(CLAIMS, claim, "status")
    client.merge(PODS, {"metadata": metadata, "status": {"phase": "Running"}}, "status")
