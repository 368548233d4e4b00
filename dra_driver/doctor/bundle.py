"""A node's bundle for a bug report: a gzipped tar of the tree that --host-root reads."""

import atexit
import io
import json
import os
import posixpath
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

from dra_driver import __version__
from dra_driver.agent.state_files import FabricCache, StateFiles, plugin_directory
from dra_driver.doctor.aliases import Aliases
from dra_driver.doctor.capture import Capture
from dra_driver.host.discovery import Host
from dra_driver.host.scan import discover

_TOP = "rdma-dra-bundle"


class Bundle(NamedTuple):
    """Bundle is the archive, with how many devices it has and which of them did not answer."""

    archive: bytes
    devices: int
    stuck: list[str]


def pack(root: Path, kubelet_dir: Path, findings: str) -> Bundle:
    host, aliases = Host(root), Aliases()
    files = StateFiles(plugin_directory(kubelet_dir))
    known = files.history_of(host)
    readings = discover(host, known.used_ports())
    capture = Capture(host, aliases)
    stuck = capture.take(readings)
    for name, record in known.records.items():  # A NIC that is missing has no names in the tree.
        kernel_name = str(record.attributes.get("rdmaDevice", ""))
        for each in (*record.netdevs, kernel_name, "" if record.pci_path else name):
            aliases.name(each)
    _hide_fabric(aliases, files.fabric_cache(host.boot_id()))
    known.host = known.host.replace("real", "tree")
    history = files.nics.encode(known).decode()
    notes = {
        "doctor.json": aliases.prose(findings),
        "versions": f"rdma-dra {__version__}\nLinux {os.uname().release} {os.uname().machine}",
        str(plugin_directory(Path("kubelet")) / files.nics.path.name): aliases.prose(history),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        # These are copies, because a read that was stuck can still come back and add to them.
        for path in sorted(capture.directories.copy()):
            archive.addfile(_entry(path, tarfile.DIRTYPE, 0o755))
        for path, text in sorted((capture.files | notes).items()):
            entry, data = _entry(path, tarfile.REGTYPE, 0o644), f"{text}\n".encode(errors="replace")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for path, target in sorted(capture.links.copy().items()):
            entry = _entry(path, tarfile.SYMTYPE, 0o777)
            above = posixpath.relpath(posixpath.dirname(target), posixpath.dirname(path))
            entry.linkname = f"{above}/{posixpath.basename(target)}"  # Its last part is read.
            archive.addfile(entry)
    return Bundle(buffer.getvalue(), len(readings), stuck)


def _hide_fabric(aliases: Aliases, cache: FabricCache) -> None:
    """The findings are JSON, so each name is hidden as JSON spells it."""
    for entry in cache.neighbours.values():
        aliases.hide(json.dumps(str(entry.neighbour))[1:-1], "switchport")
    for _, found in cache.all_faults:
        for witness in found.witnesses:
            aliases.hide(json.dumps(witness)[1:-1], "peer")


def unpack(file: Path) -> Path:
    """Returns the root of its tree, which lasts as long as this process. Raises ValueError."""
    directory = Path(tempfile.mkdtemp(prefix="rdma-dra-")).resolve()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    try:
        with tarfile.open(file) as archive:
            _extract(archive, directory)
    except (tarfile.TarError, OSError, EOFError, zlib.error, RuntimeError) as error:
        raise ValueError("is not a directory, or a whole file from `doctor --bundle`") from error
    if not (directory / _TOP).is_dir():
        raise ValueError("is not a directory, and `doctor --bundle` did not make it")
    return directory / _TOP


def _extract(archive: tarfile.TarFile, directory: Path) -> None:
    """A stranger may have made it, and Debian 12's Python lacks tarfile's own filters."""
    links = []
    # Links come last, so that nothing is written through one.
    for entry in sorted(archive, key=tarfile.TarInfo.issym):
        path = directory / entry.name
        if path.resolve() != path or not path.is_relative_to(directory) or entry.isdev():
            raise tarfile.ExtractError(entry.name)
        (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if entry.issym():
            path.symlink_to(entry.linkname)
            links.append(path)
        elif entry.isfile() and (content := archive.extractfile(entry)):
            with path.open("wb") as copy:
                shutil.copyfileobj(content, copy)
    if not all(link.resolve().is_relative_to(directory) for link in links):
        raise tarfile.ExtractError("a link leads outside")


def _entry(path: str, kind: bytes, mode: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(f"{_TOP}/{path}")
    entry.type, entry.mode = kind, mode
    return entry
