"""RDMA programs between two pods, and a capture of what they put on the wire."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.e2e.lab.cluster import CommandError

_UCX = "-x rc_verbs -d $(ibv_devices | grep -o 'rxe.'):1"
# Each is a server and a client. None has a flag that chooses a GID.
PROGRAMS = {
    "rping": ("rping -s -a {} -C 3", "rping -c -a {} -C 3 -v", "rdma-ping-2"),
    "perftest": ("ib_write_bw -R -n 20 -s 4096", "ib_write_bw -R -n 20 -s 4096 {}", " 4096 "),
    "libfabric": (
        "fi_pingpong -p verbs -e msg -I 5 -S 1024",
        "fi_pingpong -p verbs -e msg -I 5 -S 1024 {}",
        "1k",
    ),
    # With a terminal for its input, Debian's build does not start MPI.
    "ucx": (
        f"ucx_perftest {_UCX} 0<>/dev/ptmx",
        f"ucx_perftest {{}} {_UCX} -t put_bw -D zcopy -s 1024 -n 20 -w 2 0<>/dev/ptmx",
        "Final:",
    ),
}
_PACKET = re.compile(r"tos (0x\w+).*\n\s*([\d.]+)\.\d+ > ([\d.]+)\.4791")


def address(lab, pod, netdev="rdma0"):
    [link] = json.loads(lab.exec(pod, f"ip -json address show dev {netdev}"))
    [own] = [each["local"] for each in link["addr_info"] if each.get("scope") == "global"]
    return own


def run(lab, program, server, client, target):
    serve, call, success = PROGRAMS[program]
    with ThreadPoolExecutor() as pool:
        served = pool.submit(lab.exec, server, f"timeout 120 {serve.format(target)}")
        while True:  # The client is refused until the server listens.
            try:
                output = lab.exec(client, f"timeout 60 {call.format(target)}")
                break
            except CommandError:
                if served.done():
                    served.result()
                    raise
                time.sleep(1)
        served.result()
    assert success in output, output


@contextmanager
def without_rejections(nodes, netdev="rdma0"):
    """Drops rdma_cm's rejections, so that a client's kernel asks again until its server listens.

    perftest connects twice, and lets its client go on before it listens the second time. A client
    that wins this race crashes, and its server is of no use to another.
    """
    # From the IPv4 header, the low half of the queue pair is at 34, and a MAD's attribute at 64.
    rejection = "match ip dport 4791 0xffff match u16 1 0xffff at 34 match u16 0x12 0xffff at 64"
    with ExitStack() as undo:
        for node in nodes:
            node.run(f"tc qdisc add dev {netdev} ingress")
            undo.callback(node.run, f"tc qdisc del dev {netdev} ingress")
            node.run(f"tc filter add dev {netdev} ingress protocol ip u32 {rejection} action drop")
        yield


@contextmanager
def capture(node, netdev="rdma0"):
    """Yields a set, which at the end has the source, destination and DSCP of each RC packet."""
    connected = "udp dst port 4791 and udp[8] < 0x20"
    node.run(
        "rm -f /tmp/said /tmp/wire; "  # An earlier capture's words would end the wait too soon.
        f"tcpdump -Z root -U -s 96 --immediate-mode -i {netdev} -w /tmp/wire '{connected}' "
        "2>/tmp/said & echo $! >/tmp/tcpdump; "
        "until grep -qs listening /tmp/said; do sleep 0.2; done"
    )
    packets = set()
    try:
        yield packets
    finally:
        node.run("pid=$(cat /tmp/tcpdump); kill $pid; tail --pid=$pid -s 0.2 -f /dev/null")
    for tos, source, destination in _PACKET.findall(node.run("tcpdump -Z root -nvr /tmp/wire")):
        packets.add((source, destination, int(tos, 16) >> 2))
