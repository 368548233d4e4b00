"""Turns what was read into an answer: whose each queue pair is, and which ones fit."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dra_driver.agent.fabric.inspection.holdings import Holding
from dra_driver.agent.fabric.inspection.readings import DeviceReading, Readings
from dra_driver.fabric.api import MAX_TEXT, Nic, plain
from dra_driver.fabric.inspections import (
    FAILED,
    MAX_QUEUE_PAIRS,
    HeldNic,
    InspectedPod,
    QpState,
    QueuePair,
)
from dra_driver.host import processes
from dra_driver.host.processes import Process

_STATES = dict(enumerate(QpState))


def describe(
    root: Path, uid: str, held: Mapping[str, Holding], read: Readings, ports: Mapping[str, Nic]
) -> InspectedPod:
    own = [each for each in read.processes if processes.is_in_pod(each.cgroups, uid)]
    unseen = read.problem
    if not (unseen or own):
        unseen = "no process of the pod was found on its node"
    elif not all(each.readable for each in own):
        unseen = "the agent may not list the open files of the pod's processes"
    on_host = bool(own) and processes.is_on_host_network(root, own[0])
    nics = {}
    for name, holding in held.items():
        device, reading = holding.device, read.devices[name]
        port = ports.get(device.function_name, Nic())
        users = [each for each in read.processes if reading.after.uverbs in each.uverbs]
        nics[name] = _use(uid, holding.alone, reading, users, known=not unseen)._replace(
            nic=device.function_name,
            rdma_device=plain(device.kernel_name),
            driver=plain(str(device.attributes.get("kernelDriver", ""))),
            rail=plain(port.rail),
            network=plain(holding.network(port.network, on_host_network=on_host)),
            problem=plain(reading.problem or unseen, MAX_TEXT),
        )
    return InspectedPod(nics)


def bounded(pods: Mapping[str, InspectedPod]) -> dict[str, InspectedPod]:
    """Shares out the answer's queue pairs. What a NIC with few leaves over goes to the others."""
    nics = {uid: dict(pod.nics) for uid, pod in pods.items()}
    order = sorted((len(n.queue_pairs), uid, name) for uid in nics for name, n in nics[uid].items())
    room = MAX_QUEUE_PAIRS
    for done, (count, uid, name) in enumerate(order):
        nic, kept = nics[uid][name], min(count, room // (len(order) - done))
        nics[uid][name] = nic._replace(queue_pairs=nic.queue_pairs[:kept], omitted=count - kept)
        room -= kept
    return {uid: pod._replace(nics=nics[uid]) for uid, pod in pods.items()}


def _use(
    uid: str, alone: bool, reading: DeviceReading, users: Sequence[Process], *, known: bool
) -> HeldNic:
    """`users` have the device open. With `known`, none of the pod's is missing from them."""
    own = [each for each in users if processes.is_in_pod(each.cgroups, uid)]
    # A privileged pod or a program on the host can use a NIC without holding it.
    sole_user = alone and len(own) == len(users)

    def is_own(pid: int) -> bool | None:
        """A pod's ID shows only with hostPID, and none shows once its thread has ended."""
        if (cgroups := reading.after.cgroups.get(pid)) is not None:
            return processes.is_in_pod(cgroups, uid)
        if known and not own:
            return False
        return True if sole_user else None

    found = [(each, is_own(pid)) for each, pid in _queue_pairs(reading)]
    listed = [each for each, mine in found if mine is not False]
    listed.sort(key=lambda each: (each.state not in FAILED, not each.moved, each.number))
    return HeldNic(
        only_holder=alone,
        queue_pairs=tuple(listed),
        attributed=all(mine is not None for _, mine in found),
        opened=bool(own),
        memory_regions=any(is_own(pid) is not False for pid in reading.after.region_owners),
        stopped=any(each.stopped for each in own),
    )


def _queue_pairs(reading: DeviceReading) -> Iterator[tuple[QueuePair, int]]:
    """Yields each with its process ID. One that connected between the dumps has not moved."""
    before = {(each.number, each.peer): each for each in reading.before.queue_pairs}
    for now in reading.after.queue_pairs:
        was, state = before.get((now.number, now.peer), now), _STATES.get(now.state)
        # A change of state sets the sequence numbers too, and no packet is needed for that.
        steady = was.state == now.state
        sent = steady and was.send_sequence != now.send_sequence
        received = steady and was.receive_sequence != now.receive_sequence
        yield QueuePair(now.number, now.peer, state or QpState.UNKNOWN, sent, received), now.pid
