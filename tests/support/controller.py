"""The real controller as a process, under the chart's RBAC, behind a proxy of its own."""

from tests.support import chart
from tests.support.node import Service
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


class Controller(Service):
    def __init__(self, cluster, directory, *flags):
        directory.mkdir(parents=True, exist_ok=True)
        self.proxy = Proxy(cluster.plane)
        token = cluster.token("controller")
        kubeconfig = cluster.plane.write_kubeconfig(directory / "kubeconfig", token, self.proxy.url)
        arguments = [f"--kubeconfig={kubeconfig}", f"--namespace={chart.NAMESPACE}"]
        arguments += ["--pending-seconds=1", *flags]
        super().__init__(["controller", *arguments], directory / "controller.log")

    def close(self):
        self.stop()
        self.proxy.close()

    def wait_leading(self):
        self.wait_until(lambda: self.metric("rdma_dra_controller_synced"))
        return self

    def writes(self):
        """All but those for its Leases."""
        own = "/leases", "/selfsubjectreviews"
        return [each for each in self.proxy.writes() if not any(p in each.path for p in own)]


def told(cluster, subject, kind="Pod"):
    """The controller's Events about an object."""
    return [
        event
        for event in cluster.events(subject.name, subject.namespace or "default")
        if event["source"].get("component") == "rdma-dra-controller"
        and (event["involvedObject"]["kind"], event["involvedObject"]["uid"]) == (kind, subject.uid)
    ]


def wait_told(cluster, subject, reason, kind="Pod", *, containing=""):
    """Waits for such an Event, and gives its message."""

    def find():
        messages = [e["message"] for e in told(cluster, subject, kind) if e["reason"] == reason]
        return next((message for message in messages if containing in message), None)

    return eventually(find, f"{reason} on {subject}, with {containing!r}")
