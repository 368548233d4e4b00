"""Loads libibverbs, and turns its failures into OSError."""

import ctypes
import errno
import functools
import os
from contextlib import ExitStack
from ctypes import CFUNCTYPE, c_int, c_void_p
from typing import Any

# The types of the verbs that are called through `structures.ibv_context`.
Post = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
Poll = CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)
Notify = CFUNCTYPE(c_int, c_void_p, c_int)

# In a signature, p is a pointer, i an int, z a size and s a string. The result comes first.
_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int, "z": ctypes.c_size_t, "s": ctypes.c_char_p}
_SIGNATURES = {
    "get_device_list": "pp",
    "free_device_list": "ip",
    "get_device_name": "sp",
    "open_device": "pp",
    "close_device": "ip",
    "query_port": "ipip",
    "query_gid": "ipiip",
    "get_async_event": "ipp",
    "ack_async_event": "ip",
    "alloc_pd": "pp",
    "dealloc_pd": "ip",
    "reg_mr": "pppzi",
    "reg_mr_iova2": "pppzzi",
    "dereg_mr": "ip",
    "create_comp_channel": "pp",
    "destroy_comp_channel": "ip",
    "create_cq": "ppippi",
    "destroy_cq": "ip",
    "get_cq_event": "ippp",
    "ack_cq_events": "ipi",
    "create_qp": "ppp",
    "modify_qp": "ippi",
    "destroy_qp": "ip",
    "create_ah": "ppp",
    "destroy_ah": "ip",
}


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    except OSError as error:
        raise OSError(errno.ENOENT, "libibverbs.so.1 is not installed") from error
    for name, signature in _SIGNATURES.items():
        function = getattr(library, f"ibv_{name}")
        function.restype, *function.argtypes = (_TYPES[letter] for letter in signature)
    return library


def own(resources: ExitStack, make: str, destroy: str, *arguments: int | None) -> int:
    """Calls the verb `make`, and has `resources` call the verb `destroy` on its result."""
    pointer = made(make, getattr(load(), f"ibv_{make}")(*arguments))
    resources.callback(getattr(load(), f"ibv_{destroy}"), pointer)
    return pointer


def made(call: str, pointer: int | None) -> int:
    if not pointer:
        check(call, ctypes.get_errno() or errno.EINVAL)
    return pointer or 0


def check(call: str, code: int) -> None:
    if code:
        raise OSError(abs(code), f"ibv_{call} failed: {os.strerror(abs(code))}")
