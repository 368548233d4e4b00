"""`kubectl rdma diagnose` for a Job that holds NICs and talks over TCP. It needs no third node."""

import pytest

from tests.e2e.test_diagnose import RANK, diagnose, start

# NCCL opens the NIC before it falls back, and rank 0 does so too.
OVER_TCP = RANK.format(
    serve="exec 3<>$(ls /dev/infiniband/uverbs*); sleep infinity | busybox nc -l -p 5000",
    call="while echo gradients; do sleep 1; done | busybox nc -w 3 $peer 5000",
)


@pytest.mark.full
def test_a_job_that_holds_nics_and_talks_over_tcp_is_told_so(lab):
    (first, _), (second, _) = start(lab, OVER_TCP)
    lab.wait_for(lambda: "gradients" in lab.logs(first), "traffic over TCP")
    status, sentence, _ = diagnose(lab)
    assert status == 0 and sentence.startswith("RDMA is not in use")
    assert first in sentence and second in sentence and "TCP" in sentence
