"""What is known of a job, and what a diagnosis concludes from it."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from dra_driver.fabric.api import POD, Nic, ProbeFault, nic_id
from dra_driver.fabric.inspections import HeldNic
from dra_driver.fabric.probe.path_tests import Outcome


class Failure(NamedTuple):
    """Failure is a condition that a device's holder has been told of."""

    reason: str
    message: str
    since: str = ""  # Only a claim's status records the time.


class Held(NamedTuple):
    """Held is one device of one rank."""

    node: str
    device: str
    function: str  # The device itself, or a VF's physical function.
    rdma_device: str = ""
    failure: Failure | None = None
    use: HeldNic | None = None  # None if the node has not said.

    @property
    def nic(self) -> str:
        return nic_id(self.node, self.function)

    @property
    def endpoints(self) -> tuple[str, str]:
        """Returns the IDs under which it may be probed."""
        return self.nic, nic_id(self.node, self.function + POD)

    @property
    def label(self) -> str:
        name = nic_id(self.node, self.device)
        return f"{name} ({self.rdma_device})" if self.rdma_device else name


class Rank(NamedTuple):
    """Rank is one pod of the job."""

    pod: str
    node: str = ""
    phase: str = "Running"
    ended: str = ""  # How the pod, or one of its containers, has ended.
    devices: tuple[Held, ...] = ()
    unseen: str = ""  # Why its node has not said what it does.

    @property
    def uses(self) -> list[HeldNic]:
        return [each.use for each in self.devices if each.use]

    @property
    def stopped(self) -> bool:
        return any(each.stopped for each in self.uses)


class Evidence(NamedTuple):
    """Evidence is all that was read of a job and its nodes."""

    ranks: Sequence[Rank]
    nics: Mapping[str, Nic] = {}  # Every endpoint of the job's nodes, held or not.
    faults: Mapping[str, ProbeFault] = {}
    outcomes: Sequence[Outcome] = ()  # Of the probes that were sent for this diagnosis.
    gaps: Sequence[str] = ()  # What could not be read or asked, and the cure.

    def held(self) -> Iterator[tuple[Rank, Held]]:
        return ((rank, each) for rank in self.ranks for each in rank.devices)


class Verdict(StrEnum):
    """Verdict is the kind of a finding. The first kind that is found leads."""

    NETWORK = "Network"
    SEPARATED = "Separated"
    NO_RDMA = "NoRdma"
    UNKNOWN = "Unknown"
    ELSEWHERE = "Elsewhere"

    @property
    def blames_network(self) -> bool:
        return self in (Verdict.NETWORK, Verdict.SEPARATED)


class Finding(NamedTuple):
    """Finding is one thing that was concluded, with the pods and the NICs that it names."""

    verdict: Verdict
    message: str
    pods: tuple[str, ...] = ()
    nics: tuple[str, ...] = ()
    since: str = ""
