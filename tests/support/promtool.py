"""Finds promtool, which conda-forge's Prometheus lacks, or unpacks Debian's without root."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from dra_driver.demo import binaries


@functools.cache
def find():
    cached = binaries.cache_directory() / "promtool"
    if installed := shutil.which("promtool"):
        return Path(installed)
    if not cached.exists():
        assert shutil.which("apt-get"), "promtool is missing: put it on the PATH"
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            _unpack(Path(scratch)).rename(cached)
    return cached


def _unpack(scratch):
    """Keeps apt's lists in `scratch`, since a fresh machine has none and its own need root."""
    (scratch / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
    # A broken third-party source must not stop a download that does not need it.
    subprocess.run([*apt, "update"], check=False)
    for package in ("promtool", "prometheus"):  # Debian 13 gave it a package of its own.
        if subprocess.run([*apt, "download", package], cwd=scratch).returncode == 0:
            subprocess.run(["dpkg-deb", "-x", *scratch.glob("*.deb"), scratch / "root"], check=True)
            return scratch / "root/usr/bin/promtool"
    raise AssertionError("apt cannot download promtool: put it on the PATH")
