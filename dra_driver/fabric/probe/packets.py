"""A prober's address, and the datagrams that probers exchange."""

import functools
import ipaddress
import re
import struct
from typing import NamedTuple

SMALL_BYTES, MAX_BYTES = 32, 4096
MAX_KEY = 0x7FFFFFFF  # A Q_Key with the top bit set is reserved.
# Probes take turns on these flow labels, so that ECMP spreads them over several links. The number
# is odd, so that each label carries probes of both sizes.
FLOW_LABELS = range(1, 8)

_MAGIC, _VERSION = b"rdra", 1
_PROBE, _ANSWER = 1, 2
_HEADER = struct.Struct(">4sBBHIQ")  # The rest of a datagram is zeros.
HEADER_BYTES = _HEADER.size
_ADDRESS = re.compile(
    r"([0-9a-f.:]{1,45}),([0-9]{1,8}),([0-9a-f]{1,8}),(256|512|1024|2048|4096)"
    r"(?:,([0-9a-f]{32})(,grh)?)?"
)
_UNICAST_LIDS, _QUEUES = range(1, 0xC000), range(2, 0xFFFFFF)


class Address(NamedTuple):
    """Address is where one prober's queue pair can be reached, for as long as that lives."""

    host: str  # An IP address for RoCE, or a LID in decimal for InfiniBand.
    queue: int
    key: int  # The NIC drops a datagram without this Q_Key, which is random and kept from tenants.
    mtu: int
    gid: str = ""  # On InfiniBand, the port's GID in 32 hex digits.
    grh: bool = False  # The port takes only packets with a global route header, as some VFs do.

    def __str__(self) -> str:
        route = f",{self.gid}{',grh' * self.grh}" if self.gid else ""
        return f"{self.host},{self.queue},{self.key:x},{self.mtu}{route}"


@functools.lru_cache(maxsize=1024)  # Each new spec repeats most addresses of the last one.
def address(text: str) -> Address | None:
    """Returns None unless `text` names a unicast queue pair that is not a management one."""
    if not (found := _ADDRESS.fullmatch(text)):
        return None
    host, queue, key = found[1], int(found[2]), int(found[3], 16)
    valid = _is_unicast(host) and queue in _QUEUES and key <= MAX_KEY
    valid &= not (found[5] or "").startswith("ff")  # Such a GID is a multicast group.
    gid, grh = found[5] or "", bool(found[6])
    return Address(host, queue, key, int(found[4]), gid, grh) if valid else None


def host_of(text: str) -> str:
    """Returns the IP address or LID in a prober's address. The rest has its secret key."""
    return text.partition(",")[0]


def udp_port(flow_label: int) -> int:
    """Returns the source port that a RoCE NIC derives from a label of under 14 bits."""
    return 0xC000 | flow_label


def _is_unicast(host: str) -> bool:
    if host.isdecimal():
        return int(host) in _UNICAST_LIDS
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (ip.is_multicast or ip.is_unspecified or ip.is_loopback or ip.is_reserved)


class Packet(NamedTuple):
    """Packet is a probe or its answer. `key` is the Q_Key of the prober that sent it."""

    answer: bool
    key: int
    sequence: int
    flow_label: int = 0  # The answer goes back with the same label.

    def encode(self) -> bytes:
        kind = _ANSWER if self.answer else _PROBE
        return _HEADER.pack(_MAGIC, _VERSION, kind, self.flow_label, self.key, self.sequence)


def parse(data: bytes) -> Packet | None:
    if len(data) < HEADER_BYTES:
        return None
    magic, version, kind, label, key, sequence = _HEADER.unpack_from(data)
    if magic != _MAGIC or version != _VERSION or kind not in (_PROBE, _ANSWER) or key > MAX_KEY:
        return None
    return Packet(kind == _ANSWER, key, sequence, label if label in FLOW_LABELS else 0)
