"""A group's nodeSelector and network, and what `subnet: host` comes to."""

import jsonschema
import pytest
import yaml

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.config import cautions, host_subnet, native, node_selector, proposal
from dra_driver.demo import samples
from dra_driver.host.discovery import Host
from dra_driver.model import Error, HostRoute, Netdev, Network, Route
from tests.support import hosts
from tests.support.hosts import add_rails, look
from tests.unit.config.test_config import HEAD, parse, problems

RAILS = f"""{HEAD}groups:
  - name: rails
    nodeSelector: {{topology.kubernetes.io/zone: a, rack: 7}}
    trafficClass: 106
    network: {{type: macvlan, subnet: host, rangeStart: 128, rangeEnd: 250, vlan: 100}}
  - name: rest
"""
HOST = Network(type="macvlan", subnet="host", range_start="128", range_end="250")


def test_every_key_is_read_and_fits_the_json_schema():
    config = parse(RAILS)
    group = config.groups[0]
    assert group.node_selector == {"topology.kubernetes.io/zone": "a", "rack": "7"}
    assert group.traffic_class == 106
    assert (group.network.range_start, group.network.vlan, config.warnings) == ("128", 100, ())
    jsonschema.validate(yaml.safe_load(RAILS), native.SCHEMA.json_schema())


@pytest.mark.parametrize("pkey", ["0x8012", '"0x0012"', "32786"])
def test_a_pkey_is_read_as_people_and_helm_write_it(pkey):
    config = parse(f"{HEAD}groups: [{{name: a, network: {{type: ipoib, pkey: {pkey}}}}}]")
    assert config.groups[0].network.pkey == 0x12


@pytest.mark.parametrize(
    ("network", "said"),
    [
        ("type: macvlan, subnet: host, rangeStart: 9", "rangeEnd: must be an offset"),
        ("type: move, subnet: host, rangeStart: 10.0.0.9, rangeEnd: 9", "rangeStart: must be an"),
        ("type: move, subnet: host, rangeStart: 9, rangeEnd: 8", "Swap them"),
        ("type: move, subnet: host, rangeStart: 8, rangeEnd: 9, gateway: 10.0.0.1", "Remove it"),
        ("type: move, subnet: 10.0.0.0/24, rangeStart: 9", "needs `subnet: host`"),
        ("type: move, subnet: hots, rangeStart: 9", "or host, found hots"),
        ("type: move, vlan: 5", "vlan: is for macvlan and ipvlan"),
        ("type: macvlan, vlan: 4095", "from 1 to 4094"),
        ("type: macvlan, pkey: 0x12", "pkey: is for type ipoib"),
        ("type: ipoib, pkey: 0x8000", "a partition key"),
        ("type: ipoib, pkey: 8012", 'Write "0x8012", or "0x1f4c"'),
        ("type: macvlan, subnet: 239.1.0.0/24", "multicast"),
        ("type: macvlan, subnet: 127.0.0.0/24", "loopback"),
    ],
)
def test_a_bad_network_gets_one_message(network, said):
    (problem,) = problems(f"{HEAD}groups: [{{name: a, network: {{{network}}}}}]")
    assert said in problem


@pytest.mark.parametrize(
    ("node", "group"),
    [
        ({"topology.kubernetes.io/zone": "a", "rack": "7", "x": ""}, "rails"),
        ({"rack": "7"}, "rest"),
    ],
)
def test_a_group_matches_only_on_its_nodes(tree, node, group):
    hosts.add_rails(tree, 1, **hosts.ETHERNET)
    (state,) = scan_once(Host(tree.root), node_selector.with_labels(parse(RAILS), node))
    assert (state.offered, state.group.name) == (True, group)


def test_a_nic_is_not_offered_on_a_guess_at_the_labels(tree):
    hosts.add_rails(tree, 1, **hosts.ETHERNET)
    (state,) = scan_once(Host(tree.root), parse(RAILS))
    assert "labels are not known" in state.unavailable_reason


def test_the_hosts_default_route_is_only_the_gateway():
    routes = (
        HostRoute(destination="10.1.2.0/24", table=100),
        HostRoute(destination="10.0.0.0/8", gateway="10.1.2.253"),
        HostRoute(destination="0.0.0.0/0", gateway="10.1.2.254", table=100),
        HostRoute(destination="fd00::/8", gateway="fe80::1"),
    )
    netdev = Netdev(
        name="r", addresses=("fd01::5/64", "169.254.0.5/16", "10.1.2.5/24"), routes=routes
    )
    assert host_subnet.resolve(HOST, netdev) == Network(
        type="macvlan",
        subnet="10.1.2.0/24",
        range_start="10.1.2.128",
        range_end="10.1.2.250",
        gateway="10.1.2.254",
        routes=(Route(destination="10.0.0.0/8", gateway="10.1.2.253"),),
    )


def test_an_advertised_subnet_serves_too():
    found = host_subnet.resolve(HOST, Netdev(name="r", leased=("fd01::5/64",), router="fe80::1"))
    assert (found.range_start, found.gateway) == ("fd01::80", "fe80::1")


@pytest.mark.parametrize(
    ("addresses", "said"),
    [((), "has no address"), (("10.1.2.0/31",), "128 is outside 10.1.2.0/31")],
)
def test_a_host_without_room_says_so(addresses, said):
    with pytest.raises(Error, match=said):
        host_subnet.resolve(HOST, Netdev(name="r", addresses=addresses))


@pytest.mark.parametrize(
    ("form", "network"),
    [
        ("10.0.{}.5/24", "subnet: host, rangeStart: 128, rangeEnd: 254"),
        ("169.254.{}.5/16", "subnet: host, rangeStart: 32768"),
        ("10.0.{}.0/31", "A pod takes the NIC with its address"),
        ("", "subnet: 192.0.2.0/24"),
    ],
)
def test_config_init_proposes_a_network_from_the_hosts_addresses(tree, form, network):
    hosts.add_rails(tree, 2, **hosts.ETHERNET)
    netdevs = {f"rail{n}": Netdev(name="r", addresses=(form.format(n),)) for n in (0, 1) if form}
    text = proposal.propose(scan_once(Host(tree.root), native.DEFAULT), netdevs)
    assert network in text
    for each in (text, text.replace("# network:", "network:")):
        group = parse(each).groups[0]
        assert (group.network, group.auto_network.type) == (None, "macvlan")


@pytest.mark.parametrize(
    ("network", "auto"), [({}, True), ({"type": "auto"}, True), ({"type": "none"}, False)]
)
def test_auto_is_the_default_and_needs_no_nri(tree, network, auto):
    add_rails(tree, 1)
    [state] = look(tree, {"name": "all"} | ({"network": network} if network else {})).values()
    assert (bool(state.group.auto_network), state.group.nri_need()) == (auto, "")


def test_limits_are_accepted_with_a_warning_and_change_nothing():
    plain = f"{HEAD}groups:\n  - name: all\n"
    text = plain + "    limits: {handles: 16, objects: 4096}\n"
    assert parse(text).groups == parse(plain).groups
    [message] = parse(text).warnings
    assert message.startswith("groups[0].limits: has no effect")
    assert "reboot" in message
    jsonschema.validate(yaml.safe_load(text), native.SCHEMA.json_schema())


@pytest.mark.parametrize("sample", ["dgx-h100-roce", "mi300x"])
def test_a_samples_gid_table_has_room_for_pods(tmp_path, sample):
    group = "{name: a, shares: 8, match: {linkLayer: Ethernet}, network: {type: macvlan}}"
    host = Host(samples.build(sample, tmp_path).root)
    states = [each for each in scan_once(host, parse(f"{HEAD}groups: [{group}]")) if each.offered]
    assert states
    assert not [said for state in states for said in cautions.of(state)]
