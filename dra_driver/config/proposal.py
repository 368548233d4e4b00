"""Writes a commented NodeConfig that suits one host's devices."""

import ipaddress
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dra_driver import phrases
from dra_driver.config import cautions, host_subnet
from dra_driver.config.parameters import API_VERSION
from dra_driver.model import COMPUTE, FRONTEND, DeviceState, Netdev

Netdevs = Mapping[str, Netdev | None]  # These are the RoCE NICs' netdevs, by name.
_Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network

_NAMED = 12
_ROOMY = 8  # A smaller subnet is a point-to-point link, with no address to spare.


def propose(states: Sequence[DeviceState], netdevs: Netdevs, *, helm: bool = False) -> str:
    """`states` are placed by the default groups, whose names and resources the rails keep."""
    groups: dict[str, list[DeviceState]] = defaultdict(list)
    for state in states:
        if state.group and not state.device.unusable:
            groups[FRONTEND if state.role == FRONTEND else state.group.name].append(state)
    lines = ["groups:"]
    for name in sorted(groups, key=lambda name: (name == FRONTEND, name == "other", name)):
        entry = _frontend(groups[name]) if name == FRONTEND else _compute(name, groups[name])
        if name != FRONTEND:
            lines += [f"  {line}" for line in _separate_rails(groups[name], netdevs)]
        lines += [f"  {line}" for line in entry]
        if name != FRONTEND and groups[name][0].device.attributes["transport"] == "roce":
            lines += [f"    {line}" for line in _network(groups[name], netdevs)]
    for state in states:
        if state.device.unusable:
            lines += _comment(
                f"{state.device.kernel_name} is never offered: {state.device.unusable}."
            )
    head = ["config:"] if helm else [f"apiVersion: {API_VERSION}", "kind: NodeConfig"]
    return "\n".join([*head, *(f"  {line}" if helm else line for line in lines)])


def _compute(name: str, members: Sequence[DeviceState]) -> Iterator[str]:
    first = members[0]
    layer = first.device.attributes["linkLayer"]
    yield from _comment(f"The NICs for jobs. On this host: {_names(members)}.")
    yield f"- name: {name}"
    yield f"  match: {{role: {COMPUTE}, linkLayer: {layer}}}"
    if first.group and first.group.resource_name:
        yield f"  resourceName: {first.group.resource_name}"
    rates = [
        state.link.rate_gbps
        for state in members
        if state.link.active and not state.conditions.blocking
    ]
    if slowest := min(rates, default=0):
        yield "  # A slower link is withheld, even on a node where all are slow."
        yield f"  minRateGbps: {slowest:g}"


def _network(members: Sequence[DeviceState], netdevs: Netdevs) -> Iterator[str]:
    own = [netdevs.get(state.device.netdev) for state in members]
    addresses = [address for netdev in own if netdev and (address := host_subnet.primary(netdev))]
    subnets = phrases.name_some(list(dict.fromkeys(str(a.network) for a in addresses)), _NAMED)
    size = min((address.network.num_addresses for address in addresses), default=0)
    if len(addresses) < len(members):
        yield from _comment(
            "A RoCE pod needs an address, and not all of these NICs have one on the host to go "
            "by. Fill in a subnet that their switch ports carry."
        )
        yield "# network: {type: auto, subnet: 192.0.2.0/24, rangeStart: 192.0.2.128}"
    elif size < _ROOMY:
        yield from _comment(f"A pod takes the NIC with its address. {subnets} have no other.")
    else:
        size = min(size, 2**16)
        yield from _comment(
            "A pod takes the NIC with its address, unless the NIC is shared or the host uses it. "
            f"It then needs an address of its own in the NIC's subnet (here {subnets}), at one of "
            "these offsets. The nodes' addresses and gateways are left out. Check that no other "
            "machine uses the range."
        )
        offsets = f"rangeStart: {size // 2}, rangeEnd: {size - 2}"
        stays = any(
            cautions.why_never_moved(state.device, shared=False, role=state.role)
            for state in members
        )
        yield f"{'' if stays else '# '}network: {{type: auto, subnet: host, {offsets}}}"


def _separate_rails(members: Sequence[DeviceState], netdevs: Netdevs) -> Iterator[str]:
    """Offers a group for each subnet, if some of these NICs have no route to another's subnet.

    The groups are commented out, because they take the NICs from the name that pods use now.
    """
    rails: dict[_Subnet, list[DeviceState]] = defaultdict(list)
    reached: list[list[_Subnet]] = []
    for state in members:
        netdev = netdevs.get(state.device.netdev)
        if not (netdev and (address := host_subnet.primary(netdev))):
            return
        rails[address.network].append(state)
        routes = (ipaddress.ip_network(route.destination) for route in netdev.routes)
        advertised = [ipaddress.ip_network("::/0")] if netdev.router else []
        reached.append([address.network, *routes, *advertised])
    if all(any(_covers(each, rail) for each in own) for own in reached for rail in rails):
        return
    yield from _comment(
        "These rails have no route between them, so two pods that get one NIC each can talk only "
        "if both are on the same rail. To let pods name a rail, uncomment these groups. A pod "
        "that wants every NIC then asks for each name."
    )
    for n, rail in enumerate(rails.values()):
        names = ", ".join(json.dumps(state.device.netdev) for state in rail)
        yield f"# - name: rail{n}"
        yield f"#   match: {{role: {COMPUTE}, ifName: [{names}]}}"
        yield f"#   resourceName: nvidia.com/rail{n}"
        yield from (f"#   {line}" for line in _network(rail, netdevs) if not line.startswith("#"))


def _covers(route: _Subnet, subnet: _Subnet) -> bool:
    return route.prefixlen <= subnet.prefixlen and subnet.network_address in route


def _frontend(members: Sequence[DeviceState]) -> Iterator[str]:
    yield from _comment(
        f"Uplink, storage and spare ports. On this host: {_names(members)}. Only a claim for the "
        f"class rdma-{FRONTEND} or rdma gets one. Remove this group to keep them from every pod."
    )
    yield f"- name: {FRONTEND}"
    yield f"  match: {{role: {FRONTEND}}}"


def _names(members: Sequence[DeviceState]) -> str:
    return phrases.name_some([state.device.kernel_name for state in members], _NAMED)


def _comment(text: str) -> list[str]:
    visible = "".join(filter(str.isprintable, text))
    return textwrap.wrap(visible, 94, initial_indent="# ", subsequent_indent="# ")
