"""How often a node may write its RdmaNode."""

from dra_driver.fabric.api import Nic, PathStats, RdmaNodeStatus, State
from dra_driver.fabric.probe.write_budget import WriteBudget

STORED = RdmaNodeStatus(nics={"nic": Nic()})
PATH = RdmaNodeStatus(nics={"nic": Nic(paths={"peer": State.LOST})})
OUTAGE = RdmaNodeStatus(nics={"nic": Nic(outage_id="1")})
RESULT = STORED._replace(test_results={"test": {"nic": {"peer": PathStats()}}})


def waits_after(writes, written=OUTAGE):
    budget = WriteBudget()
    for _ in range(writes):
        budget.spend(STORED, written, 0)
    return [budget.wait(STORED, new, 1) for new in (PATH, OUTAGE, RESULT)]


def test_paths_wait_first_a_result_never_and_nothing_for_over_six_seconds():
    assert [waits_after(writes) for writes in (1, 10, 100)] == [[0, 0, 0], [5, 0, 0], [5, 5, 0]]


def test_the_results_of_many_tests_do_not_delay_an_outage():
    assert waits_after(100, RESULT) == [5, 0, 0]
