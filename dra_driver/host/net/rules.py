"""Policy routing rules, in the calling thread's network namespace.

A move leaves the host's rules as they are, since a rule knows a netdev only by its name.
"""

import ipaddress
from collections.abc import Collection, Sequence

from dra_driver.host.net import netlink, raw_rtnetlink
from dra_driver.host.net.addresses import Address, Ip
from dra_driver.host.net.raw_rtnetlink import RULE, Message

_TO, _FROM, _IN, _MARK, _SUPPRESS, _TABLE, _OUT = 1, 2, 3, 10, 14, 15, 17
# The numbers are those of the VRF, UID, protocol, ports, DSCP and flow label.
_SELECTORS = {_TO, _FROM, _IN, _MARK, _OUT, 19, 20, 22, 23, 24, 25, 26}
_LOOKUP, _INVERTED = 1, 0x2
_NOT_SUPPRESSED = 2**32 - 1
_STANDARD_TABLES = (253, 254, 255)


def leading_to(tables: Collection[int], netdev: str, own: Sequence[Address]) -> list[Message]:
    """Returns the rules that choose one of these tables for some of a netdev's traffic."""

    def applies(rule: Message) -> bool:
        if rule.text(_IN) not in ("", "lo") or rule.text(_OUT) not in ("", netdev):
            return False
        if source := rule.attributes.get(_FROM):
            subnet = ipaddress.ip_network((source, rule.head[2]), strict=False)
            return any(address.ip in subnet for address in own)
        return not _takes_all(rule)

    return [rule for rule in _lookups() if table(rule) in tables and applies(rule)]


def tables_for_all() -> set[tuple[int, int]]:
    """Returns the family and the table of each rule that applies to every packet."""
    return {(rule.head[0], table(rule)) for rule in _lookups() if _takes_all(rule)}


def takes(rule: Message, destinations: Sequence[Ip]) -> bool:
    """Returns whether it applies to packets for one of these, whatever their source."""
    if _TO not in rule.attributes or rule.attributes.keys() & {_FROM, _OUT, _MARK}:
        return False
    subnet = ipaddress.ip_network((rule.attributes[_TO], rule.head[1]), strict=False)
    return any(address in subnet for address in destinations)


def table(rule: Message) -> int:
    return rule.number(_TABLE)


def from_hex(text: str) -> Message:
    return raw_rtnetlink.parse(RULE, bytes.fromhex(text))


def carry(rule: Message, netdev: str) -> None:
    """Adds the rule for a netdev that now has this name."""
    renamed = {_OUT: netdev.encode() + b"\0"} if _OUT in rule.attributes else {}
    raw_rtnetlink.add(RULE, Message(rule.head[:8] + bytes(4), rule.attributes | renamed))


def _lookups() -> list[Message]:
    return [
        rule
        for rule in raw_rtnetlink.dump(RULE)
        if rule.head[0] in raw_rtnetlink.IP_FAMILIES
        and rule.head[7] == _LOOKUP
        and table(rule) not in _STANDARD_TABLES
        and not netlink.number(rule.head[8:]) & _INVERTED
    ]


def _takes_all(rule: Message) -> bool:
    suppresses = _SUPPRESS in rule.attributes and rule.number(_SUPPRESS) != _NOT_SUPPRESSED
    return not (rule.head[3] or suppresses or rule.attributes.keys() & _SELECTORS)
