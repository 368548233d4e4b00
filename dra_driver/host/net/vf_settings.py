"""The settings that a PF keeps for each VF. They go to the PF's netdev, in this namespace."""

import errno
import hashlib
import socket
import struct
from typing import NamedTuple

from dra_driver.host.net import netlink
from dra_driver.host.net.links import IFF_UP
from dra_driver.model import VfSettings

_SET_LINK = 19
_LINK = struct.Struct("=4xIII")  # The netdev's index, its flags, and which of them to change.
_MTU, _VF_LIST, _VF = 4, 22, 1
_MAC, _VLAN, _SPOOF_CHECK, _LINK_STATE, _TRUST, _NODE_GUID, _PORT_GUID = 1, 2, 4, 5, 9, 10, 11
_FOLLOW_THE_PF = 0


class Setting(NamedTuple):
    """Setting is one attribute for one VF."""

    name: str
    kind: int
    value: bytes
    optional: bool = False  # Nobody has asked for it, so a NIC that lacks it is no failure.


def identity(pf: str, number: int) -> bytes:
    """Returns a VF's GUID, whose first 6 bytes are its MAC. Both are unicast and local.

    `pf` is any text that tells the PF from all others, and that lasts across reboots.
    """
    first, *rest = hashlib.sha256(f"{pf} {number}".encode()).digest()[:8]
    return bytes([first & 0xFC | 0x02, *rest])


def for_ethernet(number: int, own: bytes, wanted: VfSettings) -> list[Setting]:
    check = struct.pack("=II", number, wanted.spoof_check is not False)
    return [
        Setting("MAC", _MAC, struct.pack("=I32s", number, own[:6])),
        Setting("vlan", _VLAN, struct.pack("=III", number, wanted.vlan, 0), not wanted.vlan),
        Setting("spoofCheck", _SPOOF_CHECK, check, not wanted.spoof_check),
        Setting("trust", _TRUST, struct.pack("=II", number, wanted.trust), not wanted.trust),
    ]


def for_infiniband(number: int, own: bytes) -> list[Setting]:
    guid = struct.pack("=I4xQ", number, int.from_bytes(own))
    return [
        Setting("node GUID", _NODE_GUID, guid),
        Setting("port GUID", _PORT_GUID, guid),
        Setting("link state", _LINK_STATE, struct.pack("=II", number, _FOLLOW_THE_PF)),
    ]


def request(index: int, setting: Setting) -> bytes:
    """Returns the body of the RTM_SETLINK for the PF whose netdev has that index."""
    vf = netlink.pack({_VF: netlink.pack({setting.kind: setting.value})})
    return _LINK.pack(index, 0, 0) + netlink.pack({_VF_LIST: vf})


def apply(pf_netdev: str, settings: list[Setting]) -> None:
    """Sends each setting by itself, so that the OSError can name the one that was refused."""
    index = socket.if_nametoindex(pf_netdev)
    for each in settings:
        try:
            netlink.ask(socket.NETLINK_ROUTE, _SET_LINK, netlink.ACK, request(index, each))
        except OSError as error:
            if not (each.optional and error.errno == errno.EOPNOTSUPP):
                raise OSError(
                    error.errno, f"its PF refuses the {each.name} ({error.strerror})"
                ) from error


def bring_up(netdev: str, mtu: int) -> bool:
    """Returns False if there is no such netdev, as when udev has just renamed it."""
    if not (index := {name: n for n, name in socket.if_nameindex()}.get(netdev)):
        return False
    body = _LINK.pack(index, IFF_UP, IFF_UP) + netlink.pack({_MTU: netlink.u32(mtu)} if mtu else {})
    netlink.ask(socket.NETLINK_ROUTE, _SET_LINK, netlink.ACK, body)
    return True
