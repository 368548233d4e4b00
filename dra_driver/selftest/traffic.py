"""One end of the self-test. It runs in an unprivileged pod, on the NICs that the pod was given."""

import errno
import hashlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from dra_driver.doctor import pod
from dra_driver.doctor.findings import Report, Status
from dra_driver.fabric.bandwidth.messages import QUEUE_PAIRS, Offer
from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.libraries import NCCL
from dra_driver.host.rdma import write_rate
from dra_driver.host.rdma.endpoint import Endpoint, Port
from dra_driver.host.rdma.writer import MAX_WRITE_BYTES, Writer
from dra_driver.host.scan import discover
from dra_driver.model import Device
from dra_driver.selftest import facts
from dra_driver.selftest.messages import RUN_DOCTOR, Nic, Order, Peer, Stage, State

T = TypeVar("T")

WRITE_BYTES = 16 * 1024  # This is several packets of the largest MTU.
_WRITE_SECONDS = 40.0  # A NIC that gets no answer gives up by itself after 8 to 30 s.
# A netdev that has moved into the pod needs some seconds to get its carrier and its GIDs back.
_SETTLE_SECONDS = 15.0
_UNSETTLED = (errno.ENETDOWN, errno.EADDRNOTAVAIL, errno.ETIMEDOUT, errno.EHOSTUNREACH)
# For each error in opening a NIC, the checks of `doctor --in-pod` that can know its cause.
_CHECKS = {
    errno.ENETDOWN: ("link",),
    errno.EADDRNOTAVAIL: ("gid", "pkey"),
    errno.ENOMEM: ("memlock",),
}
_FABRIC_CURE = (
    "check this rail's cables, switch ports, MTU and routes. `kubectl rdma check` with both nodes, "
    "and `kubectl rdma fabric`, show which end is at fault"
)
_DATA_CURE = "check dmesg on both nodes for IOMMU or PCIe errors, and the NICs' firmware"
# For each stage: what has gone wrong if it fails, and the cure.
_FAILURES = {
    Stage.CONNECT: ("it cannot reach the other NIC", _FABRIC_CURE),
    Stage.WRITE: ("its writes did not reach the other NIC", _FABRIC_CURE),
    Stage.COMPARE: ("the other NIC's writes were acknowledged, but did not arrive", _DATA_CURE),
    Stage.MEASURE: ("its writes failed at full rate", _FABRIC_CURE),
}


def serve(
    root: Path,
    environment: Mapping[str, str],
    next_order: Callable[[Stage], Order],
    tell: Callable[[State], None],
) -> None:
    """Runs each stage when it is ordered. The NICs stay open until `next_order` raises."""
    with ExitStack() as resources:
        nics, links = _open(root, environment, resources)

        def run(order: Order, name: str) -> None:
            try:
                nics[name].rate = links[name].run(order.stage, order.peers[name], first=order.first)
            except OSError as error:
                cause, nics[name].cure = _FAILURES[order.stage]
                nics[name].problem = f"{cause} ({error.strerror})"

        stage = Stage.OPEN
        while True:
            tell(State(stage, nics))
            order = next_order(stage)
            stage = order.stage
            # Dead rails time out side by side. A rate is measured with the host to itself.
            with ThreadPoolExecutor(1 if stage is Stage.MEASURE else len(nics)) as pool:
                list(pool.map(partial(run, order), order.peers))


class _Link:
    """_Link is one NIC's connection to its peer.

    A queue pair writes from its part of the buffer to the same part of the peer's. So each end
    sends on half of the pairs, and finds the other end's bytes in the other half.
    """

    def __init__(self, endpoint: Endpoint, writer: Writer) -> None:
        self._endpoint, self._writer = endpoint, writer

    def run(self, stage: Stage, peer: Peer, *, first: bool) -> int:
        """Returns the rate in bits a second, if the stage measures one."""
        endpoint, writer = self._endpoint, self._writer
        if stage is Stage.CONNECT:
            if (":" in peer.address.host) != (":" in endpoint.address.host):
                raise OSError(errno.EAFNOSUPPORT, "one has an IPv4 address, and the other IPv6")
            mtu = min(endpoint.address.mtu, peer.address.mtu)
            connect = partial(writer.connect, endpoint.route(peer.address), mtu, peer.offer)
            _once_settled(connect, time.monotonic() + _SETTLE_SECONDS)
        elif stage is Stage.WRITE:
            self._write(range(first, QUEUE_PAIRS, 2))
        elif stage is Stage.COMPARE:
            self._compare(range(not first, QUEUE_PAIRS, 2), peer.offer)
        elif stage is Stage.MEASURE:
            return write_rate.measure(writer, time.sleep)[0]
        return 0

    def _write(self, pairs: range) -> None:
        for index in pairs:
            self._writer.memory[_part(index)] = _pattern(self._writer.offer, index)
            self._writer.post(index, WRITE_BYTES)
        waiting, deadline = len(pairs), time.monotonic() + _WRITE_SECONDS
        while waiting:
            if time.monotonic() > deadline:
                raise OSError(errno.ETIMEDOUT, f"none had ended after {_WRITE_SECONDS:g} s")
            time.sleep(0.01)
            waiting -= len(self._writer.completed())

    def _compare(self, pairs: range, sender: Offer) -> None:
        if any(self._writer.memory[_part(index)] != _pattern(sender, index) for index in pairs):
            raise OSError(errno.EIO, "the buffer has other bytes than were sent")


def _open(
    root: Path, environment: Mapping[str, str], resources: ExitStack
) -> tuple[dict[str, Nic], dict[str, _Link]]:
    host, links = Host(root), {}
    nics = {name: Nic() for name in pod.granted_ports(environment)}
    devices = {reading.device.kernel_name: reading.device for reading in discover(host)}
    traffic_class = int(environment.get(NCCL.traffic_class, 0))
    deadline = time.monotonic() + _SETTLE_SECONDS
    examine = cache(partial(pod.examine, root, environment))
    for name, nic in nics.items():
        try:
            if not (device := devices.get(name)):
                raise OSError(errno.ENODEV, "the pod's sysfs does not list it")
            nic.facts = facts.of(device.attributes)
            endpoint = _once_settled(partial(_endpoint, host, device, traffic_class), deadline)
            resources.callback(endpoint.close)
            writer = Writer(endpoint.pair.context, device.port, endpoint.partition)
            resources.callback(writer.close)
            nic.address, nic.offer = endpoint.address, writer.offer
            links[name] = _Link(endpoint, writer)
        except OSError as error:
            cause, nic.cure = _ask_doctor(examine(), name, error)
            nic.problem = f"it does not open: {cause}"
    return nics, links


def _once_settled(action: Callable[[], T], deadline: float) -> T:
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in _UNSETTLED or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _endpoint(host: Host, device: Device, traffic_class: int) -> Endpoint:
    if not device.uverbs:
        raise OSError(errno.ENODEV, "the pod has no uverbs node for it")
    directory = f"{host.directory(device.kernel_name)}/ports/{device.port}"
    if "ACTIVE" not in sysfs.text(f"{directory}/state"):
        raise OSError(errno.ENETDOWN, "its link is not active")
    uverbs = f"{host.sys}/class/infiniband_verbs/{Path(device.uverbs.path).name}"
    port = Port(device.kernel_name, device.port, device.netdev, directory, uverbs, traffic_class)
    return Endpoint(port)


def _ask_doctor(report: Report, name: str, error: OSError) -> tuple[str, str]:
    """Returns why a NIC does not open, and the cure."""
    for check in _CHECKS.get(error.errno or 0, ("devices",)):
        for finding in report.get(check, ()):
            amiss = finding.status in (Status.PROBLEM, Status.WARNING)
            if amiss and name in (finding.subjects or [name]):
                return finding.message, finding.cure or RUN_DOCTOR
    return str(error.strerror), RUN_DOCTOR


def _part(index: int) -> slice:
    return slice(index * MAX_WRITE_BYTES, index * MAX_WRITE_BYTES + WRITE_BYTES)


def _pattern(sender: Offer, index: int) -> bytes:
    """An offer has random numbers, so no earlier run and no other NIC has written these bytes."""
    return hashlib.shake_128(repr((tuple(sender), index)).encode()).digest(WRITE_BYTES)
