"""What a test can do to a running lab."""

import json
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from dra_driver.demo import binaries
from dra_driver.model import Error
from tests.e2e.lab import cache, images, topology

T = TypeVar("T")
Manifest = dict[str, Any] | list[dict[str, Any]] | str | Path

# Only ends a hung step. Under emulation on a busy machine, a pod can take a minute to start.
TIMEOUT = 240


class CommandError(Error):
    def __init__(self, command: str, status: int, output: str) -> None:
        super().__init__(f"`{command}` exited with status {status}:\n{output}")
        self.status = status
        self.output = output


def wait_for(condition: Callable[[], T], what: str = "", timeout: float = TIMEOUT) -> T:
    """Polls until `condition` returns something true, and returns that.

    A failed command or assertion, or a field that is not there, counts as "not yet".
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := condition():
                return last
        except (CommandError, AssertionError, LookupError) as error:
            last = error
        if time.monotonic() > deadline:
            what = what or getattr(condition, "__name__", "a condition")
            raise TimeoutError(f"waited {timeout:g} s for {what}; last saw {last!r}")
        time.sleep(1)


@dataclass(frozen=True)
class Lab:
    """A running lab. Commands raise CommandError on failure, and default to `namespace`."""

    pid: int
    directory: Path
    kubeconfig: Path
    size: int
    namespace: str = "default"

    wait_for = staticmethod(wait_for)

    def in_namespace(self, namespace: str) -> Self:
        return replace(self, namespace=namespace)

    @property
    def nodes(self) -> list["Node"]:
        return [Node(self, number) for number in range(1, self.size + 1)]

    def node(self, which: int | str) -> "Node":
        """A node by its name, or by its number from 1."""
        for node in self.nodes:
            if which in (node.number, node.name):
                return node
        raise ValueError(f"the lab has no node {which!r}")

    def command(self, *args: str | Path) -> list[str]:
        """A command line that runs `args` in the lab's network, with KUBECONFIG set."""
        return [
            *("nsenter", f"--target={self.pid}", "--net", "env", "no_proxy=*", "NO_PROXY=*"),
            f"KUBECONFIG={self.kubeconfig}",
            f"KUBECACHEDIR={self.directory / 'kubectl-cache'}",
            *map(str, args),
        ]

    def run(self, *args: str | Path, stdin: str = "", timeout: float = TIMEOUT) -> str:
        """Runs a program of this machine in the lab's network, and returns its standard output."""
        result = subprocess.run(
            self.command(*args),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            cwd=cache.PROJECT,
        )
        if result.returncode:
            output = result.stdout + result.stderr
            raise CommandError(shlex.join(map(str, args)), result.returncode, output)
        return result.stdout

    def kubectl(self, *args: str | Path, stdin: str = "", timeout: float = TIMEOUT) -> str:
        program = binaries.find("kubectl")
        return self.run(program, "-n", self.namespace, *args, stdin=stdin, timeout=timeout)

    def helm(self, *args: str | Path, timeout: float = 2 * TIMEOUT) -> str:
        return self.run(binaries.find("helm"), "-n", self.namespace, *args, timeout=timeout)

    def apply(self, manifest: Manifest) -> None:
        """Applies an object, a list of them, YAML text or a file."""
        if isinstance(manifest, Path):
            manifest = manifest.read_text()
        elif not isinstance(manifest, str):
            items = manifest if isinstance(manifest, list) else [manifest]
            manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.kubectl("apply", "-f", "-", stdin=manifest)

    def get(self, *args: str) -> dict[str, Any]:
        """`kubectl get` as JSON: one object, or a list with `items`."""
        return json.loads(self.kubectl("get", *args, "-o", "json"))

    def exec(self, pod: str, command: str | Sequence[str], container: str | None = None) -> str:
        """Runs a shell script, or a list of arguments, in a pod."""
        words = ["sh", "-c", command] if isinstance(command, str) else command
        return self.kubectl("exec", pod, *(["-c", container] if container else []), "--", *words)

    def logs(self, pod: str, *options: str) -> str:
        return self.kubectl("logs", pod, *options)

    def wait_ready(self, *pods: str) -> None:
        # One watch leaves the guests the CPU that a kubectl a second would take.
        wait = ("wait", "--for=condition=Ready", f"--timeout={TIMEOUT}s", "pods", *pods)
        self.kubectl(*wait, timeout=TIMEOUT + 5)  # kubectl's own limit starts anew for each pod.


@dataclass(frozen=True)
class Node:
    lab: Lab
    number: int

    @property
    def name(self) -> str:
        return topology.node_name(self.number)

    def address(self, netdev: str = "eth0") -> str:
        return topology.address(self.number, netdev)

    def run(self, script: str, timeout: float = TIMEOUT) -> str:
        """Runs a bash script as root, until its first failure. Returns both output streams."""
        # Through a file, so that a process left in the background cannot hold the socket open.
        request = (
            f'out=$(mktemp); bash -ec {shlex.quote(script)} </dev/null >"$out" 2>&1; '
            'echo $?; cat "$out"; rm "$out"; exit\n'
        )
        client = f"exec 3<>/dev/tcp/{self.address()}/{topology.SHELL_PORT}; cat >&3; cat <&3"
        reply = self.lab.run("bash", "-ec", client, stdin=request, timeout=timeout)
        status, _, output = reply.partition("\n")
        if status != "0":
            raise CommandError(f"{self.name}: {script}", int(status or -1), output)
        return output

    def is_ready(self) -> bool:
        node = self.lab.get("node", self.name)
        taints = [taint["key"] for taint in node["spec"].get("taints", [])]
        return _is_ready(node) and "node.kubernetes.io/not-ready" not in taints

    def log(self, daemon: str = "kubelet", lines: int = 100) -> str:
        return self.run(f"tail -n {lines} /var/log/{daemon}.log")

    def stop_kubelet(self) -> None:
        self.run(f"touch /run/kubelet.stopped; {_terminate('kubelet')}")

    def start_kubelet(self) -> None:
        """Returns once the kubelet serves. Its plugins register some seconds later."""
        self.run("rm -f /run/kubelet.stopped")
        health = f"/api/v1/nodes/{self.name}/proxy/healthz"
        wait_for(lambda: self.lab.kubectl("get", "--raw", health), f"the kubelet of {self.name}")

    def restart_kubelet(self) -> None:
        self.stop_kubelet()
        self.start_kubelet()

    def restart_containerd(self) -> None:
        self.run(_terminate("containerd"))
        wait_for(lambda: self.run("ctr version"), f"the containerd of {self.name}")

    def load(self, image: images.Image) -> bool:
        """Imports the layers that the node lacks. False if it had the image already."""
        if image.digest in self.run(f"ctr --namespace k8s.io images ls name=={image.name}"):
            return False
        known = self.run("ctr --namespace k8s.io content ls --quiet").split()
        archive = f"{self.name}-image.tar"
        image.write_archive(self.lab.directory / "share" / archive, set(image.layers) & set(known))
        self.run(f"ctr --namespace k8s.io images import /lab/{archive}")
        return True


def _terminate(daemon: str) -> str:
    return f"pid=$(cat /run/{daemon}.pid); kill $pid; tail --pid=$pid -s 0.2 -f /dev/null"


def _is_ready(item: dict[str, Any]) -> bool:
    conditions = item.get("status", {}).get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
