"""What the command and its pods tell each other.

The command puts an Order in an annotation, which the pod reads as a file. The pod prints its whole
State as one line of its log. So the pods need no token and no pod network.
"""

import json
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

from pydantic import TypeAdapter

from dra_driver.fabric.bandwidth.messages import Offer
from dra_driver.fabric.probe.packets import Address

RUN_DOCTOR = "run `rdma-dra doctor` in the agent's pod on that node"
_PREFIX = "selftest/v1 "


class Stage(IntEnum):
    """Stage is one step of the test. Neither pod starts a stage until both have ended the last."""

    OPEN = 1
    CONNECT = 2
    WRITE = 3
    COMPARE = 4
    MEASURE = 5


@dataclass
class Nic:
    """Nic is what a pod knows of one NIC that it holds."""

    facts: dict[str, str] = field(default_factory=dict)
    address: Address | None = None
    offer: Offer | None = None
    rate: int = 0  # What it has sent, in bits a second.
    problem: str = ""
    cure: str = ""


@dataclass
class State:
    """State has the last stage that a pod has ended, and its NICs by kernel name."""

    stage: Stage
    nics: dict[str, Nic]


@dataclass
class Peer:
    """Peer is the other pod's NIC on one rail."""

    address: Address
    offer: Offer


@dataclass
class Order:
    """Order has the stage to run, and a peer for each of the pod's NICs that takes part."""

    stage: Stage
    first: bool  # This is true for one of the two pods.
    peers: dict[str, Peer]


M = TypeVar("M", State, Order)
_ADAPTERS: dict[type, TypeAdapter[Any]] = {State: TypeAdapter(State), Order: TypeAdapter(Order)}


def encode(message: State | Order) -> str:
    return _PREFIX + json.dumps(asdict(message))


def last(kind: type[M], text: str) -> M | None:
    """Returns the last whole message. A log also has warnings, and may end in mid-line."""
    for line in reversed(text.splitlines()):
        try:
            found: M = _ADAPTERS[kind].validate_json(line.partition(_PREFIX)[2])
        except ValueError:
            continue
        return found
    return None
