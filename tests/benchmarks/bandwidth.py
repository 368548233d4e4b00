"""How many bytes a second one core can post in a bandwidth test. It needs root.

    python -m tests.benchmarks.bandwidth

libibverbs is a stand-in that moves no data, so this shows the cost of Python and of ctypes alone.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from dra_driver.fabric.bandwidth import rates
from dra_driver.host.rdma import structures, write_rate
from dra_driver.host.rdma.verbs import QueuePair
from dra_driver.host.rdma.writer import CHAIN, CHAINS, MAX_WRITE_BYTES, Writer
from tests.support.wire import Wire


def connected(context, gbps):
    Path(os.environ["WIRE"], "1.gbps").write_text(str(gbps))
    writer = Writer(context, 1, 0)
    writer.connect(structures.ibv_ah_attr(dlid=1), 4096, writer.offer)
    return writer


def measure():
    context = QueuePair("nic", 1, 0, 1).context
    for gbps in (400, 800):
        writer, cpu, began = connected(context, gbps), time.process_time(), time.monotonic()
        rate, starved = write_rate.measure(writer, time.sleep)
        share = (time.process_time() - cpu) / (time.monotonic() - began)
        print(f"A link of {gbps} Gb/s: {rates.text(rate)} at {share:.0%} of a core, {starved=}")
    writer, chains, began = connected(context, 2**30), 0, time.process_time()
    for chain in range(CHAINS):
        writer.post(chain % len(writer.offer.queues), MAX_WRITE_BYTES)
    while (used := time.process_time() - began) < 2:
        for size, index in writer.completed():
            writer.post(index, size)
            chains += 1
    print(f"No limit: one core posts {rates.text(8 * chains * CHAIN * MAX_WRITE_BYTES / used)}")


if __name__ == "__main__":
    if "WIRE" in os.environ:
        measure()
    else:
        with Wire() as wire:
            own = dict.fromkeys(("LD_LIBRARY_PATH", "WIRE"), str(wire.directory))
            environment = os.environ | own | {"DEVICES": "nic=1"}
            subprocess.run([sys.executable, "-m", __spec__.name], env=environment, check=True)
