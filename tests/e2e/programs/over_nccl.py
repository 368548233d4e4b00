"""Moves host memory through NCCL's own InfiniBand transport, over each device that NCCL finds."""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from peer import SIZE, Peer, data, poll

_LIBRARY = Path(__file__).parents[1] / "nccl/nvidia/nccl/lib/libnccl.so.2"
# ncclNetIb is a local symbol. These are the addresses that `nm` gives for the pinned wheel.
_VERSION, _NCCL_GET_VERSION, _NCCL_NET_IB = 23007, 0xBDFD1, 0xC36D1E0
# The first members of ncclNet_v12_t.
_MEMBERS = (
    *("name", "init", "devices", "getProperties", "listen", "connect", "accept", "regMr"),
    *("regMrDmaBuf", "deregMr", "isend", "irecv", "iflush", "test"),
)
_HANDLE_SIZE, _HOST_MEMORY, _NO_TRAFFIC_CLASS, _TAG = 128, 1, -1, 0


class Transport:
    def __init__(self):
        library, version = ctypes.CDLL(_LIBRARY), c_int()
        library.ncclGetVersion(byref(version))
        if version.value != _VERSION:
            sys.exit(f"this is NCCL {version.value}: take its addresses from `nm {_LIBRARY}`")
        base = ctypes.cast(library.ncclGetVersion, c_void_p).value - _NCCL_GET_VERSION
        table = (c_void_p * len(_MEMBERS)).from_address(base + _NCCL_NET_IB)
        self._members = dict(zip(_MEMBERS, table, strict=True))
        self.context = c_void_p()
        config = c_int(_NO_TRAFFIC_CLASS)
        self.call("init", byref(self.context), c_uint64(1), byref(config), None, None)

    def call(self, member, *arguments):
        if result := ctypes.CFUNCTYPE(c_int)(self._members[member])(*arguments):
            sys.exit(f"NCCL's {member} failed with ncclResult_t {result}")

    def obtain(self, member, *arguments, after=()):
        """Repeats a call that never blocks, until it gives its pointer."""
        pointer = c_void_p()
        poll(lambda: self.call(member, *arguments, byref(pointer), *after) or pointer)
        return pointer

    def devices(self):
        count, properties = c_int(), (ctypes.c_char_p * 64)()
        self.call("devices", byref(count))
        for index in range(count.value):
            self.call("getProperties", index, properties)
            yield properties[0].decode()


class Connection:
    """Connection joins a device to the one at the same place in the other end's list."""

    def __init__(self, transport, peer, index):
        self.transport, self.buffer = transport, ctypes.create_string_buffer(SIZE)
        handle, offload = ctypes.create_string_buffer(_HANDLE_SIZE), [byref(c_void_p())]
        if peer.sends:
            handle.raw = bytes.fromhex(peer.exchange())
            self.comm = transport.obtain("connect", transport.context, index, handle, after=offload)
        else:
            listener = transport.obtain("listen", transport.context, index, handle)
            peer.exchange(handle.raw.hex())
            self.comm = transport.obtain("accept", listener, after=offload)
        self.region = transport.obtain(
            "regMr", self.comm, self.buffer, c_size_t(SIZE), _HOST_MEMORY
        )

    def send(self, content):
        self.buffer.raw = content
        self._complete("isend", self.buffer, c_size_t(SIZE), _TAG, self.region, None)

    def receive(self):
        lists = c_void_p(ctypes.addressof(self.buffer)), c_size_t(SIZE), c_int(_TAG), self.region
        self._complete("irecv", 1, *map(byref, lists), byref(c_void_p()))

    def _complete(self, member, *arguments):
        request, done = self.transport.obtain(member, self.comm, *arguments), c_int()
        poll(lambda: self.transport.call("test", request, byref(done), (c_int * 8)()) or done)


def main():
    # These only make NCCL say which GID it took.
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,ENV")
    peer, transport = Peer(__doc__), Transport()
    if not (devices := list(transport.devices())):
        sys.exit("NCCL found no device")
    connections = {name: Connection(transport, peer, index) for index, name in enumerate(devices)}
    for number in peer.rounds:
        for device, connection in connections.items():
            if peer.sends:
                connection.send(data(number, device))
            else:
                connection.receive()
            peer.finish(number, device, connection.buffer)
    peer.exchange()


if __name__ == "__main__":
    main()
