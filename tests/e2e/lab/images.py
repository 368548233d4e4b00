"""Builds container images with buildah, from Debian's archive and with no registry."""

import functools
import hashlib
import io
import json
import os
import shlex
import ssl
import subprocess
import sys
import tarfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tests.e2e.lab import cache, toolchain

DRIVER_REPOSITORY = "localhost/rdma-dra"
DRIVER_TAG = "lab"
DRIVER = f"{DRIVER_REPOSITORY}:{DRIVER_TAG}"
RELEASE = "7ce025e"  # The upgrade test starts from this commit, whose image has it as its tag.
VERBS = "localhost/verbs:lab"
PAUSE = "localhost/pause:lab"
CONTAINERFILE = cache.GUEST_FILES / "Containerfile"

# buildah tries localhost/ first for a short name, so this stands in for `debian:trixie-slim`.
_BASE = "localhost/debian:trixie-slim"


@dataclass(frozen=True)
class Image:
    """An image as buildah's `dir:` transport writes it: a manifest, and blobs named by digest."""

    name: str
    directory: Path

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self._manifest()).hexdigest()}"

    @property
    def layers(self) -> list[str]:
        return [layer["digest"] for layer in json.loads(self._manifest())["layers"]]

    def write_archive(self, path: Path, without: Collection[str] = ()) -> None:
        """Writes an OCI archive for `ctr images import`, less the layers that containerd has."""
        manifest = self._manifest()
        descriptor = {
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "digest": self.digest,
            "size": len(manifest),
            "annotations": {"io.containerd.image.name": self.name},
        }
        documents = {
            "oci-layout": json.dumps({"imageLayoutVersion": "1.0.0"}).encode(),
            "index.json": json.dumps({"schemaVersion": 2, "manifests": [descriptor]}).encode(),
            _blob(self.digest): manifest,
        }
        with tarfile.open(path, "w") as archive:
            for name, content in documents.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
            for digest in (json.loads(manifest)["config"]["digest"], *self.layers):
                if digest not in without:
                    archive.add(self.directory / digest.removeprefix("sha256:"), _blob(digest))

    def _manifest(self) -> bytes:
        return (self.directory / "manifest.json").read_bytes()


def driver() -> Image:
    """The project's own Dockerfile, built from the work tree as it is now."""
    dockerfile = cache.PROJECT / "deploy" / "Dockerfile"
    files = [dockerfile, *_context_files()]

    def fill(directory: Path) -> None:
        _build(DRIVER, cache.PROJECT, f"--file={dockerfile}", *_pip_mounts())
        _export(DRIVER, directory)

    names = [str(file.relative_to(cache.PROJECT)) for file in files]
    return Image(DRIVER, cache.cached("driver-image", [*names, *files], fill))


def release() -> Image:
    """The image of the released commit. Its source is in the directory `source` beside it."""
    name = f"{DRIVER_REPOSITORY}:{RELEASE}"

    def fill(directory: Path) -> None:
        source = directory / "source"
        unpack = 'mkdir "$3" && git -c safe.directory="$1" -C "$1" archive "$2" | tar -x -C "$3"'
        toolchain.script(unpack, cache.PROJECT, RELEASE, source)
        _build(name, source, f"--file={source}/deploy/Dockerfile", *_pip_mounts())
        _export(name, directory / "image")

    return Image(name, cache.cached("release-image", [RELEASE], fill) / "image")


def workload(name: str) -> Image:
    """VERBS or PAUSE."""
    stage = name.removeprefix("localhost/").removesuffix(":lab")

    def fill(directory: Path) -> None:
        _export(build_stage(stage), directory)

    return Image(name, cache.cached(f"{stage}-image", [CONTAINERFILE], fill))


def build_stage(stage: str) -> str:
    """Builds one stage of the lab's Containerfile, and returns the name of the image."""
    name = f"localhost/{stage}:lab"
    _build(name, cache.GUEST_FILES, f"--file={CONTAINERFILE}", f"--target={stage}")
    return name


def with_root(image: str, text: str, *args: str | Path) -> None:
    """Runs a script, with $root naming a scratch copy of the image's file system."""
    buildah = shlex.join(_buildah())
    # The script has a mount namespace of its own, so its mounts are gone before the removal.
    toolchain.script(
        f"""
        {buildah} rm --all
        root=$({buildah} mount "$({buildah} from --pull-never {image})")
        root=$root unshare --mount bash -euo pipefail -c {shlex.quote(text)} bash "$@"
        {buildah} rm --all
        """,
        *args,
    )


def _build(name: str, context: Path, *options: str) -> None:
    cache.cached("base-image", [_BASE], _bootstrap)
    common = ("--isolation=chroot", "--pull-never", "--layers", "--format=oci", f"--tag={name}")
    toolchain.run(*_buildah(), "bud", *common, *options, context)


def _export(name: str, directory: Path) -> None:
    # Unlike `oci:`, this transport can skip compression, which would double the time of a rebuild.
    toolchain.run(*_buildah(), "push", "--disable-compression", name, f"dir:{directory}")


def _bootstrap(directory: Path) -> None:
    toolchain.run("bash", cache.GUEST_FILES / "bootstrap.sh", directory / "root", *_debian_mirror())
    toolchain.script(
        """
        root=$1 name=$2 && shift 2
        container=$("$@" from scratch)
        "$@" add "$container" "$root" /
        "$@" config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$container"
        "$@" commit --rm "$container" "$name"
        rm -rf --one-file-system "$root"
        """,
        directory / "root",
        _BASE,
        *_buildah(),
    )


@functools.cache
def _buildah() -> tuple[str, ...]:
    # vfs copies the whole tree for each layer, but overlay cannot stack on a container's own root.
    kind = _output("stat", "--file-system", "--format=%T", str(cache.DIRECTORY))
    driver = "vfs" if kind == "overlayfs" else "overlay"
    storage = cache.DIRECTORY / "buildah"
    return (
        "buildah",
        f"--root={storage / 'root'}",
        f"--runroot={storage / 'run'}",
        f"--storage-driver={driver}",
    )


def _debian_mirror() -> list[str]:
    """This machine's Debian mirror. With none, as on Ubuntu, debootstrap picks its default."""
    return _output("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()[:1]


def _pip_mounts() -> list[str]:
    """Options that lend this machine's package index and CA bundle to pip in a build."""
    lines, mounts = ["[global]"], []
    configured = _output(sys.executable, "-m", "pip", "config", "get", "global.index-url")
    if index := os.environ.get("PIP_INDEX_URL") or configured:
        lines.append(f"index-url = {index}")
    if bundle := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        lines.append("cert = /run/pip-ca.crt")
        mounts.append(f"--volume={Path(bundle).resolve()}:/run/pip-ca.crt:ro")
    config = cache.DIRECTORY / "pip.conf"
    config.touch(mode=0o600)  # the index's URL may hold a password
    config.write_text("\n".join(lines) + "\n")
    return [*mounts, f"--volume={config}:/etc/pip.conf:ro"]


def _context_files() -> list[Path]:
    """The files that .dockerignore, a list of exceptions to `*`, lets into the build."""
    files = []
    for line in (cache.PROJECT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            path = cache.PROJECT / line[1:]
            files += [path, *path.rglob("*")]
    return sorted(file for file in files if file.is_file() and "__pycache__" not in file.parts)


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
