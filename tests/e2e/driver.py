"""The real chart in the lab, and the pods that tests run against it."""

import json
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dra_driver.demo import binaries, objects
from dra_driver.model import DRIVER
from tests.e2e.lab import images
from tests.support.chart import CHART, NAMESPACE

AGENTS = "app.kubernetes.io/name=rdma-dra,app.kubernetes.io/component=node"
ROCE = "nvidia.com/rdma0"
# For tests that act on a held NIC's netdev from the host.
NETDEVS_STAY = {"groups": [{"name": "roce", "resourceName": ROCE, "network": {"type": "none"}}]}
_installed = {}  # the values in force, by lab


def install(lab, chart=CHART, tag=images.DRIVER_TAG, **values):
    """Installs or upgrades the chart, and returns once every agent runs with these values."""
    if _installed.get(lab.pid) == (tag, values):
        return
    system = lab.in_namespace(NAMESPACE)
    image = {
        "repository": images.DRIVER_REPOSITORY,
        "tag": tag,
        "pullPolicy": "Never",
    }
    # A fresh annotation restarts the agents, so that `rollout status` covers a new config too.
    node = {
        "podAnnotations": {"rollout": secrets.token_hex(4)},
        "updateStrategy": {"rollingUpdate": {"maxSurge": "100%"}},
        **values.get("node", {}),
    }
    file = lab.directory / "values.json"
    file.write_text(json.dumps({"image": image, **values, "node": node}))
    system.helm("upgrade", "--install", "rdma-dra", chart, f"--values={file}")
    wait_rolled_out(lab)
    _installed[lab.pid] = tag, values


def helm(lab, command, *arguments):
    """Changes the release in some other way than `install` does."""
    _installed.pop(lab.pid, None)
    lab.in_namespace(NAMESPACE).helm(command, "rdma-dra", *arguments)


def plugin(lab, *arguments):
    """Runs `kubectl rdma` through the real kubectl."""
    path = f"PATH={Path(sys.executable).parent}"
    return lab.run("env", path, binaries.find("kubectl"), "rdma", *arguments)


def wait_rolled_out(lab):
    system = lab.in_namespace(NAMESPACE)
    system.kubectl("rollout", "status", "daemonset/rdma-dra-node", "--timeout=230s")

    def settled():
        pods = system.get("pods", "-l", AGENTS)["items"]
        logs = (system.logs(pod["metadata"]["name"]) for pod in pods)
        active = all("another agent" not in log or "taking over" in log for log in logs)
        return len(pods) == lab.size and active and pods

    for each in lab.wait_for(settled, "the old agents to go"):
        # A pod's condition dates from its standby, when the slices were still the old agent's.
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{each['metadata']['name']}:8080/proxy/readyz"
        lab.wait_for(partial(lab.kubectl, "get", "--raw", path), "the new agent to publish")


def agent(lab, node):
    pods = lab.in_namespace(NAMESPACE).get(
        "pods", "-l", AGENTS, f"--field-selector=spec.nodeName={node.name}"
    )
    return pods["items"][0]["metadata"]["name"]


def agent_log(lab, node):
    return lab.in_namespace(NAMESPACE).logs(agent(lab, node))


def devices(lab, node):
    slices = lab.get("resourceslices", f"--field-selector=spec.nodeName={node.name}")["items"]
    return {device["name"]: device for item in slices for device in item["spec"]["devices"] or ()}


def allocatable(lab, node, resource=ROCE):
    return lab.get("node", node.name)["status"]["allocatable"].get(resource)


def pod(name, node, **spec):
    container = {"name": "main", "image": images.VERBS, "imagePullPolicy": "Never"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "nodeSelector": {"kubernetes.io/hostname": node.name},
            "containers": [container],
            "automountServiceAccountToken": False,  # Its volume is slow to mount under emulation.
            **spec,
        },
    }


def with_claim(manifest, netdev="", class_name="rdma-compute"):
    """The pod and a ResourceClaimTemplate for one NIC, on `netdev` if given."""
    name = manifest["metadata"]["name"]
    cel = netdev and f'device.attributes["{DRIVER}"].ifName == "{netdev}"'
    manifest["spec"]["resourceClaims"] = [{"name": "rdma", "resourceClaimTemplateName": name}]
    manifest["spec"]["containers"][0]["resources"] = {"claims": [{"name": "rdma"}]}
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": objects.devices(class_name, cel=cel)},
    }
    return [template, manifest]


def with_resource(manifest, resource=ROCE):
    manifest["spec"]["containers"][0]["resources"] = {"limits": {resource: 1}}
    return [manifest]


def with_doctor(manifest):
    manifest["spec"]["containers"][0] |= {"image": images.DRIVER, "command": ["sleep", "infinity"]}
    manifest["spec"]["terminationGracePeriodSeconds"] = 0
    return manifest


def verbs_devices(lab, name):
    return [line.split()[0] for line in lab.exec(name, "ibv_devices").splitlines()[2:]]


def open_queue_pair(lab, name):
    """Leaves a server in the pod, with one queue pair that waits for its peer."""
    lab.exec(name, "ibv_rc_pingpong -g 1 >/dev/null 2>&1 &")
    lab.wait_for(lambda: lab.exec(name, "ss -Hltn sport = 18515"), "the server to listen")


def inspected(lab, name):
    """Returns what `diagnose` has learned of the pod's use of its one NIC."""
    [rank] = json.loads(plugin(lab, "diagnose", name, "-n", lab.namespace, "-o", "json"))["ranks"]
    [device] = rank["devices"]
    return device["use"]


def wait_unschedulable(lab, name, why="cannot allocate all claims"):
    def refused():
        return why in lab.get("pod", name)["status"]["conditions"][0]["message"]

    lab.wait_for(refused, f"the scheduler to refuse {name}")


def pingpong(lab, server, client):
    """Verbs traffic between two pods, each over the one device that it sees."""
    command = "timeout 90 ibv_rc_pingpong -g 1 -n 20"
    address = lab.get("pod", server)["status"]["podIP"]
    with ThreadPoolExecutor() as pool:
        served = pool.submit(lab.exec, server, command)
        lab.wait_for(lambda: lab.exec(server, "ss -Hltn sport = 18515"), "the server to listen")
        assert "20 iters" in lab.exec(client, f"{command} {address}")
        assert "20 iters" in served.result()
