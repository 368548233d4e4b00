"""The agent's state files besides the ledger. docs/ledger.md lists them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from dra_driver.config import node_selector
from dra_driver.fabric import findings
from dra_driver.fabric.api import Neighbour, ProbeFault, ShortText, without_pod
from dra_driver.health.link_trend import Usual
from dra_driver.host.discovery import Host
from dra_driver.host.nic_history import NodeHistory
from dra_driver.host.vf_pools import VfPool, VfPools
from dra_driver.model import DRIVER, Config
from dra_driver.runtime.state_file import StateFile


@dataclass(frozen=True)
class Cordons:
    """Cordons has the message for each cordoned device, for a start without the API server."""

    cordons: Mapping[str, str]


@dataclass(frozen=True)
class Labels:
    """Labels has the Node's labels, for a start without the API server and for doctor."""

    labels: Mapping[str, str]


@dataclass(frozen=True)
class NeighbourEntry:
    """NeighbourEntry is a switch port and its time to live. With 0 seconds it never expires."""

    id: ShortText
    name: ShortText = ""
    port: ShortText = ""
    uplinks: tuple[ShortText, ...] = ()
    seconds: int = 0

    @property
    def neighbour(self) -> Neighbour:
        return Neighbour(self.id, self.name, self.port, self.uplinks)


@dataclass(frozen=True)
class SmallMtu:
    """SmallMtu is a NIC's RDMA MTU, and the larger one that most of its peers have."""

    own: int
    peers: int


@dataclass(frozen=True, kw_only=True)
class FabricCache:
    """FabricCache has switch ports and probe results, keyed by the device name of each PF.

    The results for a pod's own address are under "device@pod".
    """

    boot: str = ""
    neighbours: Mapping[str, NeighbourEntry] = field(default_factory=dict)
    faults: Annotated[Mapping[str, ProbeFault], Field(alias="verdicts")] = field(
        default_factory=dict
    )
    bandwidth_faults: Mapping[str, ProbeFault] = field(default_factory=dict)
    off: str = ""  # For doctor: why nothing is probed.
    unprobed: Mapping[str, str] = field(default_factory=dict)  # Why each NIC is not, or "".
    arp_flux: tuple[str, ...] = ()  # The faulty NICs for which another may have answered ARP.
    small_mtus: Mapping[str, SmallMtu] = field(default_factory=dict)

    def neighbour(self, name: str) -> Neighbour | None:
        entry = self.neighbours.get(without_pod(name))
        return entry.neighbour if entry else None

    @property
    def all_faults(self) -> list[tuple[str, ProbeFault]]:
        return [*self.faults.items(), *self.bandwidth_faults.items()]

    def why_faulty(self, name: str, fault: ProbeFault) -> str:
        message = findings.why_faulty(fault, self.neighbour(name), arp_flux=name in self.arp_flux)
        return message if name == without_pod(name) else f"at its pod's address, {message}"


@dataclass(frozen=True)
class NriRecord:
    """NriRecord names the last boot in which NRI was connected."""

    boot: str


@dataclass(frozen=True)
class DscpRecord:
    """DscpRecord has each port's last DSCP map in this boot, and those that have moved since."""

    boot: str
    maps: Mapping[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)
    moved: tuple[str, ...] = ()


@dataclass(frozen=True)
class UsualLinks:
    """UsualLinks has each port's usual FEC ratio and light, by the device name of its PF."""

    ports: Mapping[str, Usual] = field(default_factory=dict)


@dataclass(frozen=True)
class ChangedClass:
    """ChangedClass is a port's default traffic class for rdma_cm, as the host had it."""

    kernel_name: str
    port: int
    before: int
    given: tuple[int, ...]  # What the agent may have left there: it stores this before it writes.


@dataclass(frozen=True)
class ChangedClasses:
    """ChangedClasses has what to put back during this boot, by device name."""

    boot: str
    devices: Mapping[str, ChangedClass]


class StateFiles:
    """StateFiles opens the files in the plugin's directory. No grant depends on them."""

    def __init__(self, directory: Path) -> None:
        self.nics = StateFile(directory / "nics.json", NodeHistory, version=1)
        self.cordons = StateFile(directory / "cordons.json", Cordons, version=1)
        self.labels = StateFile(directory / "labels.json", Labels, version=1)
        self.fabric = StateFile(directory / "fabric.json", FabricCache, version=1, durable=False)
        self.nri = StateFile(directory / "nri.json", NriRecord, version=1, durable=False)
        self.dscp = StateFile(directory / "dscp.json", DscpRecord, version=1, durable=False)
        self.links = StateFile(directory / "links.json", UsualLinks, version=1)
        # Its one user writes this file at once, so `sync` leaves it out.
        self.rdma_cm = StateFile(
            directory / "rdma-cm.json", ChangedClasses, version=1, durable=False
        )
        self.vfs = StateFile(directory / "vfs.json", VfPools, version=1, durable=False)
        self.all = (
            self.nri,
            self.vfs,
            self.cordons,
            self.labels,
            self.nics,
            self.fabric,
            self.dscp,
            self.links,
        )
        for each in self.all:
            each.load()

    def sync(self) -> None:
        for each in self.all:
            each.sync()

    def history_of(self, host: Host) -> NodeHistory:
        """Starts afresh if the file is another host's, as after a trial with a sample host."""
        stored, identity = self.nics.value, host.identity()
        return stored if stored and stored.host == identity else NodeHistory(identity)

    def fabric_cache(self, boot: str) -> FabricCache:
        """A fault that probes found does not outlast the boot in which it was made."""
        cache = self.fabric.value or FabricCache()
        if cache.boot == boot:
            return cache
        return dataclasses.replace(cache, faults={}, bandwidth_faults={}, small_mtus={})

    def vf_pools(self, boot: str) -> Mapping[str, VfPool]:
        stored = self.vfs.value
        return stored.pools if stored and stored.boot == boot else {}

    def with_labels(self, config: Config) -> Config:
        saved = self.labels.value
        return node_selector.with_labels(config, saved.labels if saved else None)


def plugin_directory(kubelet_dir: Path) -> Path:
    return kubelet_dir / "plugins" / DRIVER
