"""RDMA devices in the calling thread's network namespace. pyroute2 lacks this netlink family."""

import errno
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from dra_driver.host.net.netlink import ATTRIBUTE, HEADER, records
from dra_driver.model import DeviceNode
from dra_driver.runtime.exhaustion import raise_if_ours

_NETLINK_RDMA = 20
_NLDEV = 5 << 10
_GET, _SET, _GET_CHARDEV = 1, 2, 15
_INDEX, _NAME, _NETNS_FD, _CHARDEV_TYPE, _CHARDEV_NAME, _CHARDEV = 1, 2, 68, 69, 70, 72
_REQUEST, _ACK, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3

Attributes = Mapping[int, bytes]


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
    return {_text(reply[_NAME]): _number(reply[_INDEX]) for reply in _ask(_GET, {}, _DUMP)}


def move(name: str, namespace: int) -> None:
    """Moves a device to the namespace with that descriptor, closing every context open on it."""
    _ask(_SET, {_INDEX: _index(name), _NETNS_FD: struct.pack("=I", namespace)}, _ACK)


def uverbs(name: str) -> DeviceNode:
    """Returns a device's uverbs node. A move makes it anew, with the lowest free number."""
    [reply] = _ask(_GET_CHARDEV, {_INDEX: _index(name), _CHARDEV_TYPE: b"uverbs\0"}, _ACK)
    number = _number(reply[_CHARDEV])
    path = f"/dev/infiniband/{_text(reply[_CHARDEV_NAME])}"
    return DeviceNode(path, os.major(number), os.minor(number))


def _index(name: str) -> bytes:
    if (index := devices().get(name)) is None:
        raise OSError(errno.ENODEV, f"there is no RDMA device {name} in this network namespace")
    return struct.pack("=I", index)


def _ask(command: int, attributes: Attributes, flags: int) -> list[Attributes]:
    body = b"".join(
        ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)
        for kind, value in attributes.items()
    )
    header = HEADER.pack(HEADER.size + len(body), _NLDEV + command, _REQUEST | flags, 1, 0)
    replies: list[Attributes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA) as handle:
        handle.settimeout(10)
        handle.send(header + body)
        while True:
            for kind, payload in records(handle.recv(65536), HEADER):
                if kind in (_ERROR, _DONE):
                    _check(payload)
                    return replies
                replies.append(dict(records(payload, ATTRIBUTE)))


def _check(payload: bytes) -> None:
    if payload and (code := -struct.unpack_from("=i", payload)[0]):
        raise OSError(code, os.strerror(code))


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode()


def _number(value: bytes) -> int:
    number: int = struct.unpack("=I" if len(value) == 4 else "=Q", value)[0]
    return number
