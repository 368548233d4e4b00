"""How long a pod waits for its explanation behind another namespace's claims.

    python -m tests.benchmarks.explanations [--nodes N]

The API server and the controller are real. No scheduler runs: each pod is marked as it would be.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dra_driver.demo import objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, PODS
from tests.benchmarks.population import REFUSAL, Population, add_namespace
from tests.benchmarks.usage import rss_mib
from tests.support import chart
from tests.support.cluster import Cluster
from tests.support.controller import wait_told
from tests.support.node import Service
from tests.support.scenarios import NIC

TRIES = 5


def too_fast(number):
    """No two numbers give the same question, so no answer serves twice."""
    return objects.devices("rdma-ib", cel=f"{NIC}.rateGbps >= {800 + number}")


def costly(number):
    def option(request, n):
        selectors = [{"cel": {"expression": f"{NIC}.rateGbps > {-number * 256 - request * 8 - n}"}}]
        return {"name": f"a{n}", "deviceClassName": "rdma-ib", "selectors": selectors}

    requests = [
        {"name": f"r{request}", "firstAvailable": [option(request, n) for n in range(8)]}
        for request in range(32)
    ]
    return {"devices": {"requests": requests}}


LOADS = {
    "nothing": [],
    "20 claims of 32 requests with 8 alternatives": [costly(n) for n in range(20)],
    "1,500 pending pods, each with its own selector": [too_fast(n) for n in range(100, 1600)],
}


def submit(client, namespace, name, spec):
    client.create(CLAIMS, {"metadata": {"namespace": namespace, "name": name}, "spec": spec})
    pod = client.create(PODS, objects.pod(namespace, name, claim=name))
    pod["status"]["conditions"] = [REFUSAL]
    return fields.ref(client.replace(PODS, pod, "status"))


def delays(cluster, noisy, specs):
    """Yields the seconds from a pod's creation to its Event, of which 5 are --pending-seconds."""
    client, quiet = cluster.client, f"{noisy}-neighbour"
    for namespace in (noisy, quiet):
        add_namespace(client, namespace)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: submit(client, noisy, f"p{each[0]}", each[1]), enumerate(specs)))
    for n in range(TRIES):
        started = time.monotonic()
        pod = submit(client, quiet, f"p{n}", too_fast(n))
        wait_told(cluster, pod, "RdmaSelectionUnsatisfied", containing="excludes all")
        yield time.monotonic() - started
    for resource in (PODS, CLAIMS):
        for namespace in (noisy, quiet):
            client.request("DELETE", resource, resource.path(namespace), timeout=300)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=500, help="(default: 500)")
    nodes = parser.parse_args().nodes
    with (
        tempfile.TemporaryDirectory() as name,
        ControlPlane(Path(name, "plane"), scheduler=False, controller_manager=False) as plane,
    ):
        cluster = Cluster(plane)
        Population(Path(name, "host"), nodes).create_in(cluster.client)
        kubeconfig = plane.write_kubeconfig(Path(name, "config"), cluster.token("controller"))
        flags = [f"--kubeconfig={kubeconfig}", f"--namespace={chart.NAMESPACE}"]
        with Service(["controller", *flags], Path(name, "controller.log")) as controller:
            controller.wait_until(lambda: controller.metric("rdma_dra_controller_synced"))
            for n, (title, specs) in enumerate(LOADS.items()):
                times = sorted(delays(cluster, f"load-{n}", specs))
                print(
                    f"Behind {title}: median {times[TRIES // 2]:.1f} s, worst {times[-1]:.1f} s, "
                    f"peak RSS {rss_mib(controller, peak=True):.0f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
