"""Work that outlasts the runtime's patience."""

import threading

import pytest

from dra_driver.agent.plugins.nri.connection import Deadline, OverdueError


def run(seconds, jobs, subject, work):
    deadline = Deadline(seconds, jobs)
    deadline.subject = subject
    return deadline.run("attaching", work)


def test_retries_of_a_stuck_kernel_call_add_no_thread():
    jobs, calls, release = {}, [], threading.Event()
    for _ in range(20):
        with pytest.raises(OverdueError):
            run(0.01, jobs, "pod", lambda: calls.append(1) or release.wait())
    assert run(60, jobs, "another pod", lambda: "done") == "done"
    release.set()
    assert run(60, jobs, "pod", lambda: "done") == "done"
    assert calls == [1]
