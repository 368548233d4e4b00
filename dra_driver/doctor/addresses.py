"""The addresses of this network namespace, to hold against a port's GID table."""

import re
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from dra_driver.doctor import machine
from dra_driver.host.discovery import Host
from dra_driver.host.gids import Address

_LOCAL_ROUTE = re.compile(r"\|-- (\d+\.\d+\.\d+\.\d+)\n(?: +/.*\n)*? +/32 host LOCAL")


def local_addresses(host: Host) -> set[Address] | None:
    """Returns None if they cannot be read. A netdev's name is no guide, as the host has it too."""
    net = Path(f"{host.root}/proc/net")
    if not (net / "fib_trie").exists():
        return None
    found: set[Address] = {
        IPv4Address(address) for address in _LOCAL_ROUTE.findall(machine.read(net / "fib_trie"))
    }
    digits = re.findall(r"^[0-9a-f]{32}", machine.read(net / "if_inet6"), re.MULTILINE)
    return found | {IPv6Address(int(each, 16)) for each in digits}
