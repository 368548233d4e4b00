"""Reads devices' queue pairs and the host's processes, in workers that a timeout leaves behind."""

import errno
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dra_driver.agent.fabric.inspection.holdings import Holding
from dra_driver.host import processes
from dra_driver.host.net import netns, rdma_netlink
from dra_driver.host.net.rdma_netlink import QueuePairEntry
from dra_driver.host.processes import Process
from dra_driver.host.rdma.verbs import REGION_BYTES
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.workers import Workers

T = TypeVar("T")

_GAP_SECONDS = 1.0
# Two dumps and the scan of /proc fit in the 20 s that the command waits. A busy node scans slowly.
_TIMEOUT_SECONDS, _SCAN_SECONDS = 3.0, 10.0
_THREADS = 32
_PROCESSES = "/proc"  # No device has this name.


class Dump(NamedTuple):
    """Dump is what the kernel lists for one device at one moment."""

    uverbs: str = ""  # The name of its node.
    queue_pairs: tuple[QueuePairEntry, ...] = ()
    region_owners: frozenset[int] = frozenset()  # The process IDs, with 0 for any that is hidden.
    cgroups: Mapping[int, str | None] = {}  # Those of each process ID above.


class DeviceReading(NamedTuple):
    """DeviceReading has two dumps of a device. They are the same if only one could be taken."""

    before: Dump = Dump()
    after: Dump = Dump()
    problem: str = ""


class Readings(NamedTuple):
    """Readings is all that one request reads from the kernel."""

    devices: Mapping[str, DeviceReading]
    processes: list[Process]
    problem: str = ""  # Why the processes are not known.


class Reader:
    """Reader starts no read while the last of its kind is stuck, since none can be interrupted."""

    def __init__(self, root: Path, clock: Clock) -> None:
        self._root, self._clock = root, clock
        self._workers = Workers("inspection", _THREADS)
        self._running: dict[str, Future[Any]] = {}

    def read(self, holdings: Mapping[str, Holding]) -> Readings:
        jobs = {name: partial(dump, self._root, each) for name, each in holdings.items()}
        first, problems = self._run(jobs, _TIMEOUT_SECONDS)
        due = self._clock.now() + _GAP_SECONDS
        scan = {_PROCESSES: partial(processes.scan, self._root)}
        scanned, unscanned = self._run(scan, _SCAN_SECONDS)
        again = {name: jobs[name] for name, each in first.items() if each.queue_pairs}
        if again:
            self._clock.wait(threading.Event(), max(0, due - self._clock.now()))
        second, later = self._run(again, _TIMEOUT_SECONDS)
        devices = {}
        for name in holdings:
            before, why = first.get(name, Dump()), (problems | later).get(name)
            problem = f"its queue pairs cannot be read: {why}" if why else ""
            if not why and holdings[name].device.simulated:
                problem = "it is simulated, and has no queue pairs"
            devices[name] = DeviceReading(before, second.get(name, before), problem)
        why = unscanned.get(_PROCESSES)
        problem = f"the node's processes cannot be read: {why}" if why else ""
        return Readings(devices, scanned.get(_PROCESSES, []), problem)

    def _run(
        self, jobs: Mapping[str, Callable[[], T]], seconds: float
    ) -> tuple[dict[str, T], dict[str, str]]:
        """Returns the results, and why each of the other jobs has none."""
        self._workers.start_thread()
        self._running = {key: each for key, each in self._running.items() if not each.done()}
        started = {
            k: self._workers.submit(job) for k, job in jobs.items() if k not in self._running
        }
        self._running |= started
        done = wait(started.values(), seconds).done
        results, problems = {}, {}
        for key in jobs:
            if key not in started or started[key] not in done:
                problems[key] = f"the kernel did not answer in {seconds:g} s"
                continue
            try:
                results[key] = started[key].result()
            except OSError as error:
                problems[key] = error.strerror or str(error)
        return results, problems


def dump(root: Path, holding: Holding) -> Dump:
    """Each queue pair costs a firmware command, so only a request may lead here."""
    device = holding.device
    if device.simulated:  # This machine may have a real device of the same name.
        return Dump()
    path = netns.find(root, holding.namespace) if holding.namespace else None
    if not (path if holding.namespace else netns.has_host(root)):
        raise OSError(errno.ENOENT, "its network namespace is not there")
    with netns.entered(path) if path else netns.host(root):
        node = rdma_netlink.uverbs(device.kernel_name) if path else device.uverbs
        queue_pairs = tuple(rdma_netlink.queue_pairs(device.kernel_name))
        regions = rdma_netlink.memory_regions(device.kernel_name)
    # The prober's region has no process ID, since the thread that registered it has ended.
    owners = frozenset(pid for pid, length in regions if pid or length != REGION_BYTES)
    pids = owners | {each.pid for each in queue_pairs}
    cgroups = {pid: processes.cgroups_of(pid) for pid in pids if pid}
    return Dump(Path(node.path).name if node else "", queue_pairs, owners, cgroups)
