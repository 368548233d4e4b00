"""Builds a lab, starts it or attaches to it, and stops it.

Callers hold `turn()`, so that builds never overlap and only one user's guests compete for the CPU.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dra_driver.demo.process import Process
from dra_driver.model import Error
from tests.e2e.lab import cache, cluster, disks, images, newer_qemu, toolchain, topology


def turn() -> AbstractContextManager[None]:
    return cache.lock("user")


def build(variant: topology.Variant) -> tuple[Path, list[Path]]:
    """The kernel's directory and the disks, made anew only where they are out of date."""
    toolchain.install()
    if variant.sriov:
        newer_qemu.command()
    workloads = [images.workload(images.VERBS), images.workload(images.PAUSE), images.release()]
    driver = images.driver()
    # The driver's last layer is its source, which `reload` brings up to date after the boot.
    layers = [*(image.digest for image in workloads), *driver.layers[:-1]]
    made = [
        disks.root(os.environ.get("LAB_CONTAINERD_SUITE", "")),
        disks.containerd([*workloads, driver], layers),
    ]
    return disks.kernel(variant.kernel_suite), made


def find(variant: topology.Variant) -> cluster.Lab | None:
    """The lab that is running, whoever started it."""
    if state := _state(variant):
        return cluster.Lab(
            state["pid"], variant.directory, Path(state["kubeconfig"]), state["nodes"]
        )
    return None


@contextmanager
def use(variant: topology.Variant) -> Iterator[cluster.Lab]:
    """The lab that `keep` left running, or else a new one that ends with this process."""
    if lab := _attach(variant):
        yield lab
        return
    with Process(_command(variant, kept=False), _log(variant), cwd=cache.PROJECT) as process:
        yield _boot(variant, process)


def keep(variant: topology.Variant) -> cluster.Lab:
    """Starts a lab that runs until `stop`."""
    if lab := _attach(variant):
        return lab
    command = _command(variant, kept=True)
    with _log(variant).open("ab") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=cache.PROJECT,
            start_new_session=True,
        )
    try:
        return _boot(variant, process)
    except BaseException:
        process.terminate()
        raise


def stop(variant: topology.Variant) -> None:
    if lab := find(variant):
        os.kill(lab.pid, signal.SIGTERM)
        cluster.wait_for(lambda: not cache.is_locked(variant.name), "the lab to stop")


def reload(lab: cluster.Lab) -> None:
    """Gives the nodes the work tree's driver, and deletes the pods that run an older one."""
    image = images.driver()
    with ThreadPoolExecutor() as pool:
        if not any(list(pool.map(lambda node: node.load(image), lab.nodes))):
            return
    for pod in lab.get("pods", "--all-namespaces")["items"]:
        if any(container["image"] == image.name for container in pod["spec"]["containers"]):
            metadata = pod["metadata"]
            lab.in_namespace(metadata["namespace"]).kubectl("delete", "pod", metadata["name"])


def _attach(variant: topology.Variant) -> cluster.Lab | None:
    if not _state(variant).get("kept") or not (lab := find(variant)):
        return None
    cache.say(f"using the {variant.name} lab that is already up")
    reload(lab)
    return lab


def _state(variant: topology.Variant) -> dict[str, Any]:
    # A killed lab leaves its file behind, but not its lock.
    try:
        text = (variant.directory / "state.json").read_text()
    except FileNotFoundError:
        return {}
    return json.loads(text) if cache.is_locked(variant.name) else {}


def _log(variant: topology.Variant) -> Path:
    return cache.DIRECTORY / f"{variant.name}.log"


def _command(variant: topology.Variant, kept: bool) -> list[str]:
    kernel, made = build(variant)
    _log(variant).write_text("")
    order = {"variant": asdict(variant), "kernel": kernel, "disks": made, "kept": kept}
    host = [sys.executable, "-m", "tests.e2e.lab.host", json.dumps(order, default=str)]
    return ["unshare", "--net", *host]


def _boot(variant: topology.Variant, process: Process | subprocess.Popen) -> cluster.Lab:
    def ready() -> cluster.Lab | None:
        if process.poll() is not None:
            raise Error(f"the lab stopped:\n{_log(variant).read_text()}")
        lab = find(variant)
        if lab and lab.pid == process.pid and all(node.is_ready() for node in lab.nodes):
            return lab
        return None

    with cache.step(f"booting the {variant.name} lab"):
        lab = cluster.wait_for(ready, f"the nodes, whose consoles are in {variant.directory}")
        cache.say(f"the nodes run under {_state(variant)['accelerator'].upper()}")
        reload(lab)
    return lab
