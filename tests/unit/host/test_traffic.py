"""What a port's counters prove."""

import pytest

from dra_driver.host.rdma.traffic import Meter, Sample, Traffic

LINK = 100e9 / 8


@pytest.mark.parametrize(
    ("totals", "probes", "expected"),
    [
        ([7, 7, 7], 0, Traffic.NONE),
        ([0, 500_000, 1_000_000], 500_000, Traffic.NONE),
        ([0, 0, 200_000], 0, Traffic.NONE),
        ([0, 10**9, 0], 0, Traffic.NONE),
        ([None, None, 10**12], 0, Traffic.NONE),
        ([0, 30_000, 60_000], 0, Traffic.SOME),
        ([0, 10**9], 0, Traffic.SOME),
        ([0, 4 * 10**9], 0, Traffic.HEAVY),
    ],
)
def test_only_lasting_traffic_beyond_the_probes_counts(totals, probes, expected):
    meter = Meter()
    samples = [Sample(n, (total, None), n * probes, LINK) for n, total in enumerate(totals)]
    assert [meter.add(sample, 4096) for sample in samples][-1] is expected
