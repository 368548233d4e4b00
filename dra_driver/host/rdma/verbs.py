"""One unreliable-datagram queue pair, through libibverbs. Every failure is an OSError."""

import ctypes
import errno
import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import addressof, c_void_p
from typing import NamedTuple

from dra_driver.fabric.probe.packets import MAX_BYTES
from dra_driver.host.rdma import library
from dra_driver.host.rdma import structures as c
from dra_driver.host.rdma.library import check, made

ROUTING_BYTES = 40  # The space for the routing header, before each received datagram.
_START_BYTES = 64  # A datagram is all zeros after this many bytes.
RECEIVE_DEPTH, _SEND_DEPTH = 64, 128
_SLOT_BYTES = ROUTING_BYTES + MAX_BYTES
REGION_BYTES = RECEIVE_DEPTH * _SLOT_BYTES + _SEND_DEPTH * _START_BYTES + MAX_BYTES
_BATCH = 16
_FATAL = (c.IBV_EVENT_CQ_ERR, c.IBV_EVENT_QP_FATAL, c.IBV_EVENT_DEVICE_FATAL)
_NO_PROVIDER = (
    "the image's libibverbs has no provider for its driver, or for that driver's version: "
    "add the vendor's provider to the agent's image"
)
# These are the values of enum ibv_wc_status that a datagram can get.
_FAILURES = {
    1: "it did not fit its buffer or the MTU",
    2: "the queue pair rejected it",
    4: "its buffer was not registered",
    5: "it was flushed, as after a link drop or a reset",
}


class Arrival(NamedTuple):
    """Arrival is one datagram. `start` has its routing header and the first of its `size` bytes."""

    lid: int
    queue: int
    start: bytes
    size: int
    has_grh: bool  # Without one, the routing header's space holds nothing of use.


class PortAttributes(NamedTuple):
    lid: int
    mtu: int  # in bytes
    grh_required: bool


class NoProviderError(OSError):
    """NoProviderError lasts until the device or the image changes."""


class QueuePair:
    """QueuePair is for one thread, except that any may call `resolve` and `release`."""

    def __init__(self, device: str, port: int, partition: int, key: int) -> None:
        self._verbs = library.load()
        self._port = port
        self._sending = 0
        self._slots = itertools.cycle(range(_SEND_DEPTH))
        self._completions = (c.ibv_wc * _BATCH)()
        self._scratch = (c_void_p * 2)()  # For output arguments that we never read.
        with ExitStack() as self._resources:
            self._open(device)
            self._make_queues()
            self._start(partition, key)
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        """Every handle from `resolve` must have been released."""
        self._resources.close()

    def port(self) -> PortAttributes:
        found = c.ibv_port_attr()
        check("query_port", self._verbs.ibv_query_port(self.context, self._port, addressof(found)))
        grh_required = bool(found.flags & c.IBV_QPF_GRH_REQUIRED)
        return PortAttributes(found.lid, 128 << found.active_mtu, grh_required)

    def gid(self) -> str:
        """Returns the port's first GID, in hex digits."""
        found = (ctypes.c_uint64 * 2)()
        if self._verbs.ibv_query_gid(self.context, self._port, 0, addressof(found)):
            check("query_gid", ctypes.get_errno() or errno.EIO)
        return bytes(found).hex()

    def resolve(self, route: c.ibv_ah_attr) -> int:
        """Returns an address handle. On RoCE this waits a second for a silent neighbour."""
        route.port_num = self._port
        return made("create_ah", self._verbs.ibv_create_ah(self._domain, addressof(route)))

    def release(self, handle: int) -> None:
        self._verbs.ibv_destroy_ah(handle)

    def send(self, handle: int, queue: int, key: int, header: bytes, size: int) -> None:
        """Pads the header with zeros. A NIC whose send queue has stopped drops it."""
        if self._sending >= _SEND_DEPTH and self.unsent() >= _SEND_DEPTH:
            return
        first, rest = self._parts
        first.addr = self._headers + next(self._slots) * _START_BYTES
        ctypes.memmove(first.addr, header, length := min(len(header), _START_BYTES))
        first.length, rest.length = length, size - length
        work = self._send_work
        work.num_sge = 2 if size > length else 1  # To a NIC, a length of 0 can mean 2 GiB.
        work.ah, work.remote_qpn, work.remote_qkey = handle, queue, key
        check("post_send", self._post_send(self._pair, addressof(work), self._scratch))
        self._sending += 1

    def unsent(self) -> int:
        """Returns how many datagrams the NIC has yet to send."""
        if self._sending:
            self._sending -= sum(1 for _ in self._completed(self._sent))
        return self._sending

    def rearm(self) -> None:
        """Call this when `descriptor` is readable, and then `arrivals`."""
        queue, context = c_void_p(), c_void_p()  # The library reads the first after it writes both.
        if not self._verbs.ibv_get_cq_event(self._channel, addressof(queue), addressof(context)):
            self._verbs.ibv_ack_cq_events(self._received, 1)
        check("req_notify_cq", self._notify(self._received, 0))

    def arrivals(self) -> list[Arrival]:
        found = []
        for done in itertools.islice(self._completed(self._received), RECEIVE_DEPTH):
            start = ctypes.string_at(self._slot(done.wr_id), ROUTING_BYTES + _START_BYTES)
            size, has_grh = done.byte_len - ROUTING_BYTES, bool(done.wc_flags & c.IBV_WC_GRH)
            found.append(Arrival(done.slid, done.src_qp, start, size, has_grh))
            self._offer(done.wr_id)
        return found

    def take_event(self) -> None:
        """Call this when `event_descriptor` is readable. It raises if the device has failed."""
        event = c.ibv_async_event()
        if self._verbs.ibv_get_async_event(self.context, addressof(event)):
            if ctypes.get_errno() == errno.EAGAIN:
                return
            raise OSError(errno.ENODEV, "the device has been removed")
        self._verbs.ibv_ack_async_event(addressof(event))
        if event.event_type in _FATAL:
            raise OSError(errno.EIO, f"the device reported the fatal event {event.event_type}")

    def _open(self, device: str) -> None:
        listed = made("get_device_list", self._verbs.ibv_get_device_list(None))
        try:
            entries = ctypes.cast(listed, ctypes.POINTER(c_void_p))
            for entry in itertools.takewhile(bool, map(entries.__getitem__, itertools.count())):
                if self._verbs.ibv_get_device_name(entry) == device.encode():
                    self.context = self._own("open_device", "close_device", entry)
                    break
            else:
                raise NoProviderError(errno.ENODEV, _NO_PROVIDER)
        finally:
            self._verbs.ibv_free_device_list(listed)
        context = c.ibv_context.from_address(self.context)
        self._post_send = library.Post(context.post_send)
        self._post_receive = library.Post(context.post_recv)
        self._poll = library.Poll(context.poll_cq)
        self._notify = library.Notify(context.req_notify_cq)
        self.event_descriptor: int = context.async_fd

    def _make_queues(self) -> None:
        context, headers = self.context, _SEND_DEPTH * _START_BYTES
        size = REGION_BYTES
        self._memory = ctypes.create_string_buffer(size)
        self._headers = self._slot(RECEIVE_DEPTH)
        self._domain = self._own("alloc_pd", "dealloc_pd", context)
        access = c.IBV_ACCESS_LOCAL_WRITE
        region = self._own("reg_mr", "dereg_mr", self._domain, self._slot(0), size, access)
        lkey = c.ibv_mr.from_address(region).lkey
        zeros = c.ibv_sge(self._headers + headers, 0, lkey)
        self._parts = (c.ibv_sge * 2)(c.ibv_sge(0, 0, lkey), zeros)
        self._send_work = c.ibv_send_wr(sg_list=addressof(self._parts), opcode=c.IBV_WR_SEND)
        self._room = c.ibv_sge(0, _SLOT_BYTES, lkey)
        self._receive_work = c.ibv_recv_wr(sg_list=addressof(self._room), num_sge=1)
        self._channel = channel = self._own("create_comp_channel", "destroy_comp_channel", context)
        self.descriptor: int = c.ibv_comp_channel.from_address(channel).fd
        queue = functools.partial(self._own, "create_cq", "destroy_cq", context)
        self._sent = queue(_SEND_DEPTH, None, None, 0)
        self._received = queue(RECEIVE_DEPTH, None, channel, 0)
        wanted = c.ibv_qp_init_attr(
            send_cq=self._sent,
            recv_cq=self._received,
            max_send_wr=_SEND_DEPTH,
            max_recv_wr=RECEIVE_DEPTH,
            max_send_sge=2,
            max_recv_sge=1,
            qp_type=c.IBV_QPT_UD,
            sq_sig_all=1,
        )
        self._pair = self._own("create_qp", "destroy_qp", self._domain, addressof(wanted))
        self.number: int = c.ibv_qp.from_address(self._pair).qp_num

    def _start(self, partition: int, key: int) -> None:
        wanted = c.ibv_qp_attr(qkey=key, pkey_index=partition, port_num=self._port)
        for wanted.qp_state, fields in (
            (c.IBV_QPS_INIT, c.IBV_QP_PKEY_INDEX | c.IBV_QP_PORT | c.IBV_QP_QKEY),
            (c.IBV_QPS_RTR, 0),
            (c.IBV_QPS_RTS, c.IBV_QP_SQ_PSN),
        ):
            mask = c.IBV_QP_STATE | fields
            check("modify_qp", self._verbs.ibv_modify_qp(self._pair, addressof(wanted), mask))
        for slot in range(RECEIVE_DEPTH):
            self._offer(slot)
        for descriptor in (self.descriptor, self.event_descriptor):
            os.set_blocking(descriptor, False)
        check("req_notify_cq", self._notify(self._received, 0))

    def _own(self, make: str, destroy: str, *arguments: int | None) -> int:
        return library.own(self._resources, make, destroy, *arguments)

    def _slot(self, number: int) -> int:
        return addressof(self._memory) + number * _SLOT_BYTES

    def _offer(self, slot: int) -> None:
        work = self._receive_work
        work.wr_id, self._room.addr = slot, self._slot(slot)
        check("post_recv", self._post_receive(self._pair, addressof(work), self._scratch))

    def _completed(self, queue: int) -> Iterator[c.ibv_wc]:
        count = _BATCH
        while count == _BATCH:
            if (count := self._poll(queue, _BATCH, self._completions)) < 0:
                raise OSError(errno.EIO, "ibv_poll_cq failed")
            for done in self._completions[:count]:
                if done.status:  # The queue pair has then stopped, and has to be made again.
                    cause = _FAILURES.get(done.status, f"ibv_wc_status {done.status}")
                    raise OSError(errno.EIO, f"the NIC failed a datagram ({cause})")
                yield done
