"""Writes host memory to the other end through Mooncake's transfer engine, which picks the NICs."""

import ctypes
import sys
from pathlib import Path

from peer import SIZE, Peer, data

sys.path.append(str(Path(__file__).parents[1] / "inference"))
from mooncake.engine import TransferEngine


def check(what, result):
    if result:
        sys.exit(f"Mooncake's {what} failed with {result}")


def main():
    peer, engine = Peer(__doc__), TransferEngine()
    check("initialize", engine.initialize(peer.own_address, "P2PHANDSHAKE", "rdma", ""))
    buffer = ctypes.create_string_buffer(SIZE)
    start = ctypes.addressof(buffer)
    check("register_memory", engine.register_memory(start, SIZE))
    segment, target = peer.exchange([f"{peer.own_address}:{engine.get_rpc_port()}", start])
    for number in peer.rounds:
        if peer.sends:
            buffer.raw = data(number, "Mooncake")
            check("write", engine.transfer_sync_write(segment, start, target, SIZE))
        peer.exchange()
        peer.finish(number, "Mooncake", buffer)
        peer.exchange()


if __name__ == "__main__":
    main()
