"""What the self-test reads of each of its two nodes: the agent, the NICs and the APIs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from dra_driver.config import loader
from dra_driver.controller import overview
from dra_driver.controller.cache.informers import OUR_SLICES
from dra_driver.kube import agent_report, fields
from dra_driver.kube.client import CONFIG_MAPS, DEVICE_CLASSES, NODES, PODS, SLICES, Client, Object
from dra_driver.model import FRONTEND, Error, Value
from dra_driver.selftest.report import Redactor, StepError

_AGENTS = "app.kubernetes.io/name=rdma-dra,app.kubernetes.io/component=node"
_VERSIONS = {
    "kubelet": "kubeletVersion",
    "runtime": "containerRuntimeVersion",
    "kernel": "kernelVersion",
    "os": "osImage",
    "arch": "architecture",
}


@dataclass(frozen=True)
class Nic:
    """Nic is a compute NIC. `device` is its entry in the overview that `status` prints."""

    device: Object
    attributes: Mapping[str, Value]
    class_name: str  # The DeviceClass through which a claim gets it, if there is one.
    resource_name: str  # The extended resource through which a pod gets it, if there is one.

    @property
    def name(self) -> str:
        return str(self.device["rdmaDevice"])

    @property
    def pooled(self) -> bool:
        """The overview gives a shared-plugin pool's resource names in place of a group."""
        return "/" in self.device["group"]

    @property
    def holders(self) -> int:
        return overview.held(self.device)

    @property
    def free(self) -> bool:
        return not self.device["withheld"] and self.holders < (self.device["shares"] or 0)


@dataclass(frozen=True)
class Node:
    """Node is one end of the test. A rail has several NICs if its port has VFs."""

    name: str
    label: str  # What the report calls it.
    agent: Object  # The agent's pod.
    versions: dict[str, str]
    rails: Mapping[str, list[Nic]]


def read(client: Client, name: str, label: str, redact: Redactor) -> Node:
    """Raises StepError if the node's agent is not there to test."""
    item = cast(Object, client.get(NODES, name))
    agent = _agent(client, name, label)
    redact.hide(agent["metadata"]["namespace"], agent["metadata"]["name"])
    info = item["status"].get("nodeInfo", {})
    versions = {"agent": agent["metadata"]["labels"].get("app.kubernetes.io/version", "")}
    versions |= {key: info.get(field, "") for key, field in _VERSIONS.items()}
    [seen] = overview.fetch(client, name)
    if not seen["healthy"]:
        raise StepError(redact(seen["message"]), "`kubectl rdma status --node NODE` shows more")
    classes, attributes = _read_dra(client, name)
    served = {each for each, amount in item["status"].get("capacity", {}).items() if amount != "0"}
    served |= set(classes.values())
    resource_names = _resource_names(client, seen["config"])
    if _has_device_plugin(agent):  # The kubelet reports a new resource up to 10 s after an install.
        served |= set(resource_names.values())
    rails = defaultdict(list)
    for rail, device in _compute_devices(seen["devices"]):
        redact.hide_devices(device["name"], device["rdmaDevice"], device["ifName"])
        redact.hide(device["leafSwitch"])
        group, published = device["group"], attributes.get(device["rdmaDevice"], {})
        usable = (each for each in (f"rdma-{group}", "rdma-compute", "rdma") if each in classes)
        resource = resource_names.get(group, group.partition(",")[0])
        rails[rail].append(
            Nic(
                device,
                {"linkLayer": device["linkLayer"], "rateGbps": device["rateGbps"], **published},
                next(usable, "") if published else "",
                resource if "/" in resource and resource in served else "",
            )
        )
    return Node(name, label, agent, versions, dict(rails))


def _agent(client: Client, name: str, label: str) -> Object:
    found = client.list(PODS, labelSelector=_AGENTS, fieldSelector=f"spec.nodeName={name}")
    running = [pod for pod in found if pod.get("status", {}).get("phase") == "Running"]
    if not running:
        raise StepError(
            f"no rdma-dra agent runs on {label}",
            "install the chart, and check `kubectl get pods -A -l app.kubernetes.io/name=rdma-dra`",
        )
    # During an upgrade a node has two agents, and the newer one stays.
    return max(cast(list[Object], running), key=lambda pod: pod["metadata"]["creationTimestamp"])


def _has_device_plugin(agent: Object) -> bool:
    variables = (each for c in agent["spec"]["containers"] for each in c.get("env", ()))
    return any(v["name"] == "RDMA_DRA_MODE" and v.get("value") != "dra" for v in variables)


def _read_dra(client: Client, name: str) -> tuple[dict[str, str], dict[str, dict[str, Value]]]:
    """Returns each class's extended resource, and the attributes of each NIC in a slice."""
    if not client.first_served([SLICES], required=True):
        return {}, {}
    slices = client.list(SLICES, fieldSelector=f"{OUR_SLICES},spec.nodeName={name}")
    found = (fields.attributes(d) for item in slices for d in item["spec"].get("devices") or ())
    classes = {
        item["metadata"]["name"]: item["spec"].get("extendedResourceName", "")
        for item in client.list(DEVICE_CLASSES)
    }
    return classes, {str(each.get("rdmaDevice")): each for each in found}


def _resource_names(client: Client, state: Object | None) -> dict[str, str]:
    """Returns each group's extended resource, from the config that the agent follows."""
    config = loader.load(None)
    if state and state["source"]:
        namespace, name, key = state["source"].split("/")
        data = agent_report.content(client.get(CONFIG_MAPS, name, namespace), key)
        try:
            config = loader.parse(data or b"", key)
        except Error as error:
            cure = "`kubectl rdma status` shows what is wrong with it"
            raise StepError("the agents' ConfigMap has no valid config", cure) from error
    return {group.name: group.resource_name for group in config.groups}


def _compute_devices(devices: list[Object]) -> list[tuple[str, Object]]:
    """Gives each device's rail. If none has that attribute, the ports count in PCI order."""
    if on_rails := [(each["rail"], each) for each in devices if each["rail"]]:
        return on_rails
    ports: dict[str, str] = {}
    return [
        (ports.setdefault(each["pfAddress"] or each["name"], str(len(ports))), each)
        for each in devices
        if each["role"] != FRONTEND
    ]
