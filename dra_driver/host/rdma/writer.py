"""The connected queue pairs and the buffer of one bandwidth test. Every failure is an OSError."""

import ctypes
import errno
import mmap
import secrets
from contextlib import ExitStack
from ctypes import addressof, c_void_p

from dra_driver.fabric.bandwidth.messages import QUEUE_PAIRS, Offer
from dra_driver.host.rdma import library
from dra_driver.host.rdma import structures as c
from dra_driver.host.rdma.library import check

# At 400 Gb/s a write of 1 MiB takes 21 microseconds, which is too little for a call from Python.
# So one call posts a chain of writes, and only the last of them makes a completion.
CHAIN, CHAINS_PER_PAIR = 16, 4
CHAINS = QUEUE_PAIRS * CHAINS_PER_PAIR
MAX_WRITE_BYTES = 1 << 20
_BUFFER_BYTES = QUEUE_PAIRS * MAX_WRITE_BYTES
_TIMEOUT, _RETRIES = 18, 7  # The timeout is 4.096 microseconds times 2 to this power, about 1 s.
_INIT = c.IBV_QP_PKEY_INDEX | c.IBV_QP_PORT | c.IBV_QP_ACCESS_FLAGS
_RTR = c.IBV_QP_AV | c.IBV_QP_PATH_MTU | c.IBV_QP_DEST_QPN | c.IBV_QP_RQ_PSN
_RTR |= c.IBV_QP_MAX_DEST_RD_ATOMIC | c.IBV_QP_MIN_RNR_TIMER
_RTS = c.IBV_QP_TIMEOUT | c.IBV_QP_RETRY_CNT | c.IBV_QP_RNR_RETRY | c.IBV_QP_SQ_PSN
_RTS |= c.IBV_QP_MAX_QP_RD_ATOMIC


class Writer:
    """Writer has a new buffer of zeros, in a protection domain that only its own pairs are in.

    So nobody but the one peer can write there, nobody can read there, and `close` ends both the
    traffic and the access.
    """

    def __init__(self, context: int, port: int, partition: int) -> None:
        self._port = port
        verbs = c.ibv_context.from_address(context)
        self._post, self._poll = library.Post(verbs.post_send), library.Poll(verbs.poll_cq)
        self._completions = (c.ibv_wc * CHAINS)()
        self._rejected = c_void_p()
        self._parts = (c.ibv_sge * QUEUE_PAIRS)()
        self._chains = [(c.ibv_send_wr_rdma * CHAIN)() for _ in range(QUEUE_PAIRS)]
        with ExitStack() as self._resources:
            self._open(context)
            wanted = c.ibv_qp_attr(
                pkey_index=partition, port_num=port, qp_access_flags=c.IBV_ACCESS_REMOTE_WRITE
            )
            for pair in self._pairs:
                _modify(pair, wanted, c.IBV_QPS_INIT, _INIT)
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def connect(self, route: c.ibv_ah_attr, mtu: int, peer: Offer) -> None:
        route.port_num = self._port
        wanted = c.ibv_qp_attr(
            ah_attr=route,
            path_mtu=(mtu // 256).bit_length(),
            rq_psn=peer.sequence,
            sq_psn=self.offer.sequence,
            timeout=_TIMEOUT,
            retry_cnt=_RETRIES,
        )
        for index, (pair, chain) in enumerate(zip(self._pairs, self._chains, strict=True)):
            wanted.dest_qp_num = peer.queues[index]
            _modify(pair, wanted, c.IBV_QPS_RTR, _RTR)
            _modify(pair, wanted, c.IBV_QPS_RTS, _RTS)
            for place, work in enumerate(chain, 1):
                work.opcode, work.num_sge = c.IBV_WR_RDMA_WRITE, 1
                work.sg_list = addressof(self._parts[index])
                work.remote_addr, work.rkey = peer.address + index * MAX_WRITE_BYTES, peer.key
                work.next = addressof(chain[place]) if place < CHAIN else None
            chain[-1].send_flags = c.IBV_SEND_SIGNALED

    def post(self, index: int, size: int) -> None:
        """Posts one chain of writes of `size` bytes, on the queue pair of that index."""
        chain = self._chains[index]
        self._parts[index].length, chain[-1].wr_id = size, size * QUEUE_PAIRS + index
        check("post_send", self._post(self._pairs[index], chain, addressof(self._rejected)))

    def completed(self) -> list[tuple[int, int]]:
        """Returns the size and the index that `post` was given, for each chain that has ended."""
        if (count := self._poll(self._queue, CHAINS, self._completions)) < 0:
            raise OSError(errno.EIO, "ibv_poll_cq failed")
        done = self._completions[:count]
        if status := next((each.status for each in done if each.status), 0):
            raise OSError(errno.EIO, f"the NIC failed a write, with ibv_wc_status {status}")
        return [divmod(each.wr_id, QUEUE_PAIRS) for each in done]

    def _open(self, context: int) -> None:
        own, resources = library.own, self._resources
        self.memory = resources.enter_context(mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE))
        start = addressof(ctypes.c_char.from_buffer(self.memory))
        domain = own(resources, "alloc_pd", "dealloc_pd", context)
        # NCCL asks for relaxed ordering too. Without it, some hosts reach half of the link's rate.
        access = c.IBV_ACCESS_LOCAL_WRITE | c.IBV_ACCESS_REMOTE_WRITE
        access |= c.IBV_ACCESS_RELAXED_ORDERING
        arguments = domain, start, _BUFFER_BYTES, start, access
        region = c.ibv_mr.from_address(own(resources, "reg_mr_iova2", "dereg_mr", *arguments))
        for index, part in enumerate(self._parts):
            part.addr, part.lkey = start + index * MAX_WRITE_BYTES, region.lkey
        # A queue pair that fails makes a completion for every write, and not one for each chain.
        depth = CHAINS * CHAIN
        self._queue = own(resources, "create_cq", "destroy_cq", context, depth, None, None, 0)
        wanted = c.ibv_qp_init_attr(
            send_cq=self._queue,
            recv_cq=self._queue,
            max_send_wr=CHAINS_PER_PAIR * CHAIN,
            max_recv_wr=1,
            max_send_sge=1,
            max_recv_sge=1,
            qp_type=c.IBV_QPT_RC,
        )
        self._pairs = [
            own(resources, "create_qp", "destroy_qp", domain, addressof(wanted))
            for _ in range(QUEUE_PAIRS)
        ]
        numbers = tuple(c.ibv_qp.from_address(pair).qp_num for pair in self._pairs)
        self.offer = Offer(secrets.randbits(24), region.rkey, start, numbers)


def _modify(pair: int, wanted: c.ibv_qp_attr, state: int, fields: int) -> None:
    wanted.qp_state = state
    mask = c.IBV_QP_STATE | fields
    check("modify_qp", library.load().ibv_modify_qp(pair, addressof(wanted), mask))
