"""What to show of a lab when a test has failed."""

import subprocess
from collections.abc import Callable, Iterator
from functools import partial

from dra_driver.model import Error
from tests.e2e.lab import cluster, images

_TIMEOUT = 20


def sections(lab: cluster.Lab) -> Iterator[tuple[str, str]]:
    """Titles and texts. A part that cannot be read gives its error, since the lab may be broken."""
    kubectl = partial(lab.kubectl, timeout=_TIMEOUT)
    kinds = "nodes,pods,resourceclaims,resourceslices"
    yield "objects", _read(kubectl, "get", kinds, "--all-namespaces", "-o", "wide")
    events = _read(kubectl, "events", "--all-namespaces").splitlines()
    yield "events", "\n".join(events[-60:])

    columns = "custom-columns=:.metadata.namespace,:.metadata.name,:.spec.containers[*].image"
    for line in _read(kubectl, "get", "pods", "--all-namespaces", "-o", columns).splitlines():
        match line.split():
            case [namespace, name, used] if namespace == lab.namespace or images.DRIVER in used:
                logs = ("logs", "-n", namespace, name, "--all-containers", "--tail=80")
                yield f"log of {namespace}/{name}", _read(kubectl, *logs)

    for node in lab.nodes:
        script = "rdma link; tail -n 40 /var/log/kubelet.log; tail -n 10 /var/log/containerd.log"
        yield f"links, kubelet and containerd of {node.name}", _read(node.run, script, _TIMEOUT)


def _read(source: Callable[..., str], *args: object) -> str:
    try:
        return source(*args)
    except (Error, subprocess.TimeoutExpired) as error:
        return str(error)
