"""All that the kernel forgets of a netdev in a move. Each function acts in the caller's namespace.

The addresses, routes, neighbours and sysctls are saved, given to the pod, and restored on the host.
"""

import contextlib
import ipaddress
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dra_driver.host.net import addresses, neighbours, raw_rtnetlink, routes, rules, sysctls
from dra_driver.host.net.addresses import Address, Ip
from dra_driver.host.net.routes import Route
from dra_driver.model import IpConfig, SavedRoute
from dra_driver.runtime.exhaustion import raise_if_ours

log = logging.getLogger(__name__)

_MAX_METRIC = 2**32 - 1


def save(name: str, index: int, away: Sequence[IpConfig] = ()) -> IpConfig:
    """`away` has the netdevs that are in pods, whose hops the host's multipath routes now lack."""
    own = [each for each in addresses.read(index) if each.repeatable]
    shared = [Route.from_saved(r) for each in away for r in each.routes if len(r.hops) > 1]
    every, saved, tables = routes.read(), [], set()
    for route in every:
        # IPv6 makes its own local and multicast routes, and their order means nothing.
        automatic = route.destination.version == 6 and route.protocol == routes.KERNEL
        if route.uses(name) and (route.unicast or not automatic):
            rivals = [each for each in every if each.key == route.key]
            whole = next((each for each in shared if each.shares_a_hop_with(route)), None)
            known = routes.paths(route.hops) <= routes.paths(whole.hops if whole else ())
            kept = whole if whole and known else route
            first = len(rivals) > 1 and rivals[0] is route
            saved.append(SavedRoute(message=bytes(kept.message).hex(), hops=kept.hops, first=first))
            tables.add(route.table)
    settings, defaults = sysctls.read(name), sysctls.defaults()
    return IpConfig(
        index=index,
        saved_at=time.time(),
        addresses=tuple(bytes(each.message).hex() for each in addresses.in_order_of_adding(own)),
        routes=tuple(sorted(saved, key=lambda each: not Route.from_saved(each).direct)),
        rules=tuple(bytes(rule).hex() for rule in rules.leading_to(tables, name, own)),
        neighbours=tuple(neighbours.read(index)),
        sysctls=settings,
        tuned=tuple(key for key, value in settings.items() if defaults.get(key) != value),
    )


def keep_other_hops(config: IpConfig, name: str) -> None:
    """IPv4 deletes a whole multipath route when one of its netdevs leaves, so this adds it back."""
    for route in map(Route.from_saved, config.routes):
        if len(route.hops) > 1 and route.destination.version == 4:
            with _logged(name, f"route to {route.destination}"):
                _merge(route, without=name)


def restore(config: IpConfig, name: str, index: int) -> None:
    """Call it once the netdev has its name, and is up if it is to be."""
    elapsed = max(0, round(time.time() - config.saved_at))
    if refused := sysctls.write(name, config.sysctls):
        log.warning("cannot restore %s's sysctls %s", name, ", ".join(refused))
    for address in map(Address.from_hex, config.addresses):
        with _logged(name, f"address {address}"):
            addresses.restore(address, index, elapsed)
    for entry in config.neighbours:
        with _logged(name, "neighbour entry"):
            neighbours.add(entry, index)
    for saved in config.routes:
        route = Route.from_saved(saved).aged(elapsed)
        # The kernel asks the router again at link-up, and could not renew a copy of its route.
        if route.protocol != routes.ADVERTISED:
            with _logged(name, f"route to {route.destination}"):
                _restore_route(route, first=saved.first)
    # An address brings a route to its subnet, which the host may have deleted.
    keys = {Route.from_saved(saved).key for saved in config.routes}
    for route in routes.read():
        made = route.uses(name) and route.unicast and route.protocol == routes.KERNEL
        if made and route.key not in keys and not _is_automatic(route):
            with _logged(name, f"routes around {route.destination}"):
                routes.delete(route)


def pod_sysctls(config: IpConfig) -> dict[str, str]:
    """A pod gets what was set for this netdev alone, but does not become a router."""
    return {key: config.sysctls[key] for key in config.tuned if not key.endswith("forwarding")}


def carry_addresses(config: IpConfig, index: int) -> None:
    for address in map(Address.from_hex, config.addresses):
        addresses.carry(address, index)


def carry_neighbours(config: IpConfig, index: int) -> None:
    for entry in config.neighbours:
        neighbours.add(entry, index)


def carry_routes(config: IpConfig, host_name: str, name: str, table: int) -> None:
    """Gives a pod the host's routes through the netdev, which is `name` there.

    They go in the netdev's own `table`, in the main table, and in those that its rules choose.
    A route that covers the cluster's own addresses, as 10.0.0.0/8 may, would cut the pod off from
    its Services. So it serves only what the pod sends from the netdev or its addresses.
    """
    cluster = _cluster_addresses(name)
    carried = [rule for rule in map(rules.from_hex, config.rules) if not rules.takes(rule, cluster)]
    ruled, placed = set(map(rules.table, carried)), set()
    own = [route for route in map(Route.from_saved, config.routes) if route.unicast]
    for whole in sorted(own, key=lambda each: (not each.direct, each.table != routes.MAIN_TABLE)):
        if _is_automatic(whole):
            continue
        hops = tuple(replace(hop, netdev=name) for hop in whole.through(host_name).hops)
        route = replace(whole.lasting(), hops=hops)
        # With one hop left of several, a shared table would send another NIC's packets here.
        if route.table in ruled and len(hops) == len(whole.hops):
            routes.add(route)
        if (copy := route.placed(table, route.metric)).key in placed:
            continue
        placed.add(copy.key)
        routes.add(copy)
        if route.protocol == routes.KERNEL and route.table == routes.MAIN_TABLE:
            routes.add(route)
        elif _leaves_the_cluster_alone(route, cluster):
            routes.add(route.placed(routes.MAIN_TABLE, min(table + route.metric, _MAX_METRIC)))
    for rule in carried:
        rules.carry(rule, name)


def _cluster_addresses(name: str) -> list[Ip]:
    """Returns the pod's addresses on its primary network, and that of one Service."""
    main = (route for route in routes.read() if route.table == routes.MAIN_TABLE)
    defaults = (route for route in main if route.unicast and not route.destination.prefixlen)
    primary = {hop.netdev for route in defaults for hop in route.hops} - {name}
    indexes = [link.ifindex for link in raw_rtnetlink.links() if link.name in primary]
    found = [each.ip for index in indexes for each in addresses.read(index) if each.routable]
    with contextlib.suppress(ValueError):  # The kubelet sets this in the agent's own pod.
        found.append(ipaddress.ip_address(os.environ.get("KUBERNETES_SERVICE_HOST", "")))
    return found


def _leaves_the_cluster_alone(route: Route, cluster: Sequence[Ip]) -> bool:
    if not route.destination.prefixlen:
        # Its metric keeps the pod's own IPv4 default route ahead, but not an IPv6 one with 1024.
        return route.destination.version == 4
    return not any(address in route.destination for address in cluster)


def _restore_route(route: Route, *, first: bool) -> None:
    if len(route.hops) > 1:
        _merge(route)
        return
    routes.add(route)
    if first and route.destination.version == 4:  # Of equal routes, the first takes all traffic.
        routes.delete(route.without_source())
        routes.add(route, raw_rtnetlink.PREPEND)


def _merge(route: Route, without: str = "") -> None:
    """Makes a multipath route of the hops whose netdevs are here, and of any added meanwhile."""
    here = {link.name for link in raw_rtnetlink.links() if link.up} - {without}
    hops = [hop for hop in route.hops if hop.netdev in here]
    now = next((each for each in routes.read() if each.shares_a_hop_with(route)), None)
    hops += [h for h in (now.hops if now else ()) if not routes.paths([h]) & routes.paths(hops)]
    if hops:
        how = raw_rtnetlink.REPLACE if now else raw_rtnetlink.APPEND
        routes.add(replace(route, hops=tuple(hops)), how)


def _is_automatic(route: Route) -> bool:
    return str(route.destination) == "fe80::/64" and route.protocol == routes.KERNEL


@contextlib.contextmanager
def _logged(name: str, what: str) -> Iterator[None]:
    """The host may have changed meanwhile, which must not block the pod's removal."""
    try:
        yield
    except OSError as error:
        raise_if_ours(error)
        log.warning("cannot restore %s's %s: %s", name, what, error)
