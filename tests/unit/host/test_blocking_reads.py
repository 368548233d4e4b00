"""Reads that block."""

import threading

from dra_driver.host.blocking_reads import BlockingReads
from tests.support.waiting import eventually


def test_stuck_jobs_hold_up_no_other_and_are_collected_without_being_run_again():
    release, runs = threading.Event(), []

    def stuck():
        runs.append(1)
        return release.wait(60)

    prober, jobs = BlockingReads(), {f"vf{n}": stuck for n in range(64)}
    for _ in range(2):
        eventually(lambda: prober.run(jobs | {"live": lambda: "up"}) == {"live": "up"})
    release.set()
    eventually(lambda: not any(map(prober.blocked_for, jobs)))
    assert prober.run(jobs).keys() >= jobs.keys()
    assert len(runs) == len(jobs)


def test_a_job_that_raises_hides_no_other():
    assert BlockingReads().run({"odd": lambda: 1 / 0, "fine": lambda: 1}, linger=60) == {"fine": 1}
