"""The objects of a large cluster, with the size that real ones have.

Each node has 8 NICs, 5 claims, 62 labels and 50 images. Each NIC has 4 paths, a bandwidth result
and a QoS summary. The labels and peers are those that an earlier leader would have left.
"""

import json
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import NamedTuple

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.config import native
from dra_driver.demo import hosts, objects
from dra_driver.fabric import documents
from dra_driver.fabric.api import (
    ENFORCE,
    Bandwidth,
    BandwidthResult,
    Neighbour,
    Nic,
    ProbeSpec,
    RdmaNodeStatus,
    State,
    all_nics,
    nic_id,
)
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL
from dra_driver.host.discovery import Host
from dra_driver.kube import device_status
from dra_driver.kube.client import CLAIMS, DEVICE_CLASSES, NODES, PODS, RDMA_NODES, SLICES, Resource
from dra_driver.kube.device_status import (
    CONTROLLER_MANAGER,
    HEALTHY,
    NODE_MANAGER,
    READY,
    ReadyStatus,
)
from dra_driver.model import DRIVER
from tests.benchmarks.stand_in_api import encode
from tests.support import fabrics
from tests.support.cluster import ACCOUNTS, NAMESPACES
from tests.support.scenarios import NIC

CLAIMS_PER_NODE = 5
PENDING_ON_EVERY = 20  # On one node in 20 a claim waits, which is one claim in 100.
NODES_A_BLOCK, NAMESPACES_USED = 32, 10
REFUSAL = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "cannot allocate all claims",
}
_NOW = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
_ATOMIC = ("nics", "probes", "data")  # The server tracks one owner for all that is in these.
_LIST_KEYS = {
    "conditions": ["type"],
    "reservedFor": ["uid"],
    "devices": ["device", "driver", "pool"],
}


class Entry(NamedTuple):
    resource: Resource
    namespace: str
    name: str
    data: bytes
    fields: Mapping = MappingProxyType({})  # For the stand-in's field selectors.


def add_namespace(client, name):
    client.create(NAMESPACES, {"metadata": {"name": name}})
    client.create(ACCOUNTS, {"metadata": {"namespace": name, "name": "default"}})


def device_entry(node, device, *, ok=True):
    """Returns what an agent writes in a claim's status."""
    ready = ReadyStatus(ok, "DeviceHealthy" if ok else "LinkDown", f"{device} (mlx5_0, ib0)")
    return device_status.identity(node, device, "") | {
        "conditions": [ready.condition(kind, {}) for kind in (READY, HEALTHY)],
        "data": {"rdmaDevice": "mlx5_0", "linkLayer": "InfiniBand", "rateGbps": 400},
        "networkData": {"interfaceName": "ib0"},
    }


class Population:
    """Population makes most objects from templates, in which each `$word` is filled in."""

    def __init__(self, directory, nodes):
        self.nodes = [f"gpu-{number}" for number in range(nodes)]
        self.held = []  # Each is a node, a device, and the namespace and name of its claim and pod.
        self.waiting = []  # Each is the namespace and name of a pod.
        states = scan_once(Host(hosts.gpu_server(directory).root), native.DEFAULT)
        snapshot = Snapshot(native.DEFAULT, {state.device.name: state for state in states})
        devices = slices.contents(snapshot, {}, slices.Features())[0].devices
        self._devices = [device["name"] for device in devices]
        self._node, self._slice, self._claim = _node(), _slice(devices), _held_claim()

    def load_into(self, stand_in):
        selector = f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].group == "ib"'
        spec = {"selectors": [{"cel": {"expression": selector}}]}
        device_class = _fill(_stored({"name": "rdma-ib"}, helm={"spec": spec}))
        stand_in.load(DEVICE_CLASSES.plural, "", "rdma-ib", device_class, {})
        for resource, *rest in self._entries():
            stand_in.load(resource.plural, *rest)

    def create_in(self, client):
        """Writes the objects to a real API server that has the chart's DeviceClasses."""

        def create(entry):
            item = json.loads(entry.data)
            for key in ("uid", "resourceVersion", "managedFields"):
                del item["metadata"][key]
            stored = client.create(entry.resource, item)
            if "status" in item and entry.resource is not NODES:
                client.replace(entry.resource, stored | {"status": item["status"]}, "status")

        for n in range(NAMESPACES_USED):
            add_namespace(client, f"team-{n}")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(create, self._entries()))

    def _entries(self):
        statuses = {node: self._status(number) for number, node in enumerate(self.nodes)}
        nics = all_nics(statuses)
        mesh = fabrics.mesh(nics)
        for number, node in enumerate(self.nodes):
            block = f"block-{number // NODES_A_BLOCK}"
            yield Entry(NODES, "", node, _fill(self._node, node=node, block=block))
            selectable = {"spec.driver": DRIVER, "spec.nodeName": node}
            data = _fill(self._slice, node=node).replace(b":0000:0", b":%04x:0" % number)  # GUIDs
            yield Entry(SLICES, "", node, data, selectable)
            yield Entry(RDMA_NODES, "", node, _rdma_node(node, statuses[node], mesh, nics))
            yield from self._claims(number, node)

    def _claims(self, number, node):
        namespace = f"team-{number // PENDING_ON_EVERY % NAMESPACES_USED}"
        waits = number % PENDING_ON_EVERY == 0
        for device in self._devices[: CLAIMS_PER_NODE - waits]:
            name, pod = f"{node}-{device}", str(uuid.uuid4())
            data = _fill(self._claim, node=node, device=device, team=namespace, pod=pod)
            self.held.append((node, device, namespace, name))
            yield Entry(CLAIMS, namespace, name, data)
        if waits:
            metadata = {"namespace": namespace, "name": node}
            spec = objects.devices("rdma-ib", count=5 + number % 8)
            if number == PENDING_ON_EVERY:  # Counting devices cannot explain this one.
                spec = objects.devices("rdma-ib", cel=f"{NIC}.rateGbps >= 800")
            yield Entry(CLAIMS, namespace, node, _fill(_stored(metadata, user={"spec": spec})))
            pod = {"spec": objects.pod(namespace, node, claim=node)["spec"]}
            status = {"status": {"phase": "Pending", "conditions": [REFUSAL]}}
            data = _fill(_stored(metadata, user=pod, scheduler=status))
            self.waiting.append((namespace, node))
            yield Entry(PODS, namespace, node, data, {"status.phase": "Pending"})

    def _status(self, number):
        (block, place), now, boot = divmod(number, NODES_A_BLOCK), int(time.time()), uuid.uuid4()
        nics = {}
        for rail, device in enumerate(self._devices):
            nic, rate = number * len(self._devices) + rail + 1, 390 * 10**9 + number
            partner = nic_id(f"gpu-{number ^ 1}", device)
            result = BandwidthResult(f"0a1b2c3d-{nic}", partner, now - 600 - number, rate, rate)
            nics[device] = Nic(
                f"mlx5_{rail}",
                str(rail),
                Neighbour(
                    f"{block:014x}{rail:02x}", f"leaf-{block}-{rail}", str(place + 1), ("s",)
                ),
                network="ib:fe80:0000:0000:0000/0x7fff",
                address=f"{nic},2,1,4096",
                bandwidth=Bandwidth("15b3:1021 400", boot.hex[:8], now - 86400, "", (result,)),
                qos="PFC on priority 3 for DSCP 24-31",
            )
        return RdmaNodeStatus(ENFORCE, nics)


def _fill(template, **words):
    for word, value in {"uid": str(uuid.uuid4()), **words}.items():
        template = template.replace(f"${word}".encode(), value.encode())
    return template


def _owned(value, key=""):
    """Returns the tree of names that the API server puts in managedFields."""
    if isinstance(value, dict) and key not in _ATOMIC:
        return {f"f:{name}": _owned(each, name) for name, each in value.items()}
    if isinstance(value, list) and (names := _LIST_KEYS.get(key)) and names[0] in value[0]:
        keys = (encode({name: each[name] for name in names}).decode() for each in value)
        return {f"k:{k}": {".": {}, **_owned(each)} for k, each in zip(keys, value, strict=True)}
    return {}


def _stored(metadata, head=(), **parts):
    """Returns an object's JSON as the server has it. Each of `parts` is one manager's fields."""
    item = {"metadata": metadata | {"uid": "$uid", "resourceVersion": "1"}, **dict(head)}
    entry = {"operation": "Apply", "apiVersion": "v1", "time": _NOW, "fieldsType": "FieldsV1"}
    managed = [{"manager": name, **entry, "fieldsV1": _owned(part)} for name, part in parts.items()]
    for part in parts.values():
        item |= {key: item.get(key, {}) | value for key, value in part.items()}
    item["metadata"] |= {"creationTimestamp": _NOW, "managedFields": managed}
    return encode(item)


def _node():
    labels = {f"feature.node.kubernetes.io/cpu-feature-{n}": "true" for n in range(59)}
    labels |= {"kubernetes.io/hostname": "$node", FABRIC_LABEL: "fabric", BLOCK_LABEL: "$block"}
    images = [{"names": [f"example.invalid/image-{n}@sha256:{n:064x}"]} for n in range(50)]
    amounts = {"cpu": "224", "memory": "2Ti", "pods": "110", "nvidia.com/gpu": "8"}
    states = {"Ready": "True"} | {f"{each}Pressure": "False" for each in ("Memory", "Disk", "PID")}
    times = {"lastHeartbeatTime": _NOW, "lastTransitionTime": _NOW}
    conditions = [{"type": kind, "status": state, **times} for kind, state in states.items()]
    status = {
        "conditions": conditions,
        "images": images,
        "capacity": amounts,
        "allocatable": amounts,
    }
    return _stored({"name": "$node"}, kubelet={"metadata": {"labels": labels}, "status": status})


def _slice(devices):
    pool = {"name": "$node", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": "$node", "pool": pool, "devices": devices}
    return _stored({"name": "$node"}, agent={"spec": spec})


def _held_claim():
    result = {"request": "nic", "driver": DRIVER, "pool": "$node", "device": "$device"}
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["$node"]}]}
    allocation = {
        "devices": {"results": [result]},
        "nodeSelector": {"nodeSelectorTerms": [on_node]},
    }
    pod = {"resource": "pods", "name": "$node-$device", "uid": "$pod"}
    return _stored(
        {"namespace": "$team", "name": "$node-$device"},
        user={"spec": objects.devices("rdma-ib")},
        scheduler={"status": {"allocation": allocation, "reservedFor": [pod]}},
        **{NODE_MANAGER: {"status": {"devices": [device_entry("$node", "$device")]}}},
    )


def _rdma_node(node, status, mesh, nics):
    others = {device: sorted(mesh[nic_id(node, device)]) for device in status.nics}
    probed = {
        d: n._replace(paths=dict.fromkeys(others[d], State.OK)) for d, n in status.nics.items()
    }
    spec = ProbeSpec({d: {peer: nics[peer].address for peer in others[d]} for d in others})
    parts = {
        NODE_MANAGER: {"status": documents.write_status(status._replace(nics=probed))},
        CONTROLLER_MANAGER: {"spec": {"probes": documents.write_spec(spec)}},
    }
    head = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode"}
    return _fill(_stored({"name": node}, head, **parts))
