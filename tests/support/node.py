"""A node: the real agent as a process, on a synthetic sysfs tree, behind a stand-in kubelet."""

import contextlib
import itertools
import json
import os
import socket
import sys
import tempfile
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from dra_driver.demo import objects
from dra_driver.demo.hosts import HostTree
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.demo.process import Process
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIM_TEMPLATES, CLAIMS, NODES, PODS, SLICES
from dra_driver.model import DRIVER, WITHHELD_ANNOTATION, Ref
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

IB0, RDMA0, RDMA1 = "pci-0000-1a-00-0", "pci-0000-3b-00-0", "pci-0000-5c-00-0"
IB_RESOURCE, ROCE_RESOURCE = "nvidia.com/ib0", "nvidia.com/rdma0"
_numbers = itertools.count()


def node_config(*groups):
    return {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "NodeConfig", "groups": list(groups)}


def three_nics(host):
    host.add_nic("mlx5_0", "0000:1a:00.0", netdev="ib0")
    host.add_nic("mlx5_1", "0000:3b:00.0", netdev="rdma0", link_layer="Ethernet", rate=200)
    host.add_nic("mlx5_2", "0000:5c:00.0", netdev="rdma1", link_layer="Ethernet", rate=200, numa=1)
    return host


def http_get(address, path):
    """The status and body, or 0 if nothing answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


class Service(Process):
    """An rdma-dra command that serves HTTP."""

    def __init__(self, arguments, log, *, prefix=(), env=None):
        # Held but not listening, so that no other socket is given this port in the meantime.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._reservation.getsockname()[1]}"
        command = [*prefix, sys.executable, "-m", "dra_driver", *arguments]
        # Nothing may lead a test to the developer's own cluster.
        ambient = ("KUBECONFIG", "KUBERNETES_", "RDMA_DRA_")
        clean = {key: value for key, value in os.environ.items() if not key.startswith(ambient)}
        clean |= {"HOME": str(log.parent), **(env or {})}
        super().__init__([*command, f"--http-address={self.address}"], log, env=clean)

    def kill(self):
        self._reservation.close()
        return super().kill()

    def http(self, path):
        return http_get(self.address, path)

    def wait_ready(self):
        self.wait_until(lambda: self.http("/readyz")[0] == 200)
        return self

    def samples(self):
        families = text_string_to_metric_families(self.http("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        matches = [
            s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in matches) if matches else None

    def output(self):
        return self.log.read_text()

    def wait_for_log(self, text):
        self.wait_until(lambda: text in self.output())


class Node:
    """It has one InfiniBand and two RoCE NICs, and a namespace of the same name as itself.

    With a cluster, the agent runs under the chart's RBAC and reaches the API through `proxy`.
    """

    def __init__(self, directory, cluster=None, *, populate=three_nics):
        self.name = self.namespace = f"node-{uuid.uuid4().hex[:8]}"
        self.directory = directory
        self.cluster = cluster
        self.host = HostTree(directory / "host")
        populate(self.host)
        self.kubelet = StandInKubelet(directory / "k", directory / "cdi")
        self.kubelet.start()
        self.ledger = self.kubelet.paths.plugin_directory / "grants"
        self.config_file = None
        self.agents = []
        if cluster:
            self.client = cluster.client
            self.uid = objects.add_node(self.client, self.name)["metadata"]["uid"]
            cluster.add_namespace(self.namespace)
            self.proxy = Proxy(cluster.plane)
            self.token_file = directory / "token"
            self.token_file.write_text(cluster.token("node", self.name))
            self.kubeconfig = cluster.plane.write_kubeconfig(
                directory / "kubeconfig", "", self.proxy.url
            )
            document = json.loads(self.kubeconfig.read_text())
            document["users"][0]["user"] = {"tokenFile": str(self.token_file)}
            self.kubeconfig.write_text(json.dumps(document))

    def close(self):
        for agent in self.agents:
            agent.kill()
        self.kubelet.stop()
        if self.cluster:
            self.proxy.close()
            for pod in self.client.list(PODS, self.namespace):
                self.delete_pod(fields.ref(pod))
            self.client.delete(NODES, self.name)
            self.wipe_slices()

    @property
    def agent(self):
        return self.agents[-1]

    def start(self, *flags, ready=True, **options):
        paths = {
            "host-root": self.host.root,
            "kubelet-dir": self.kubelet.paths.root,
            "cdi-dir": self.kubelet.cdi_directory,
            "nri-socket": self.directory / "nri.sock",
            "config": self.config_file,
            "kubeconfig": self.cluster and self.kubeconfig,
        }
        arguments = [f"--{flag}={path}" for flag, path in paths.items() if path]
        log = self.directory / f"agent-{len(self.agents)}.log"
        self.agents.append(
            Service(["node", f"--node-name={self.name}", *arguments, *flags], log, **options)
        )
        if ready:
            self.agent.wait_ready()
            if self.cluster and "--mode=device-plugin" not in flags:
                eventually(lambda: self.kubelet.drivers or "configList" in self._config_text())
        return self.agent

    def configure(self, document):
        """Writes the config as the kubelet updates a ConfigMap: by swapping a symlink."""
        volume = self.directory / "config"
        version = volume / f"..{next(_numbers)}"
        version.mkdir(parents=True)
        (version / "config").write_text(
            document if isinstance(document, str) else json.dumps(document)
        )
        (volume / "..next").symlink_to(version.name)
        (volume / "..next").replace(volume / "..data")
        self.config_file = volume / "config"
        with contextlib.suppress(FileExistsError):
            self.config_file.symlink_to("..data/config")

    def _config_text(self):
        return self.config_file.read_text() if self.config_file else ""

    def restart_kubelet(self):
        self.kubelet.stop()
        if self.cluster:
            self.wipe_slices()
        self.kubelet.start()

    def register_again(self):
        """Deletes the Node and makes it anew. The agent's token was bound to the old one."""
        self.client.delete(NODES, self.name)
        self.uid = objects.add_node(self.client, self.name)["metadata"]["uid"]
        staged = self.token_file.with_suffix(".new")
        staged.write_text(self.cluster.token("node", self.name))
        staged.replace(self.token_file)

    def slices(self):
        return list(self.client.list(SLICES, fieldSelector=f"spec.nodeName={self.name}"))

    def wipe_slices(self):
        query = {"fieldSelector": f"spec.nodeName={self.name}"}
        self.client.request("DELETE", SLICES, SLICES.path(), query=query)

    def devices(self):
        return {d["name"]: d for item in self.slices() for d in item["spec"]["devices"] or ()}

    def schedulable(self):
        return {name for name, device in self.devices().items() if not device.get("taints")}

    def withheld(self):
        notes = (item["metadata"].get("annotations", {}) for item in self.slices())
        return {e["name"]: e for n in notes for e in json.loads(n.get(WITHHELD_ANNOTATION, "[]"))}

    def healthy_units(self, resource):
        """None until the resource's first list has come."""
        units = self.kubelet.units.get(resource)
        return None if units is None else {i for i, u in units.items() if u.health == "Healthy"}

    def specs(self):
        """The CDI specs of claims and pools, by their file names."""
        paths = self.kubelet.cdi_directory.glob(f"{DRIVER}-*")
        return {path.name: path for path in paths}

    def grants(self):
        return {path.name for path in self.ledger.iterdir()}

    def claim(self, *devices, name=None, config=(), pods=(), **result):
        """A claim allocated by hand, for outcomes that the scheduler would avoid."""
        name = name or f"claim-{next(_numbers)}"
        spec = objects.devices(count=len(devices))
        if result.get("adminAccess"):
            spec["devices"]["requests"][0]["exactly"]["adminAccess"] = True
        metadata = {"namespace": self.namespace, "name": name}
        claim = self.client.create(CLAIMS, {"metadata": metadata, "spec": spec})
        base = {"request": "nic", "driver": DRIVER, "pool": self.name, **result}
        results = [base | ({"device": d} if isinstance(d, str) else d) for d in devices]
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self.name]}]}
        claim["status"] = {
            "allocation": {
                "devices": {"results": results, "config": list(config)},
                "nodeSelector": {"nodeSelectorTerms": [term]},
            },
            "reservedFor": [{"resource": "pods", "name": p.name, "uid": p.uid} for p in pods],
        }
        return fields.ref(self.client.replace(CLAIMS, claim, "status"))

    def reserve_for_group(self, claim):
        """Stands in for the scheduler of Kubernetes 1.37, which can name a PodGroup and no pod.

        It fills the list, or this version's controller manager would add each bound pod.
        """
        kind = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups"}
        status = {"reservedFor": [kind | {"name": f"g{n}", "uid": str(n)} for n in range(256)]}
        metadata = {"namespace": claim.namespace, "name": claim.name}
        self.client.merge(CLAIMS, {"metadata": metadata, "status": status}, "status")
        return claim

    def prepare(self, claim, **options):
        return self.kubelet.prepare(claim, **options).claims[claim.uid]

    def unprepare(self, claim, **options):
        response = self.kubelet.unprepare(claim, **options)
        assert list(response.claims) == [claim.uid]
        return response.claims[claim.uid]

    def container(self, claim):
        """Prepares the claim, and gives the device nodes and variables that it leads to."""
        result = self.prepare(claim)
        assert not result.error, result.error
        return self.kubelet.container(i for device in result.devices for i in device.cdi_device_ids)

    def submit(self, spec=None, name=None):
        """A pod with a ResourceClaimTemplate, for the real scheduler to place on this node."""
        name = name or f"pod-{next(_numbers)}"
        template = objects.template(self.namespace, name, spec or objects.devices())
        self.client.create(CLAIM_TEMPLATES, template)
        here = {"kubernetes.io/hostname": self.name}
        pod = objects.pod(self.namespace, name, template=name, nodeSelector=here)
        return fields.ref(self.client.create(PODS, pod))

    def scheduled(self, pod):
        """Waits for the scheduler, and gives the pod's claim."""

        def claim_name():
            found = self.client.get(PODS, pod.name, pod.namespace)
            if found["spec"].get("nodeName"):
                return found["status"]["resourceClaimStatuses"][0]["resourceClaimName"]

        name = eventually(claim_name, f"{pod} to be scheduled")
        return fields.ref(self.client.get(CLAIMS, name, pod.namespace))

    def allocated(self, claim):
        status = self.client.get(CLAIMS, claim.name, claim.namespace)["status"]
        return [result["device"] for result in status["allocation"]["devices"]["results"]]

    def device_status(self, claim):
        return self.client.get(CLAIMS, claim.name, claim.namespace)["status"].get("devices", [])

    def ready(self, claim):
        """The status and reason of each device's Ready condition."""
        conditions = [c for e in self.device_status(claim) for c in e.get("conditions") or ()]
        return [(c["status"], c["reason"]) for c in conditions if c["type"] == "Ready"]

    def wait_unschedulable(self, pod):
        def refused():
            found = self.client.get(PODS, pod.name, pod.namespace)
            assert not found["spec"].get("nodeName"), f"{pod} was scheduled"
            conditions = found["status"].get("conditions", ())
            return any("cannot allocate all claims" in c.get("message", "") for c in conditions)

        eventually(refused, f"the scheduler to refuse {pod}")

    def running_pod(self, resource=None):
        """A pod bound to this node, which asks for one of the extended resource if given."""
        name = f"pod-{next(_numbers)}"
        if not self.cluster:
            return Ref(uid=str(uuid.uuid4()), namespace=self.namespace, name=name)
        pod = objects.pod(self.namespace, name, nodeName=self.name)
        pod["spec"]["containers"][0]["resources"] = {"limits": {resource: 1} if resource else {}}
        return fields.ref(self.client.create(PODS, pod))

    def delete_pod(self, pod):
        path = PODS.path(pod.namespace, pod.name)
        self.client.request("DELETE", PODS, path, body={"gracePeriodSeconds": 0})


@contextlib.contextmanager
def nodes(*, verbose=True):
    """Yields a function that makes a Node, and closes them all at the end."""

    def close(node):
        node.close()
        for agent in node.agents if verbose else ():  # pytest shows this when the test has failed
            print(f"--- {agent.log.name}\n{agent.tail(60)}")

    with contextlib.ExitStack() as stack:

        def make(cluster=None, **options):
            # Not tmp_path, which is too long for the sockets below it.
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rdma-", dir="/tmp"))
            node = Node(Path(directory), cluster, **options)
            stack.callback(close, node)
            return node

        yield make
