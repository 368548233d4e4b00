"""Tells this process's lack of descriptors, memory or threads from a fault of what it works on."""

import errno

_CODES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def is_ours(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return "can't start new thread" in str(error)
    # A late import that lacks a descriptor is an ImportError to each thread that waited for it.
    if isinstance(error, ImportError):
        return (error.name or "").startswith("dra_driver")
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _CODES)


def raise_if_ours(error: BaseException) -> None:
    """Keeps an `except` clause from taking our own trouble for an absent file or a dead NIC."""
    if is_ours(error):
        raise error
