"""How long the agent waits before it starts its prober again."""

from unittest.mock import Mock

from dra_driver.agent.fabric.prober import Prober


def test_crashes_back_off_and_a_hang_does_not(tmp_path, monkeypatch):
    prober, stop, endings = Prober(tmp_path, None), Mock(), [1, 1, 1, None, None, 0]
    monkeypatch.setattr(prober, "_run_child", lambda _: endings.pop(0))
    stop.is_set = lambda: not endings
    prober.configure({"nic": Mock()})
    prober.run(stop)
    assert [call.args[0] for call in stop.wait.call_args_list] == [2, 4, 8, 1, 1]
    assert prober.result("nic").problem.endswith("hung, and was killed, and will be started again")
