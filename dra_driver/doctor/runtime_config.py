"""What containerd or CRI-O is set to do about CDI and NRI."""

import mmap
import posixpath
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dra_driver.doctor.machine import Machine, Process
from dra_driver.model import Error

_CDI_DIRECTORIES = ("/etc/cdi", "/var/run/cdi")
_NRI_SOCKET = "/var/run/nri/nri.sock"
_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
_CRIO_CONFIG = "/etc/crio/crio.conf"
_CRI_1, _CRI_2 = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
_NRI = "io.containerd.nri.v1.nri"
# Go records the main package in the binary. Its path gained a /v2 with containerd 2.0.
_MAIN_PACKAGE = re.compile(rb"github\.com/containerd/containerd/(v2/)?cmd/containerd")
_CLOCK_SLACK_SECONDS = 10

Table = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Runtime is containerd or CRI-O, with the settings that its config and version give it."""

    name: str
    process: Process | None
    cdi: bool | None  # None where the default decides, and the version is not known
    cdi_directories: tuple[str, ...]
    nri: bool | None
    nri_socket: str
    cdi_switch: str  # the edit that turns it on
    nri_switch: str
    edited: list[str]  # config files that have changed since the process read them


def find(machine: Machine) -> Runtime:
    """Raises Error if there is none in sight, or its config cannot be read."""
    crio = machine.processes("crio")
    # Docker runs a containerd of its own, which serves no pods.
    containerd = sorted(machine.processes("containerd"), key=lambda p: "docker" in str(p.arguments))
    if (crio or containerd) and not machine.shows_files:
        raise Error("the host's files are out of reach: run this as root, or in the agent's pod")
    try:
        if crio:
            return _crio(machine, crio[0])
        if containerd or machine.matches(_CONTAINERD_CONFIG):
            return _containerd(machine, next(iter(containerd), None))
        if machine.matches(f"{_CRIO_CONFIG}*"):
            return _crio(machine, None)
    except (TypeError, AttributeError) as error:
        raise Error("the runtime's config has a value of the wrong type: correct it") from error
    raise Error(
        "neither containerd nor CRI-O is in sight: run this on the node, or in the agent's pod"
    )


def _containerd(machine: Machine, process: Process | None) -> Runtime:
    main = (process and process.flag("config", "c")) or _CONTAINERD_CONFIG
    major = _containerd_major(process)
    files = _with_imports(machine, main)
    version = files.get(main, {}).get("version", 1)
    major = major or (2 if version >= 3 else None)
    plugins = _plugins(files.values(), merge=major != 1)
    cri = {**plugins.get("cri", {}), **plugins.get(_CRI_1, {}), **plugins.get(_CRI_2, {})}
    nri = {**plugins.get("nri", {}), **plugins.get(_NRI, {})}
    disabled = {name for file in files.values() for name in file.get("disabled_plugins", ())}
    default = None if major is None else major >= 2
    nri_switch = f'set `disable = false` under [plugins."{_NRI}"] in {main}'
    if unloaded := disabled & {"nri", _NRI}:
        nri_switch = f"remove {min(unloaded)} from disabled_plugins in {main}"
    section = _CRI_2 if version >= 3 else _CRI_1
    return Runtime(
        name="containerd",
        process=process,
        cdi=cri.get("enable_cdi", default),
        cdi_directories=tuple(map(str, cri.get("cdi_spec_dirs", _CDI_DIRECTORIES))),
        nri=False if unloaded else not nri["disable"] if "disable" in nri else default,
        nri_socket=str(nri.get("socket_path", _NRI_SOCKET)),
        cdi_switch=f'set `enable_cdi = true` under [plugins."{section}"] in '
        + _last_with(files, section, main),
        nri_switch=nri_switch,
        edited=_edited(machine, process, files),
    )


def _containerd_major(process: Process | None) -> int | None:
    if not process:
        return None
    try:
        with (
            (process.directory / "exe").open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary,
        ):
            found = _MAIN_PACKAGE.search(binary)
            return None if not found else 2 if found[1] else 1
    except (OSError, ValueError):
        return None


def _with_imports(machine: Machine, main: str) -> dict[str, Table]:
    """Lists the files in the order in which containerd applies them: breadth first, each once."""
    files: dict[str, Table] = {}
    pending = [main]
    while pending:
        name = pending.pop(0)
        if name not in files and (table := _load(machine, name)) is not None:
            files[name] = table
            for pattern in table.get("imports", ()):
                absolute = posixpath.normpath(posixpath.join(posixpath.dirname(name), pattern))
                pending += machine.matches(absolute)
    return files


def _plugins(files: Iterable[Table], *, merge: bool) -> dict[str, Table]:
    """Before containerd 2.0, an import replaces the whole section of each plugin that it names."""
    plugins: dict[str, Table] = {}
    for file in files:
        for name, section in file.get("plugins", {}).items():
            plugins[name] = {**plugins.get(name, {}), **section} if merge else section
    return plugins


def _last_with(files: dict[str, Table], section: str, default: str) -> str:
    """Returns the file in which an edit to a plugin's section is sure to count."""
    return next((n for n in reversed(files) if section in files[n].get("plugins", {})), default)


def _crio(machine: Machine, process: Process | None) -> Runtime:
    def flag(*names: str) -> str | None:
        return process.flag(*names) if process else None

    drop_ins = flag("config-dir", "d") or f"{_CRIO_CONFIG}.d"
    names = [flag("config", "c") or _CRIO_CONFIG, *machine.matches(f"{drop_ins}/*")]
    files = {name: table for name in names if (table := _load(machine, name)) is not None}
    settings: Table = {}
    for table in files.values():
        for section in ("runtime", "nri"):
            settings |= table.get("crio", {}).get(section, {})
    directories = settings.get("cdi_spec_dirs", _CDI_DIRECTORIES)
    if given := flag("cdi-spec-dirs"):
        directories = given.split(",")
    nri_flag = flag("enable-nri")
    return Runtime(
        name="CRI-O",
        process=process,
        cdi=True,  # it has no switch
        cdi_directories=tuple(map(str, directories)),
        nri=settings.get("enable_nri") if nri_flag is None else nri_flag != "false",
        nri_socket=flag("nri-listen") or str(settings.get("nri_listen", _NRI_SOCKET)),
        cdi_switch="",
        nri_switch=f"set `enable_nri = true` under [crio.nri] in the last file of {drop_ins}",
        edited=_edited(machine, process, files),
    )


def _load(machine: Machine, name: str) -> Table | None:
    try:
        return tomllib.loads(machine.path(name).read_text(errors="replace"))
    except (FileNotFoundError, IsADirectoryError):
        return None
    except OSError as error:
        raise Error(f"cannot read {name} ({error.strerror}): run this as root") from error
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace(": ", ", ")
        raise Error(f"{name} is not valid TOML ({cause}): correct it") from error


def _edited(machine: Machine, process: Process | None, names: Iterable[str]) -> list[str]:
    if not process or (started := process.started_at()) is None:
        return []
    return [n for n in names if machine.path(n).stat().st_mtime > started + _CLOCK_SLACK_SECONDS]
