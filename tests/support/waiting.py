"""Waits for conditions. The limits only end a hung test: no test here measures speed."""

import time

PATIENCE_SECONDS = 60


def eventually(probe, what="", timeout=PATIENCE_SECONDS):
    """Returns the first truthy result of `probe`."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"never happened: {what or probe}. Last saw {result!r}")
        time.sleep(0.05)
    return result


def becomes(probe, expected, timeout=PATIENCE_SECONDS):
    deadline = time.monotonic() + timeout
    while (result := probe()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert result == expected, f"wanted {expected!r}, last saw {result!r}"


def stays(probe, expected, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        result = probe()
        assert result == expected, f"changed from {expected!r} to {result!r}"
        time.sleep(0.1)
