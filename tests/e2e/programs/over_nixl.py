"""Writes host memory to the other end through NIXL and its own UCX, which picks the NICs."""

import ctypes
import os
import sys
from pathlib import Path

from peer import SIZE, Peer, data, poll

sys.path.append(str(Path(__file__).parents[1] / "inference"))
from nixl_cu12 import nixl_agent


def write(agent, receiver, source, target):
    lists = (agent.get_xfer_descs([(start, SIZE, 0)], "DRAM") for start in (source, target))
    request = agent.initialize_xfer("WRITE", *lists, receiver)
    agent.transfer(request)
    poll(lambda: agent.check_xfer_state(request) != "PROC")
    if agent.check_xfer_state(request) != "DONE":
        sys.exit("NIXL's write failed")
    request.release()


def main():
    # UCX tells IPv4 datagrams by a field that only mlx5 fills in, and would drop Soft-RoCE's.
    os.environ["UCX_UD_VERBS_ETH_DGID_CHECK"] = "n"
    peer = Peer(__doc__)
    agent = nixl_agent("sender" if peer.sends else "receiver")
    buffer = ctypes.create_string_buffer(SIZE)
    start = ctypes.addressof(buffer)
    agent.register_memory([(start, SIZE, 0, "")], "DRAM")
    metadata, target = peer.exchange([agent.get_agent_metadata().hex(), start])
    other = agent.add_remote_agent(bytes.fromhex(metadata))
    for number in peer.rounds:
        if peer.sends:
            buffer.raw = data(number, "NIXL")
            write(agent, other, start, target)
        peer.exchange()
        peer.finish(number, "NIXL", buffer)
        peer.exchange()


if __name__ == "__main__":
    main()
