"""Sends management packets from one InfiniBand port, through libibumad."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from dra_driver.fabric.topology import smp

_TIMEOUT_MS, _RETRIES = 200, 2


@contextmanager
def opened(device: str, port: int) -> Iterator[smp.Transport]:
    """Raises OSError if the port may not send them, as a VF may not."""
    library = ctypes.CDLL("libibumad.so.3")
    library.umad_size.restype, library.umad_get_mad.restype = ctypes.c_size_t, ctypes.c_void_p
    handle = _check(library.umad_open_port(device.encode(), port))

    def transport(request: bytes) -> bytes:
        buffer = ctypes.create_string_buffer(library.umad_size() + smp.PACKET_BYTES)
        packet, length = library.umad_get_mad(buffer), ctypes.c_int(smp.PACKET_BYTES)
        ctypes.memmove(packet, request, smp.PACKET_BYTES)
        library.umad_set_addr(buffer, smp.PERMISSIVE_LID, 0, 0, 0)
        # The kernel hands back an unanswered request with a status, once its retries are spent.
        patience = _TIMEOUT_MS * (_RETRIES + 2)
        failed = (
            library.umad_send(handle, agent, buffer, length, _TIMEOUT_MS, _RETRIES) < 0
            or library.umad_recv(handle, buffer, ctypes.byref(length), patience) < 0
            or library.umad_status(buffer)
        )
        return b"" if failed else ctypes.string_at(packet, smp.PACKET_BYTES)

    try:
        agent = _check(library.umad_register(handle, smp.MANAGEMENT_CLASS, 1, 0, None))
        yield transport
    finally:
        library.umad_close_port(handle)


def _check(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result
