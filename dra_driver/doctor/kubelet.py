"""Whether --kubelet-dir is where the kubelet looks for plugins."""

import os
from collections.abc import Iterator
from pathlib import Path

from dra_driver.agent.kubelet import Kubelet
from dra_driver.doctor.findings import Finding, ok, problem, unknown
from dra_driver.doctor.machine import Machine
from dra_driver.rpc import sockets

DEFAULT_ROOT = "/var/lib/kubelet"
_FLAG = "--kubelet-dir (chart value kubeletDir)"


def check(machine: Machine, kubelet: Kubelet, mode: str) -> Iterator[Finding]:
    roots = [process.flag("root-dir") or DEFAULT_ROOT for process in machine.processes("kubelet")]
    # The agent's pod mounts only subdirectories, so the root itself cannot be compared.
    if roots and not any(machine.is_same(f"{r}/plugins_registry", kubelet.registry) for r in roots):
        yield problem(
            f"the kubelet's root directory is {roots[0]}, not {kubelet.root}",
            f"set {_FLAG} to {roots[0]}",
        )
    else:
        yield _by_sockets(kubelet, mode, running=bool(roots))


def _by_sockets(kubelet: Kubelet, mode: str, *, running: bool) -> Finding:
    """Some distributions run the kubelet inside another program, so its sockets decide."""
    for_plugins = kubelet.device_plugin_socket
    plugins = sockets.listening(for_plugins)
    pods = sockets.listening(kubelet.pod_resources_socket)
    if plugins is None or pods is None:
        return unknown(f"cannot connect to the sockets in {kubelet.root}", "run this as root")
    if pods and not plugins and mode != "dra":
        return problem(
            f"the kubelet answers in {kubelet.root}, but not at {for_plugins}",
            f"it keeps that socket in {DEFAULT_ROOT}/device-plugins whatever its --root-dir: "
            "set the chart value devicePluginDir to that, or outside a pod make "
            f"{kubelet.device_plugins} a link to it",
        )
    if pods or (plugins and os.access(kubelet.registry, os.F_OK)):
        return ok(f"the kubelet answers in {kubelet.root}")
    if not running and kubelet.root == Path(DEFAULT_ROOT) and not kubelet.root.exists():
        return unknown(
            f"no kubelet is running in sight, and {kubelet.root} does not exist",
            f"if this is a node, set {_FLAG} to the kubelet's --root-dir",
        )
    return problem(
        f"no kubelet answers in {kubelet.root}",
        f"check that it is running, and that {_FLAG} is its --root-dir",
    )
