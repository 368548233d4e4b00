"""Listens on the cables of the lab, which works wherever a node has put its netdev.

It runs until its input ends, and then prints the cable, source, destination and traffic class of
each kind of RoCE packet that a reliable connection sent.
"""

import ipaddress
import json
import select
import socket
import sys

_EVERY_PROTOCOL = 3
_ROCE_PORT = (4791).to_bytes(2, "big")
_FIRST_UNRELIABLE_OPCODE = 0x20


def _parse(frame: bytes) -> tuple[str, str, int] | None:
    kind, ip = frame[12:14].hex(), frame[14:]
    if kind == "0800":
        protocol, ends, traffic_class, udp = ip[9], (ip[12:16], ip[16:20]), ip[1], ip[20:]
    elif kind == "86dd":
        traffic_class = int.from_bytes(ip[:2], "big") >> 4 & 0xFF
        protocol, ends, udp = ip[6], (ip[8:24], ip[24:40]), ip[40:]
    else:
        return None
    if (protocol, udp[2:4]) != (socket.IPPROTO_UDP, _ROCE_PORT):
        return None
    source, destination = (str(ipaddress.ip_address(end)) for end in ends)
    return (source, destination, traffic_class) if udp[8] < _FIRST_UNRELIABLE_OPCODE else None


def main() -> None:
    cables = {}
    for name in sys.argv[1:]:
        listener = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        listener.bind((name, _EVERY_PROTOCOL))
        cables[listener] = name
    print("listening", flush=True)
    packets = set()
    while (ready := select.select([*cables, sys.stdin], [], [])[0]) != [sys.stdin]:
        for listener in cables.keys() & ready:
            if packet := _parse(listener.recv(96)):
                packets.add((cables[listener], *packet))
    print(json.dumps(sorted(packets)))


if __name__ == "__main__":
    main()
