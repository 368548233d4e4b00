"""What `kubectl rdma diagnose` asks a node about some pods, and what the node answers.

The command writes `spec.inspections[name]` of the RdmaNode, and the agent answers once in
`status.inspections[name]`. The answer goes when the command removes its request.

More users may read an RdmaNode than may read a tenant's pods, so an answer has no pod names and no
command lines. It has no packet sequence numbers either, since they would help to forge packets.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, NamedTuple

from dra_driver.fabric.api import ShortText, Text
from dra_driver.fabric.codec import Convert, json_object

VERSION = 1

# The CRD's schema repeats these limits, which keep an RdmaNode far below etcd's 1.5 MiB.
MAX_REQUESTS = 8  # on one node at one time
MAX_PODS = 128  # in one request
MAX_NICS = 128  # in one answer, over all of its pods
MAX_QUEUE_PAIRS = 1024  # in one answer, over all of its NICs


class QpState(StrEnum):
    """QpState is the state of a queue pair. The members are in the order of the kernel's enum."""

    RESET = "RESET"
    INIT = "INIT"
    RTR = "RTR"  # Ready to receive.
    RTS = "RTS"  # Ready to send, and to receive.
    SQD = "SQD"  # The send queue is drained.
    SQE = "SQE"  # The send queue has failed.
    ERR = "ERR"  # Failed, as when its retries ran out. A program may also set it, to close.
    UNKNOWN = "UNKNOWN"


FAILED = frozenset({QpState.SQE, QpState.ERR})
_STATES = frozenset(QpState)


def _known_state(state: object) -> object:
    return state if isinstance(state, str) and state in _STATES else QpState.UNKNOWN


@json_object(omit_empty=True)
class QueuePair(NamedTuple):
    """QueuePair is one end of a connection that a process has made: RC, UC or XRC."""

    number: int = 0  # Unique on its NIC only.
    peer: int = 0  # The number of the other end, or 0 if it has none yet.
    state: Annotated[QpState, Convert(_known_state, "before")] = QpState.UNKNOWN
    sent: bool = False  # The send sequence number moved between two dumps, about 1 s apart.
    received: bool = False  # The receive sequence number did.

    @property
    def moved(self) -> bool:
        return self.sent or self.received


@json_object(
    omit_empty=True,
    rdma_device="rdmaDevice",
    only_holder="onlyHolder",
    queue_pairs="queuePairs",
    memory_regions="memoryRegions",
)
class HeldNic(NamedTuple):
    """HeldNic is what one pod does with one device that it holds.

    With a `problem`, something could not be read. What is true or listed was still seen, but what
    is false or empty is then unknown.
    """

    nic: Text = ""  # Its key in `status.nics`: the device itself, or a VF's physical function.
    rdma_device: Text = ""
    driver: ShortText = ""  # The kernel's driver, such as mlx5_core.
    rail: Text = ""
    network: Text = ""  # The pod's, in the form of `Nic.network`. Empty if it is not known.
    only_holder: bool = False
    queue_pairs: tuple[QueuePair, ...] = ()  # Failed ones come first, and then those that moved.
    omitted: int = 0  # How many more queue pairs there are than fit in the answer.
    attributed: bool = False  # The queue pairs are this pod's. If not, any may be another's.
    opened: bool = False  # A process of the pod has the device's uverbs node open.
    memory_regions: bool = False  # A process has registered memory, which even DEVX users do.
    stopped: bool = False  # A process of the pod that has it open is stopped, as by SIGSTOP.
    problem: Text = ""


@json_object(omit_empty=True)
class InspectedPod(NamedTuple):
    """InspectedPod has the devices that a pod holds, by name. A pod may hold none."""

    nics: Mapping[Text, HeldNic] = {}
    problem: Text = ""


@json_object()
class InspectionRequest(NamedTuple):
    """InspectionRequest asks a node about the pods with these UIDs."""

    version: int = VERSION
    pods: tuple[ShortText, ...] = ()


@json_object(omit_empty=True)
class Inspection(NamedTuple):
    """Inspection is the answer to one request. It has each pod by UID, or else a `problem`."""

    version: int = VERSION
    pods: Mapping[ShortText, InspectedPod] = {}
    problem: Text = ""
