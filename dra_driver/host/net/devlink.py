"""The health reporters of the NICs' drivers, as `devlink health` shows them.

The kernel answers from its own records, so a dump costs no firmware command.
"""

from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.host.net import generic_netlink, netlink

_REPORTER_GET = 52
_BUS, _DEVICE, _REPORTER, _NAME, _STATE, _ERRORS = 1, 2, 114, 115, 116, 117


class Reporter(NamedTuple):
    """Reporter watches one part of a device, such as mlx5's `fw_fatal` or `tx`."""

    bus: str
    device: str
    name: str
    healthy: bool
    errors: int


def reporters() -> list[Reporter]:
    """Returns those of every device in the calling thread's network namespace."""
    replies = generic_netlink.ask("devlink", _REPORTER_GET, {}, netlink.DUMP)
    return [reporter for reply in replies if (reporter := parse(reply))]


def parse(reply: Mapping[int, bytes]) -> Reporter | None:
    own = netlink.attributes(reply.get(_REPORTER, b""))
    if not (_BUS in reply and _DEVICE in reply and own.keys() >= {_NAME, _STATE, _ERRORS}):
        return None
    bus, device, name = map(netlink.text, (reply[_BUS], reply[_DEVICE], own[_NAME]))
    return Reporter(bus, device, name, not any(own[_STATE]), netlink.number(own[_ERRORS]))
