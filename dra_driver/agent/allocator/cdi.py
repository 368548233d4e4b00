"""CDI specs: how a runtime learns what to put in a container. They are derived, never trusted."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dra_driver.agent.allocator.metadata import MetadataFiles
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.nri_status import NriStatus
from dra_driver.model import DRIVER, Device, DeviceNode, Error, Grant, Pool, claim_grant_id
from dra_driver.runtime import exhaustion, files
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

# The first version that lets a name start with a digit, as a UID can. containerd 1.7.0 reads it.
_VERSION = "0.5.0"
_KIND = f"{DRIVER}/nic"
_PREFIX = f"{DRIVER}-"
_SHOWN, _HIDDEN = ".json", ".waiting-for-nri"  # A runtime reads only .json and .yaml files.
_GUARD_KIND = f"{DRIVER}/nri"
UNIT_GUARD_ID = f"{_GUARD_KIND}=guard"
GUARD_PATH = "/.rdma-dra-nri"  # It is in the root directory, so never inside a read-only volume.
# The runtime's error shows the source's name, so the name gives the cause.
_GUARD = {
    "hostPath": "/rdma-dra-agent-did-not-answer-NRI-for-this-container",
    "containerPath": GUARD_PATH,
    "options": ["ro", "bind"],
}
_CLAIM_DEVICE = re.compile(r"([a-z0-9-]+)_\d+_.+")


def device_ids(grant: Grant) -> list[str]:
    """Returns an ID for each device, since containers pick by request. Pod status shows them."""
    return [f"{_KIND}={name}" for name in _names(grant)]


def pool_id(pool: Pool) -> str:
    return f"{_KIND}={_pool_name(pool)}"


class Specs:
    """Specs keeps this driver's specs in one directory current, and touches no other file there.

    A runtime starts containers without an NRI plugin that is absent or slow. So where NRI is
    required, two things hold a container back. While no agent is connected its spec is hidden,
    and the kubelet retries it. For an agent that is killed or frozen, the spec also has the guard:
    a mount whose source does not exist until the NRI plugin replaces it.
    """

    def __init__(
        self,
        directory: Path,
        metadata: MetadataFiles,
        nri: NriStatus,
        *,
        with_pools: bool,
        with_units: bool,
    ) -> None:
        self.metadata = metadata
        self.guards_units = False  # Whether UNIT_GUARD_ID now stands for the guard.
        self.stopping = False
        self._directory = directory
        self._nri = nri
        self._with_pools = with_pools
        self._with_units = with_units
        self._synced_for: object = None
        self._last_error = LastError(log)

    def write(self, grant: Grant, snapshot: Snapshot) -> None:
        """Writes from today's hardware: a reboot can renumber uverbs nodes and rename devices."""
        edits = {}
        for name, granted in zip(_names(grant), grant.holdings, strict=True):
            state = snapshot.states.get(granted.device.name)
            if not state or state.gone or not state.device.uverbs:
                self.remove(grant.id)  # The device's old uverbs number may now be another NIC's.
                raise Error(
                    f"{granted.device.label} is no longer on this node, or has no uverbs node: "
                    "run `rdma-dra doctor` there, or delete the pod to get another device"
                )
            nodes = state.device.nodes(management=granted.management)
            mount = self.metadata.mount(grant, granted)
            edits[name] = _edits([state.device], nodes) | {"mounts": [mount]}
        self.metadata.write(grant, snapshot)
        self._write(grant.id, edits)

    def write_pool(self, pool: Pool, snapshot: Snapshot) -> None:
        name, devices = _pool_name(pool), shared_pools.members(snapshot, pool)
        if devices:
            self._write(name, {name: _edits(devices, shared_pools.nodes(devices))})
        else:
            self.remove(name)

    def _write_unit_guard(self) -> None:
        """Writes the spec that Allocate names. PreStartContainer does the waiting for units.

        The kubelet replays an Allocate reply at each restart of a container, so this spec has to
        outlast the agent. It is inert once the agent has stopped, and its name lacks our prefix,
        so that after a rollback it is neither in the way nor deleted.
        """
        active = self._nri.required and not self.stopping
        path = Path(self._directory, "rdma-dra-nri.json")
        if active == self.guards_units and self._synced_for and path.exists():
            return
        edits = {"mounts": [_GUARD]} if active else {"env": ["RDMA_DRA_NRI_GUARD=off"]}
        self._store(str(path), _GUARD_KIND, {"guard": edits})
        self.guards_units = active

    def remove(self, spec_id: str) -> None:
        for suffix in (_SHOWN, _HIDDEN):
            self._unlink(self._path(spec_id, suffix))
        self.metadata.remove(spec_id)

    def devices_in(self, grant_id: str) -> frozenset[str] | None:
        """Returns the devices that a claim's spec names, which a damaged grant may hold."""
        paths = [Path(self._path(grant_id, suffix)) for suffix in (_SHOWN, _HIDDEN)]
        try:
            spec = json.loads(next(filter(Path.exists, paths), paths[0]).read_bytes())
            matches = [_CLAIM_DEVICE.fullmatch(device["name"]) for device in spec["devices"]]
        except (OSError, ValueError, LookupError, TypeError):
            return None
        return frozenset(match[1] for match in matches if match) or None

    def sync(self, snapshot: Snapshot, ledger: Ledger) -> None:
        """Makes the directory match the ledger. The kubelet does not ask again for a lost spec."""
        devices = [(each.device, each.gone) for each in snapshot.states.values()]
        hardware = snapshot.config, devices, self._nri.required
        errors = []
        for repair in self._repairs(snapshot, ledger, rewrite=hardware != self._synced_for):
            try:
                repair()
            except Error as error:
                errors.append(error)
        self._synced_for = None if errors else hardware
        # A held NIC that is gone fails every sync, so a quick retry would not help.
        self._last_error.set(str(errors[0]) if errors else "")

    def _repairs(
        self, snapshot: Snapshot, ledger: Ledger, *, rewrite: bool
    ) -> Iterator[Callable[[], None]]:
        names = {path.name.removeprefix(_PREFIX) for path in self._directory.glob(f"{_PREFIX}*")}
        claims = [grant for grant in ledger.grants() if grant.claim]
        pools = snapshot.config.pools if self._with_pools else ()
        for grant in claims:
            if rewrite or grant.id + self._suffix not in names:
                yield partial(self.write, grant, snapshot)
        if self._with_units:
            yield self._write_unit_guard
        for pool in pools:
            yield partial(self.write_pool, pool, snapshot)
        kept = {*(grant.id for grant in claims), *map(_pool_name, pools), *ledger.damaged()}
        for name in names - {each + suffix for each in kept for suffix in (_SHOWN, _HIDDEN)}:
            yield partial(self._unlink, f"{self._directory}/{_PREFIX}{name}")
        yield partial(self.metadata.keep_only, kept)

    @property
    def _suffix(self) -> str:
        return _HIDDEN if self._nri.required and self._nri.problem else _SHOWN

    def _unlink(self, path: str) -> None:
        try:
            files.remove(path)
        except OSError as error:
            raise self._failure(error) from error

    def _path(self, spec_id: str, suffix: str) -> str:
        return f"{self._directory}/{_PREFIX}{spec_id}{suffix}"

    def _write(self, spec_id: str, edits: Mapping[str, dict[str, Any]]) -> None:
        suffix = _SHOWN
        if self._nri.required:
            suffix = self._suffix
            for each in edits.values():
                each["mounts"] = [*each.get("mounts", ()), _GUARD]
        self._store(self._path(spec_id, suffix), _KIND, edits)
        self._unlink(self._path(spec_id, _SHOWN if suffix == _HIDDEN else _HIDDEN))

    def _store(self, path: str, kind: str, edits: Mapping[str, object]) -> None:
        devices = [{"name": name, "containerEdits": each} for name, each in edits.items()]
        data = json.dumps({"cdiVersion": _VERSION, "kind": kind, "devices": devices}).encode()
        try:
            try:  # The write is not synced, since the directory is a tmpfs and is rebuilt at start.
                files.replace(path, data, durable=False, mode=0o644)
            except FileNotFoundError:
                self._directory.mkdir(parents=True, exist_ok=True)
                files.replace(path, data, durable=False, mode=0o644)
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> Error:
        if exhaustion.is_ours(error):
            return exhaustion.refusal(error)
        return Error(
            f"cannot write CDI specs in {self._directory} ({error.strerror}): "
            "check that --cdi-dir is mounted read-write and has space"
        )


def _names(grant: Grant) -> list[str]:
    uid = grant.id.removeprefix(claim_grant_id(""))
    return [f"{granted.device.name}_{n}_{uid}" for n, granted in enumerate(grant.holdings)]


def _pool_name(pool: Pool) -> str:
    return f"pool-{pool.resource_name.replace('/', '_')}"


def _edits(devices: Iterable[Device], nodes: Iterable[DeviceNode]) -> dict[str, Any]:
    return {
        "env": ["=".join(device.variable) for device in devices],
        "deviceNodes": [_node(node) for node in nodes],
    }


def _node(node: DeviceNode) -> dict[str, Any]:
    # Without numbers the runtime looks the node up on the host.
    numbers = {"type": "c", "major": node.major, "minor": node.minor} if node.major else {}
    return {"path": node.path, "permissions": "rw", "fileMode": 0o666, **numbers}
