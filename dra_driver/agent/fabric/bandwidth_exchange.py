"""One end of a bandwidth test, on a thread of the prober's process."""

import errno
import hmac
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing

from dra_driver.fabric.api import BandwidthResult, BandwidthTest
from dra_driver.fabric.bandwidth.messages import Message, Stage
from dra_driver.fabric.probe.packets import Address
from dra_driver.host import sriov, sysfs
from dra_driver.host.cpu_load import CpuLoad
from dra_driver.host.rdma import traffic, write_rate
from dra_driver.host.rdma.endpoint import Endpoint
from dra_driver.host.rdma.writer import Writer

_MEET_SECONDS, _STAGE_SECONDS = 15.0, 8.0


class Exchange:
    """Exchange runs the test. The prober's own thread carries `message` and calls `hear`."""

    def __init__(
        self, test: BandwidthTest, peer: Address, endpoint: Endpoint, wake: Callable[[], None]
    ) -> None:
        """`wake` is called when `message` or `result` has changed."""
        self.test, self.peer = test, peer
        self.message = Message(test.secret)
        self.result: BandwidthResult | None = None
        self._endpoint, self._wake = endpoint, wake
        self._heard = Message(test.secret, stage=0)
        self._stopping, self._news = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def hear(self, sender: Address, message: Message) -> bool:
        """Returns whether the message is this test's, and the peer still waits for ours."""
        ours = hmac.compare_digest(message.secret.encode(), self.test.secret.encode())
        if not ours or (sender.host, sender.queue) != (self.peer.host, self.peer.queue):
            return False
        if message.stage > self._heard.stage:
            self._heard = message
            self._news.set()
        return message.stage < Stage.DONE

    def stop(self) -> None:
        """The traffic ends within a poll, since the thread then destroys its queue pairs."""
        self._stopping.set()
        self._news.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            self.result, stage = self._exchange(), Stage.DONE
        except OSError as error:
            self.result, stage = BandwidthResult(problem=str(error.strerror)), Stage.STOPPED
        self._tell(self.message._replace(stage=stage))

    def _exchange(self) -> BandwidthResult:
        endpoint = self._endpoint
        self._await(Stage.ASKED, _MEET_SECONDS)
        for vf in sriov.vfs_of(f"{endpoint.directory}/../../device"):
            if user := vf.other_user():
                raise OSError(errno.EBUSY, f"{user} has one of its VFs")
        if not traffic.is_quiet(endpoint.directory, endpoint.port.netdev, self._pause):
            raise OSError(errno.EBUSY, "it carries other traffic")
        near = _move_near(endpoint.directory)
        writer = Writer(endpoint.pair.context, endpoint.port.number, endpoint.partition)
        with closing(writer):
            own = Message(self.test.secret, Stage.READY, offer=writer.offer)
            self._tell(own)
            self._await(Stage.READY)
            mtu = min(endpoint.address.mtu, self.peer.mtu)
            writer.connect(endpoint.route(self.peer), mtu, self._heard.offer)
            self._tell(own._replace(stage=Stage.CONNECTED))
            self._await(Stage.CONNECTED)
            load = CpuLoad()  # Soft-RoCE both sends and receives on the CPU.
            if not self.test.first:
                self._await(Stage.SENT)
            rate, starved = write_rate.measure(writer, self._pause)
            starved |= not near or load.is_saturated()
            self._tell(own._replace(stage=Stage.SENT, rate=rate, starved=starved))
            self._await(Stage.SENT)
            starved |= load.is_saturated()
        heard = self._heard
        return BandwidthResult(sent=rate, received=heard.rate, starved=starved or heard.starved)

    def _tell(self, message: Message) -> None:
        self.message = message
        self._wake()

    def _await(self, stage: Stage, seconds: float = _STAGE_SECONDS) -> None:
        """Waits until the peer has reached a stage."""
        deadline = time.monotonic() + seconds
        while not stage <= self._heard.stage < Stage.STOPPED:
            self._pause(0)
            if not self._news.wait(deadline - time.monotonic()):
                raise OSError(errno.ETIMEDOUT, "its partner did not answer over the fabric")
            self._news.clear()

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise OSError(errno.ECANCELED, "the test was stopped")
        if self._heard.stage >= Stage.STOPPED:
            raise OSError(errno.ECANCELED, "its partner stopped the test")


def _move_near(port: str) -> bool:
    """Moves this thread to the NIC's NUMA node, where the kernel then puts the buffer.

    Memory on another socket can be too slow for the link. Returns False if the agent may use no
    CPU of that node.
    """
    mask = sysfs.text(f"{port}/../../device/local_cpus").replace(",", "")
    if not (local := int(mask or "0", 16)):
        return True
    if near := {cpu for cpu in os.sched_getaffinity(0) if local >> cpu & 1}:
        os.sched_setaffinity(0, near)
    return bool(near)
