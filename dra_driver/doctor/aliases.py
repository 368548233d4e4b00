"""Stand-ins for a host's addresses and names, which are the same wherever the original appears."""

import ipaddress
import re
import socket
import threading

# The kernel, udev and vendors' guides make such names from a place or a number alone.
_PLAIN_NAME = re.compile(
    r"(lo|eth|en|em|p|ib|rdma|rdmap|roce|rail|spare|bond|br|vlan|mlx[45]|rxe|siw|efa|irdma|iw|"
    r"bnxt_re|ionic|hfi1|mana|erdma|smi)([_.-]?(bond_?|[a-zP]{1,2})?[0-9]{1,5}(?![0-9]))*"
)
_GID = r"(?:[0-9a-f]{4}:){7}[0-9a-f]{4}"
_GUID = r"(?:[0-9a-f]{4}:){3}[0-9a-f]{4}"
_MAC = r"(?:[0-9a-f]{2}:){5,19}[0-9a-f]{2}"
_IPV6 = r"(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(?:[0-9a-f]{1,4}:)+(?::[0-9a-f]{1,4})*:?(?<=[:\w])"
_IPV4 = r"(?:[0-9]{1,3}\.){3}[0-9]{1,3}"
_ADDRESS = re.compile(
    rf"(?<![\w:.])(?:(?P<gid>{_GID})|(?P<mac>{_MAC})|(?P<guid>{_GUID})(?!:\w)|(?P<ipv6>{_IPV6})"
    rf"|(?P<ipv4>{_IPV4}))(?!\w|\.\d)",
    re.IGNORECASE,
)
_KEPT_HALVES = ("0000:0000:0000:0000", "fe80:0000:0000:0000")
_MAPPED_IPV4 = "0000:0000:0000:0000:0000:ffff:"
_FIRST_IPV4 = ipaddress.IPv4Address("198.18.0.1")  # This range is reserved for benchmarks.


class Aliases:
    """Aliases numbers its stand-ins in order of use, so that no original can be worked out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers: dict[tuple[str, str], int] = {}
        self._names = {name: "host" for name in (socket.gethostname(),) if len(name) > 3}

    def name(self, original: str) -> str:
        """Returns the name of a netdev or an RDMA device, unless it could identify anything."""
        if not original or _PLAIN_NAME.fullmatch(original):
            return original
        # Discovery knows a NIC that has joined its ports by this word.
        stem = "bond_nic" if "bond" in original else "nic"
        return self._names.setdefault(original, f"{stem}{self._number('name', original)}")

    def hide(self, original: str, stem: str) -> None:
        """Has `prose` replace a whole phrase, such as a switch and its port."""
        self._names.setdefault(self.addresses(original), f"{stem}{self._number(stem, original)}")

    def addresses(self, text: str) -> str:
        return _ADDRESS.sub(self._address, text)

    def prose(self, text: str) -> str:
        """Replaces every address, and each name that has been replaced elsewhere."""
        names = self._names.copy()
        either = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        return re.sub(rf"(?<!\w)(?:{either})(?!\w)", lambda m: names[m[0]], self.addresses(text))

    def _address(self, found: re.Match[str]) -> str:
        text = found[0].lower()
        if found["mac"]:
            return (0x02 << 40 | self._number("mac", text)).to_bytes(6).hex(":")
        if found["guid"]:
            return self._half(text)
        try:
            address = ipaddress.ip_address(text)
        except ValueError:  # It only looks like an address, as a firmware's version can.
            return found[0]
        if isinstance(address, ipaddress.IPv4Address):
            return str(self._ipv4(address))
        if address.ipv4_mapped:
            return _MAPPED_IPV4 + self._ipv4(address.ipv4_mapped).packed.hex(":", 2)
        halves = address.packed[:8], address.packed[8:]
        full = ":".join(self._half(half.hex(":", 2)) for half in halves)
        return full if found["gid"] else str(ipaddress.IPv6Address(full))

    def _half(self, text: str) -> str:
        """A GUID is the second half of its port's first GID, and stays so."""
        if text in _KEPT_HALVES:
            return text
        return (0xFD00 << 48 | self._number("half", text)).to_bytes(8).hex(":", 2)

    def _ipv4(self, address: ipaddress.IPv4Address) -> ipaddress.IPv4Address:
        return _FIRST_IPV4 + self._number("ipv4", str(address))

    def _number(self, kind: str, original: str) -> int:
        with self._lock:
            return self._numbers.setdefault((kind, original), len(self._numbers))
