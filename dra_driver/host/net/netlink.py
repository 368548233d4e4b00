"""The framing that every netlink family shares."""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator, Mapping

HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port
ATTRIBUTE = struct.Struct("=HH")  # length, type
ACK, DUMP = 0x4, 0x300

_REQUEST, _INTERRUPTED = 0x1, 0x10
_ERROR, _DONE = 2, 3
_TYPE_BITS = 0x3FFF
_DUMP_TRIES = 5


def records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike start with a length and a type, and are padded to 4 bytes."""
    start = 0
    while start + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, start)
        if length < header.size:
            return
        yield kind, data[start + header.size : start + length]
        start += length + -length % 4


def attributes(data: bytes) -> dict[int, bytes]:
    return {kind & _TYPE_BITS: value for kind, value in records(data, ATTRIBUTE)}


def pack(values: Mapping[int, bytes]) -> bytes:
    return b"".join(
        ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)
        for kind, value in values.items()
    )


def ask(family: int, kind: int, flags: int, body: bytes) -> list[bytes]:
    """Sends one request in the calling thread's namespace. Returns the replies' bodies."""
    for _ in range(_DUMP_TRIES):
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as handle:
            handle.settimeout(10)
            handle.send(HEADER.pack(HEADER.size + len(body), kind, _REQUEST | flags, 1, 0) + body)
            replies, consistent = _receive(handle)
        if consistent:
            return replies
    raise OSError(errno.EAGAIN, "the kernel's tables keep changing")


def text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="surrogateescape")


def number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def u32(value: int) -> bytes:
    return struct.pack("=I", value)


def _receive(handle: socket.socket) -> tuple[list[bytes], bool]:
    replies: list[bytes] = []
    consistent = True
    while True:
        data, start = handle.recv(65536), 0
        for kind, body in records(data, HEADER):
            length, _, flags, *_ = HEADER.unpack_from(data, start)
            start += length + -length % 4
            consistent &= not flags & _INTERRUPTED
            if kind not in (_ERROR, _DONE):
                replies.append(body)
            elif body and (code := -struct.unpack_from("=i", body)[0]):
                raise OSError(code, os.strerror(code))
            else:
                return replies, consistent
