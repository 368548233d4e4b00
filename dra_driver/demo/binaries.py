"""Finds Kubernetes, etcd, Helm and the test tools, and installs the missing from conda-forge."""

import asyncio
import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dra_driver.model import Error

KUBERNETES_VERSION = "1.34.3"

Progress = Callable[[str], None]


class _Package(NamedTuple):
    name: str
    version: str


_SERVER = _Package("kubernetes-server", KUBERNETES_VERSION)
_PACKAGES = {
    "actionlint": _Package("actionlint", "1.7.12"),
    "etcd": _Package("etcd", "3.4.16"),
    "helm": _Package("kubernetes-helm", "3.19.0"),
    "kube-apiserver": _SERVER,
    "kube-controller-manager": _SERVER,
    "kube-scheduler": _SERVER,
    "kubectl": _Package("kubernetes-client", KUBERNETES_VERSION),
    "kubelet": _Package("kubernetes-node", KUBERNETES_VERSION),
    "prometheus": _Package("prometheus", "2.34.0"),
}


def cache_directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (base if base.is_absolute() else Path.home() / ".cache") / "rdma-dra"


def find(name: str, progress: Progress | None = None) -> Path:
    """Returns the path of a program, from $KUBEBUILDER_ASSETS or else the cache, which it fills.

    `progress` gets a line of text at each step of a download, possibly from another thread.
    """
    package = _PACKAGES[name]
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        path = Path(assets, name).absolute()
        if path.is_file():
            return path
    prefix = cache_directory() / f"{package.name}-{package.version}"
    path = prefix / "bin" / name
    if not path.is_file():
        try:
            _install(package, prefix, path, progress or (lambda _: None))
        except OSError as error:
            raise Error(
                f"cannot install {name} in {prefix.parent}: {error}. "
                "Set XDG_CACHE_HOME to a writable directory with 1 GB free."
            ) from error
    return path


def _install(package: _Package, prefix: Path, wanted: Path, progress: Progress) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another download of {package.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if wanted.is_file():
            return
        # The prefix appears by one rename, so an interrupted download is never taken for whole.
        staging = prefix.with_name(f"{prefix.name}.partial")
        for leftover in (staging, prefix):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            asyncio.run(_download(package, staging / "prefix", staging / "packages", progress))
            (staging / "prefix").rename(prefix)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


async def _download(package: _Package, prefix: Path, scratch: Path, progress: Progress) -> None:
    try:
        import rattler
    except ImportError as error:
        raise Error(
            f"downloading {package.name} needs py-rattler, which is not installed. "
            "Run `pip install '.[demo]'` in a clone of rdma-dra."
        ) from error

    label = f"{package.name} {package.version}"
    progress(f"Looking up {label} in conda-forge")
    try:
        client = rattler.Client.default_client()
        records = await rattler.solve(
            ["conda-forge"],
            [f"{package.name}=={package.version}"],
            gateway=rattler.Gateway(cache_dir=cache_directory() / "repodata", client=client),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        # The server package depends on the kubelet's, but none of its programs does.
        others = {other.name for other in _PACKAGES.values() if other != package}
        await rattler.install(
            [record for record in records if record.name.normalized not in others],
            prefix,
            cache_dir=scratch,
            client=client,
            show_progress=False,
            reporter=_Reporter(package, progress),  # type: ignore[arg-type]
        )
    except Exception as error:  # rattler's exceptions have no common base
        cause = " ".join(str(error).split())
        raise Error(
            f"cannot download {label} from conda-forge: {cause}. Check the network (HTTPS_PROXY "
            "and SSL_CERT_FILE apply), or set KUBEBUILDER_ASSETS to a directory with the programs."
        ) from error


class _Reporter:
    """Reports each quarter of one package's download. Rattler skips the callbacks not defined."""

    def __init__(self, package: _Package, progress: Progress) -> None:
        self._package = package
        self._progress = progress
        self._quarters = -1

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return int(package_name == self._package.name)  # comes back as `wanted` below

    def on_download_start(self, wanted: int) -> int:
        return wanted

    def on_download_progress(self, wanted: int, done: int, total: int | None) -> None:
        if wanted and total and (quarters := 4 * done // total) > self._quarters:
            self._quarters = quarters
            self._progress(
                f"Downloading {self._package.name}: {done / 1e6:.0f} of {total / 1e6:.0f} MB"
            )
