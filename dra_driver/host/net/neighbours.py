"""The neighbour entries that someone has set, in the calling thread's network namespace."""

import struct

from dra_driver.host.net import raw_rtnetlink
from dra_driver.host.net.raw_rtnetlink import NEIGHBOUR, Message

_HEAD = struct.Struct("=B3xiHBB")  # family, netdev, state, flags, type
_NO_ARP, _PERMANENT = 0x40, 0x80
_PROXY, _EXTERNAL = 0x08, 0x10
_UNICAST = 1
_STATISTICS = (3, 4)


def read(index: int) -> list[str]:
    """Returns the netdev's entries that the kernel would not learn again, in hex."""
    proxies = raw_rtnetlink.dump(NEIGHBOUR, _HEAD.pack(0, 0, 0, _PROXY, 0))
    found = []
    for head, attributes in (*raw_rtnetlink.dump(NEIGHBOUR), *proxies):
        family, netdev, state, flags, kind = _HEAD.unpack(head)
        fixed = state & _PERMANENT or (state & _NO_ARP and kind == _UNICAST)
        own = netdev == index and family in raw_rtnetlink.IP_FAMILIES
        if own and (fixed or flags & (_PROXY | _EXTERNAL)):
            kept = {key: value for key, value in attributes.items() if key not in _STATISTICS}
            found.append(bytes(Message(head, kept)).hex())
    return found


def add(entry: str, index: int) -> None:
    message = raw_rtnetlink.parse(NEIGHBOUR, bytes.fromhex(entry))
    raw_rtnetlink.add(NEIGHBOUR, message.on_netdev(index), raw_rtnetlink.REPLACE)
