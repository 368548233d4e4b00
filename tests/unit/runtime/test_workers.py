import threading
from unittest.mock import Mock

from dra_driver.runtime.workers import Workers


def test_a_call_that_got_no_thread_runs_once_one_can_be_started(monkeypatch):
    workers = Workers("test", 1)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
        future = workers.submit(lambda: 7)
    assert not future.done()
    workers.start_thread()
    assert future.result(timeout=60) == 7
