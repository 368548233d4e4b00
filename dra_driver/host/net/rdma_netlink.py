"""RDMA devices in the calling thread's network namespace. pyroute2 lacks this netlink family."""

import errno
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dra_driver.host.net import netlink
from dra_driver.model import DeviceNode
from dra_driver.runtime.exhaustion import raise_if_ours

_NETLINK_RDMA = 20
_NLDEV = 5 << 10
_GET, _SET, _GET_CHARDEV = 1, 2, 15
_INDEX, _NAME, _NETNS_FD, _CHARDEV_TYPE, _CHARDEV_NAME, _CHARDEV = 1, 2, 68, 69, 70, 72
_GET_QPS, _GET_CM_IDS, _GET_MRS = 10, 11, 13
_QPS, _QP_TYPE, _KERNEL_OWNER, _CM_IDS, _MRS = 19, 26, 29, 30, 40
_QPN, _PEER_QPN, _RECEIVE_PSN, _SEND_PSN, _STATE, _PID = 21, 22, 23, 24, 27, 28
_MR_LENGTH = 45
_CONNECTED_TYPES = (2, 3, 9, 10)  # RC, UC, and both ends of XRC

Attributes = Mapping[int, bytes]


class QueuePairEntry(NamedTuple):
    """QueuePairEntry is a connected queue pair. What the kernel leaves out is 0."""

    number: int
    peer: int
    state: int
    send_sequence: int
    receive_sequence: int
    pid: int  # In the caller's PID namespace. The kernel leaves out a process outside it.


def exclusive(host_root: Path) -> bool | None:
    """Returns whether a device is visible in one network namespace only.

    None until ib_core loads.
    """
    try:
        with open(f"{host_root}/sys/module/ib_core/parameters/netns_mode", "rb") as file:
            return file.read(1) in (b"N", b"0")
    except OSError as error:
        raise_if_ours(error)
        return None


def devices() -> dict[str, int]:
    """Returns the index of each device, by its kernel name."""
    replies = _ask(_GET, {}, netlink.DUMP)
    return {netlink.text(reply[_NAME]): netlink.number(reply[_INDEX]) for reply in replies}


def user(name: str) -> str:
    """Returns who has a connection or a kernel listener on the device, or "".

    Datagram queue pairs do not count, since the kernel's own services and the prober have those.
    """
    try:
        index = devices().get(name)
    except OSError as error:
        if error.errno != errno.EPROTONOSUPPORT:  # A kernel without ib_core has no such user.
            raise
        return ""
    if index is None:
        return ""
    for each in _resources(_GET_CM_IDS, _CM_IDS, netlink.u32(index)):
        if owner := each.get(_KERNEL_OWNER):
            return f"the kernel's {netlink.text(owner)}"
    for each in _resources(_GET_QPS, _QPS, netlink.u32(index)):
        if netlink.number(each.get(_QP_TYPE, b"")) in _CONNECTED_TYPES:
            owner = each.get(_KERNEL_OWNER)
            return f"the kernel's {netlink.text(owner)}" if owner else "a running process"
    return ""


def queue_pairs(name: str) -> list[QueuePairEntry]:
    """Returns the connected queue pairs of processes. Those made through DEVX are not listed."""
    fields = _QPN, _PEER_QPN, _STATE, _SEND_PSN, _RECEIVE_PSN, _PID
    return [
        QueuePairEntry(*(netlink.number(each.get(field, b"")) for field in fields))
        for each in _resources(_GET_QPS, _QPS, _index(name))
        if netlink.number(each.get(_QP_TYPE, b"")) in _CONNECTED_TYPES and _KERNEL_OWNER not in each
    ]


def memory_regions(name: str) -> list[tuple[int, int]]:
    """Returns the process ID and the length of each region. An ID that is hidden is 0."""
    return [
        (netlink.number(each.get(_PID, b"")), netlink.number(each.get(_MR_LENGTH, b"")))
        for each in _resources(_GET_MRS, _MRS, _index(name))
        if _KERNEL_OWNER not in each
    ]


def move(name: str, namespace: int) -> None:
    """Moves a device to the namespace with that descriptor, closing every context open on it."""
    _ask(_SET, {_INDEX: _index(name), _NETNS_FD: struct.pack("=I", namespace)}, netlink.ACK)


def uverbs(name: str) -> DeviceNode:
    """Returns a device's uverbs node. A move makes it anew, with the lowest free number."""
    [reply] = _ask(_GET_CHARDEV, {_INDEX: _index(name), _CHARDEV_TYPE: b"uverbs\0"}, netlink.ACK)
    number = netlink.number(reply[_CHARDEV])
    path = f"/dev/infiniband/{netlink.text(reply[_CHARDEV_NAME])}"
    return DeviceNode(path, os.major(number), os.minor(number))


def _index(name: str) -> bytes:
    if (index := devices().get(name)) is None:
        raise OSError(errno.ENODEV, f"there is no RDMA device {name} in this network namespace")
    return struct.pack("=I", index)


def _resources(command: int, table: int, device: bytes) -> Iterator[Attributes]:
    for reply in _ask(command, {_INDEX: device}, netlink.DUMP):
        for _, entry in netlink.records(reply.get(table, b""), netlink.ATTRIBUTE):
            yield netlink.attributes(entry)


def _ask(command: int, attributes: Attributes, flags: int) -> list[Attributes]:
    replies = netlink.ask(_NETLINK_RDMA, _NLDEV + command, flags, netlink.pack(attributes))
    return [netlink.attributes(reply) for reply in replies]
