"""Shorthand for synthetic hosts, and for what one look at them shows."""

import json

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.config import loader, native
from dra_driver.demo.hosts import link, write
from dra_driver.host.discovery import Host
from tests.support.node import node_config

ETHERNET = {"link_layer": "Ethernet"}


def config(*groups):
    return loader.parse(json.dumps(node_config(*groups)).encode(), "test")


def look(tree, *groups):
    """Each offer by its kernel name."""
    states = scan_once(Host(tree.root), config(*groups) if groups else native.DEFAULT)
    return {state.device.kernel_name: state for state in states}


def reasons(states):
    return {
        name: state.conditions.blocking.reason
        for name, state in states.items()
        if state.conditions.blocking
    }


def frontend(states):
    return {name for name, state in states.items() if state.role == "frontend"}


def add_rails(tree, count=8, first=0x20, **options):
    """Single-port cards called rail0, rail1 and so on, with netdevs of the same names."""
    return [
        tree.add_nic(f"rail{n}", f"0000:{first + n:02x}:00.0", netdev=f"rail{n}", **options)
        for n in range(count)
    ]


def add_card(tree, name, bus, states=("ACTIVE", "ACTIVE"), **options):
    """A dual-port card, whose devices and netdevs are called name0 and name1."""
    options = {"device": "101d", "rate": 100, **ETHERNET, **options}
    return [
        tree.add_nic(f"{name}{n}", f"0000:{bus}:00.{n}", netdev=f"{name}{n}", state=s, **options)
        for n, s in enumerate(states)
    ]


def add_vf(tree, name, address, physical, **options):
    nic = tree.add_nic(name, address, netdev=name, **options)
    link(nic.parent / "physfn", physical.parent)
    return nic


def add_bond(tree, number, bus):
    """A hardware bond of two 200 Gb/s ports. Returns a function that sets its second member."""
    name, members = f"bond{number}", [f"e{number}p0", f"e{number}p1"]
    files = {"ports/1/gid_attrs/ndevs/0": name}
    nic = tree.add_nic(f"mlx5_bond_{number}", f"0000:{bus}:00.0", rate=200, files=files, **ETHERNET)
    bond = tree.add_netdev(name, **{"bonding/slaves": " ".join(members), "speed": 400000})
    for member, parent in zip(members, (nic.parent, None), strict=True):
        link(tree.add_netdev(member, parent, **{"bonding_slave/mii_status": "up"}) / "master", bond)

    def set_member(status):
        write(tree.sys / "class/net" / members[1], {"bonding_slave/mii_status": status})
        write(bond, {"speed": 400000 if status == "up" else 200000})

    return set_member


def add_planes(tree, parent, states=("ACTIVE",) * 4):
    """The management-only sub-device of a ConnectX-8."""
    planes = tree.add_nic("smi0", parent.parent, ports=len(states), uverbs=40)
    (tree.sys / "class/infiniband_verbs/uverbs40").unlink()
    (tree.root / "dev/infiniband/uverbs40").unlink()
    (parent.parent / "infiniband_verbs/uverbs40/ibdev").unlink()
    for port, state in enumerate(states, 1):
        # The kernel gives each plane the state of the whole port, so only its rate shows a fault.
        planes.set_rate(200 if state == "ACTIVE" else 2.5, port)
    return planes


def reload_driver(tree, numbers, names=None):
    """Removes the NICs in `numbers`, and adds them again with those uverbs numbers."""
    old = {name: tree.nics.pop(name) for name in numbers}
    shapes = {
        name: {
            "netdev": next((path.name for path in nic.parent.glob("net/*")), ""),
            "link_layer": (nic.directory / "ports/1/link_layer").read_text().strip(),
            "rate": float((nic.directory / "ports/1/rate").read_text().split()[0]),
        }
        for name, nic in old.items()
    }
    for nic in old.values():
        nic.remove()
    for name, number in numbers.items():
        tree.add_nic((names or {}).get(name, name), old[name].parent, uverbs=number, **shapes[name])


def add_virtual_functions(tree, cards=8, each=128):
    """Cards called pf0, pf1 and so on, whose VFs are pf0v0, pf0v1 and so on."""
    for card in range(cards):
        root = f"pci0000:{card:02x}/0000:{card:02x}:01.0"
        bus = 0x40 + 2 * card
        physical = tree.add_nic(f"pf{card}", f"{root}/0000:{bus:02x}:00.0", netdev=f"pf{card}")
        for n in range(each):
            address = f"{root}/0000:{bus + 1:02x}:{n // 8:02x}.{n % 8}"
            add_vf(tree, f"pf{card}v{n}", address, physical)


def firmware_commands(path):
    """What one read costs on mlx5 InfiniBand. A port's own files each call ib_query_port."""
    if path.endswith(("/state", "/phys_state", "/rate", "/lid", "/sm_lid")):
        return 5
    return int(any(part in path for part in ("/pkeys/", "/gids/", "/counters/", "/hw_counters/")))
