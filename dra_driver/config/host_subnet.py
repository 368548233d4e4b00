"""What `subnet: host` comes to on one netdev."""

import dataclasses
import ipaddress

from dra_driver.model import HOST_SUBNET, Error, Netdev, Network, Route

Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def resolve(network: Network, netdev: Netdev | None) -> Network:
    """Returns the network with the netdev's subnet, gateway and routes. Raises Error."""
    if network.subnet != HOST_SUBNET:
        return network
    if not netdev or not (address := primary(netdev)):
        where = f"VLAN {network.vlan} on it" if network.vlan else "its netdev"
        raise Error(
            f"its group uses the host's subnet, and {where} has no address on the host: give it "
            "one, or name a subnet"
        )
    subnet = address.network
    if not (bounded := within(network, address)):
        raise Error(
            f"offset {network.range_start} is outside {subnet}, which {netdev.name} has on the "
            "host: lower the group's rangeStart and rangeEnd, or use `type: move` with no subnet"
        )
    alike = [
        r for r in netdev.routes if ipaddress.ip_network(r.destination).version == subnet.version
    ]
    defaults = [route for route in alike if route.destination.endswith("/0")]
    others = [r for r in alike if r not in defaults and r.destination != str(subnet)]
    router = netdev.router if subnet.version == 6 else ""
    gateways = [*(r.gateway for r in defaults), router, *(r.gateway for r in others)]
    routes = [Route(destination=r.destination, gateway=r.gateway) for r in others]
    routes += [
        r for r in network.routes if ipaddress.ip_network(r.destination).version == subnet.version
    ]
    return dataclasses.replace(
        bounded, gateway=next(filter(None, gateways), ""), routes=tuple(dict.fromkeys(routes))
    )


def primary(netdev: Netdev) -> Interface | None:
    """Returns its first IPv4 address, or else its first IPv6 one, or else one of 169.254/16."""
    addresses = map(ipaddress.ip_interface, (*netdev.addresses, *netdev.leased))
    usable = (each for each in addresses if each.version == 4 or not each.ip.is_link_local)
    return min(usable, key=lambda each: (each.ip.is_link_local, each.version), default=None)


def within(network: Network, address: Interface) -> Network | None:
    """Turns the offsets into addresses of the subnet of `address`, unless that is too small."""
    subnet, start = address.network, int(network.range_start)
    if start >= subnet.num_addresses:
        return None
    end = min(int(network.range_end), subnet.num_addresses - 1)
    return dataclasses.replace(
        network, subnet=str(subnet), range_start=str(subnet[start]), range_end=str(subnet[end])
    )
