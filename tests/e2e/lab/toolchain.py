"""Installs the programs that build and run the lab, and runs build steps so that none lingers."""

import os
import platform
import shutil
from pathlib import Path

from dra_driver.demo import binaries
from dra_driver.demo.process import Process
from dra_driver.model import Error
from tests.e2e.lab import cache

_PACKAGES = {
    "buildah": "buildah",
    "debootstrap": "debootstrap",
    "ip": "iproute2",
    "mkfs.ext4": "e2fsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
}
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# Mounts and daemons end with these namespaces, even when the step is killed.
_CONFINE = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")


def install() -> None:
    if os.geteuid() != 0 or platform.machine() != "x86_64":
        raise Error("the lab needs root on an x86-64 machine")
    missing = [package for program, package in _PACKAGES.items() if not shutil.which(program)]
    if not _KEYRING.exists():
        missing.append("debian-archive-keyring")
    if missing:
        with cache.step(f"installing {', '.join(missing)}"):
            script(
                # A broken third-party source must not stop an install that may not need it.
                "apt-get update || true; DEBIAN_FRONTEND=noninteractive "
                'apt-get install -y --no-install-recommends "$@"',
                *missing,
            )
    for name in ("etcd", "kube-apiserver", "kubectl", "kubelet", "helm"):
        binaries.find(name, cache.say)


def run(*command: str | Path) -> None:
    """Runs a build step, and raises with the end of its output if it fails."""
    log = cache.DIRECTORY / "build.log"
    log.unlink(missing_ok=True)
    with Process([*_CONFINE, *command], log, name=str(command[0])) as process:
        if process.wait():
            process.check()


def script(text: str, *args: str | Path) -> None:
    run("bash", "-euo", "pipefail", "-c", text, "bash", *args)
