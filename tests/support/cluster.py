"""A real control plane, with the chart's RBAC, admission policies and DeviceClasses."""

import contextlib
import http.client
import json
import ssl

from dra_driver.demo import objects
from dra_driver.kube import credentials
from dra_driver.kube.client import EVENTS, NODES, SLICES, ApiError, Client, Resource
from dra_driver.model import DRIVER
from tests.support import chart
from tests.support.waiting import eventually

ALPHA_GATES = dict.fromkeys(
    ("DRADeviceTaints", "DRAConsumableCapacity", "DRAExtendedResource", "ResourceHealthStatus"),
    True,
)
NAMESPACES = Resource("v1", "namespaces")
ACCOUNTS = Resource("v1", "serviceaccounts")


class Cluster:
    def __init__(self, plane, *, alpha=False):
        self.plane = plane
        self.alpha = alpha
        self.client = Client(credentials.load(str(plane.kubeconfig)))  # the administrator's
        self.install()
        self._wait_for_policy()

    def install(self, values=None):
        """Applies the chart but for its workloads: the tests run those as processes."""
        self.apply(
            [d for d in chart.render(values) if d["kind"] not in ("DaemonSet", "Deployment")]
        )

    def apply(self, documents, *flags):
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
        return self.plane.kubectl("apply", "--validate=strict", "-f-", *flags, stdin=manifest)

    def post(self, path, text):
        """Sends JSON exactly as it is written, which neither our client nor kubectl would."""
        user = json.loads(self.plane.kubeconfig.read_text())["users"][0]["user"]
        headers = {"Authorization": f"Bearer {user['token']}", "Content-Type": "application/json"}
        tls = ssl.create_default_context(cafile=self.plane.ca_file)
        server = self.plane.url.removeprefix("https://")
        with contextlib.closing(http.client.HTTPSConnection(server, context=tls)) as connection:
            connection.request("POST", path, text, headers)
            response = connection.getresponse()
            assert response.status == 201, response.read()

    def token(self, account, node=None):
        """A token of one of the chart's accounts, bound to `node` as its pod's would be."""
        spec = {"expirationSeconds": 3600}
        if node:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Node", "name": node}
        path = ACCOUNTS.path(chart.NAMESPACE, f"rdma-dra-{account}", "token")
        return self.client.request("POST", ACCOUNTS, path, body={"spec": spec})["status"]["token"]

    def client_for(self, token):
        kubeconfig = self.plane.write_kubeconfig(self.plane.directory / "scratch.kubeconfig", token)
        return Client(credentials.load(str(kubeconfig)))

    def add_namespace(self, name):
        labels = {"resource.kubernetes.io/admin-access": "true"}
        self.client.create(NAMESPACES, {"metadata": {"name": name, "labels": labels}})
        eventually(lambda: self.client.find(ACCOUNTS, "default", name), "the default account")

    def events(self, name, namespace="default"):
        """Of the object with that name, oldest first."""
        found = self.client.list(EVENTS, namespace, fieldSelector=f"involvedObject.name={name}")
        return sorted(found, key=lambda event: event["metadata"]["name"])

    def _wait_for_policy(self):
        objects.add_node(self.client, "policy-probe")
        agent = self.client_for(self.token("node", "policy-probe"))
        pool = {"name": "other", "generation": 1, "resourceSliceCount": 1}
        body = {
            "metadata": {"name": "probe"},
            "spec": {"driver": DRIVER, "nodeName": "other", "pool": pool},
        }

        def denied():
            try:
                agent.create(SLICES, body, dryRun="All")
            except ApiError as error:
                return "may write only" in str(error)

        eventually(denied, "the admission policy to take effect")
        self.client.delete(NODES, "policy-probe")
