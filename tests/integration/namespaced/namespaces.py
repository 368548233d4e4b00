"""Network namespaces, set up and inspected with iproute2 rather than with the code under test."""

import json
import socket
import subprocess
from pathlib import Path

from dra_driver.host.net import netns


class Namespace:
    def __init__(self, path: Path) -> None:
        self.path = str(path)
        path.touch()
        subprocess.run(["unshare", f"--net={path}", "ip", "link", "set", "lo", "up"], check=True)

    def destroy(self) -> None:
        if Path(self.path).exists():
            subprocess.run(["umount", self.path], check=True)
            Path(self.path).unlink()

    def ip(self, *commands: str) -> str:
        with netns.entered(self.path):
            batch = ["ip", "-json", "-details", "-batch", "-"]
            return subprocess.check_output(batch, input="\n".join(commands) + "\n", text=True)

    def show(self, command: str) -> list[dict]:
        with netns.entered(self.path):
            return json.loads(subprocess.check_output(["ip", "-json", "-d", *command.split()]))

    def names(self) -> set[str]:
        return {link["ifname"] for link in self.show("link")} - {"lo"}

    def link(self, name: str) -> dict:
        return self.show(f"link show dev {name}")[0]

    def addresses(self, name: str) -> list[str]:
        found = self.show(f"address show dev {name}")[0]["addr_info"]
        return [f"{a['local']}/{a['prefixlen']}" for a in found if a["scope"] == "global"]

    def state(self, name: str) -> dict:
        """All that a moved netdev must come back with."""
        link = self.link(name)
        routes = self.show(f"-4 route show table all dev {name} type unicast")
        routes += self.show(f"-6 route show table all dev {name} type unicast")
        return {
            "link": [link["address"], link["mtu"], "UP" in link["flags"], link.get("ifalias")],
            "addresses": sorted(self.addresses(name)),
            "routes": sorted(
                json.dumps(route | {"flags": []}) for route in routes if route["dst"] != "fe80::/64"
            ),
        }

    def add_nic(self, name: str, switch: "Namespace") -> None:
        """A veth to the switch's bridge stands in for a NIC."""
        port = f"port{len(switch.names())}"
        self.ip(f"link add name {name} up type veth peer name {port} netns {switch.path}")
        switch.ip(f"link set dev {port} master fabric up")

    def udp(self, address: str) -> socket.socket:
        with netns.entered(self.path):
            handle = socket.socket(
                socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
            )
        handle.settimeout(30)
        handle.bind((address, 0))
        return handle


def delivers(sender: Namespace, source: str, receiver: Namespace, destination: str) -> bool:
    source, destination = source.partition("/")[0], destination.partition("/")[0]
    with sender.udp(source) as out, receiver.udp(destination) as into:
        out.sendto(b"hello", into.getsockname())
        data, origin = into.recvfrom(16)
        return (data, origin[0]) == (b"hello", source)
