"""Keeps Python's cycle collector from walking a large cluster's objects again and again.

Those objects have no cycles, so reference counts free them, and each walk only stops all threads.
"""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 1_000_000  # More than a page of a list has, so that no page is ever walked.


@contextlib.contextmanager
def growing() -> Iterator[None]:
    """Collects seldom inside the block. What is alive at its end is not walked until `release`."""
    before = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*before)


def release() -> None:
    """Lets the collector free the cycles among the objects that `growing` has set aside."""
    gc.unfreeze()
    gc.collect()
