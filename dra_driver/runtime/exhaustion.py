"""Tells this process's lack of descriptors, memory or threads from a fault of what it works on."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from dra_driver.model import Error

_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
# The dynamic loader gives no errno, only a text that ends in one of these.
_LOADER_ENDINGS = (*map(os.strerror, _CODES), "failed to map segment from shared object")


def is_ours(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return "can't start new thread" in str(error)
    # A late import that lacks a descriptor is an ImportError to each thread that waited for it.
    if isinstance(error, ImportError):
        return (error.name or "").startswith("dra_driver") or str(error).endswith(_LOADER_ENDINGS)
    if isinstance(error, OSError):
        return error.errno in _CODES or str(error).endswith(_LOADER_ENDINGS)
    return isinstance(error, MemoryError)


def raise_if_ours(error: BaseException) -> None:
    """Keeps an `except` clause from mistaking a resource limit for an absent file or dead NIC."""
    if is_ours(error):
        raise error


def refusal(error: BaseException) -> Error:
    """Returns what to tell a caller when the agent has hit a resource limit."""
    cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
    return Error(f"the agent hit a resource limit ({cause}): try again, or raise its limits")


@contextmanager
def refusing() -> Iterator[None]:
    """Turns a resource limit into an Error, since it is no bug and needs no traceback."""
    try:
        yield
    except Exception as error:
        if is_ours(error):
            raise refusal(error) from error
        raise
