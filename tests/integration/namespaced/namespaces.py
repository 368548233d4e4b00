"""Network namespaces, set up and inspected with iproute2 rather than with the code under test."""

import json
import socket
import subprocess
from pathlib import Path

from dra_driver.host.net import netns

_COUNTDOWNS = ("valid_life_time", "preferred_life_time", "expires")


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

    def sysctl(self, key: str, value: str = "") -> str:
        with netns.entered(self.path):
            path = Path("/proc/sys/net", key)
            if value:
                path.write_text(value)
            return path.read_text().strip()

    def whole_state(self) -> dict:
        """Every netdev, address, route, rule, fixed neighbour and per-interface sysctl."""

        def steady(item):
            if isinstance(item, list):
                return [steady(each) for each in item if each not in ("linkdown", "LOWER_UP")]
            if not isinstance(item, dict):
                return item
            return {
                key: value < 2**32 - 1 if key in _COUNTDOWNS else steady(value)
                for key, value in item.items()
            }

        with netns.entered(self.path):
            files = sorted(Path("/proc/sys/net").glob("ipv[46]/*/*/*"))
            sysctls = {str(path): path.read_text() for path in files if "secret" not in path.name}
        state = {"sysctls": sysctls, "addresses": steady(self.show("address"))}
        for family in ("-4", "-6"):
            routes = steady(self.show(f"{family} route show table all"))
            # Order matters only among the routes of one table and destination.
            routes.sort(
                key=lambda r: (r["table"], r["dst"], r["dst"][:2] in ("fe", "ff") and r["dev"])
            )
            state[family] = routes, self.show(f"{family} rule")
        fixed = [*self.show("neighbor show nud permanent"), *self.show("neighbor show proxy")]
        return state | {"neighbours": sorted(map(json.dumps, fixed))}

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
