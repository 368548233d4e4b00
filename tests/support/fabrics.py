"""Reports of made-up fabrics."""

from dra_driver.fabric.api import (
    ENFORCE,
    Neighbour,
    Nic,
    RdmaNodeStatus,
    State,
    all_nics,
    device_in,
    nic_id,
    node_of,
)
from dra_driver.fabric.probe import peers


def rails(blocks, per_block, count, *, probed=False, prefix="n", most=None):
    """A rail-optimised fabric: node `n4` is on port 5 of each leaf of the first block."""
    statuses = {}
    for number in range(most or blocks * per_block):
        block, place = divmod(number, per_block)
        nics = {}
        for rail in range(count):
            name = f"leaf-{block}-{rail}"
            end = Neighbour(f"id-{name}", name, str(place + 1), ("spine",))
            nics[f"nic{rail}"] = Nic(f"mlx5_{rail}", str(rail), end)
            if probed:
                address = f"{number * count + rail + 1},2,1,4096"
                nics[f"nic{rail}"] = nics[f"nic{rail}"]._replace(network="ib:a", address=address)
        statuses[f"{prefix}{number}"] = RdmaNodeStatus(ENFORCE, nics)
    for name, others in mesh(all_nics(statuses)).items():
        change(statuses, name, paths=dict.fromkeys(others, State.OK))
    return statuses


def mesh(nics):
    """Returns each NIC's peers in a cluster where every NIC with an address answers."""
    rings = peers.Mesh()
    for name, each in nics.items():
        rings.put(name, each, bool(each.address))
    return {name: found for name in nics if (found := rings.peers(name))}


def nic(statuses, name):
    return statuses[node_of(name)].nics[device_in(name)]


def change(statuses, name, **fields):
    status = statuses[node_of(name)]
    nics = {**status.nics, device_in(name): nic(statuses, name)._replace(**fields)}
    statuses[node_of(name)] = status._replace(nics=nics)


def swap(statuses, one, other):
    ends = nic(statuses, one).neighbour, nic(statuses, other).neighbour
    change(statuses, one, neighbour=ends[1])
    change(statuses, other, neighbour=ends[0])


def set_path(statuses, one, other, state, *, both=True):
    change(statuses, one, paths={**nic(statuses, one).paths, other: state})
    if both:
        set_path(statuses, other, one, state, both=False)


def cut_off(statuses, name):
    for peer in nic(statuses, name).paths:
        set_path(statuses, name, peer, State.LOST)
    change(statuses, name, outage_id="e1")


def on_leaf(statuses, leaf):
    return [
        nic_id(node, device)
        for node, status in statuses.items()
        for device, each in status.nics.items()
        if each.neighbour.name == leaf
    ]


def set_paths(statuses, state, chosen):
    """Sets each path for which `chosen(one, other)` is true."""
    for name, each in all_nics(statuses).items():
        for peer in each.paths:
            if name < peer and chosen(name, peer):
                set_path(statuses, name, peer, state)


def without_leaves(statuses):
    """Returns the same fabric as nodes report it where switches do not announce themselves."""
    hidden = dict(statuses)
    for name in all_nics(statuses):
        change(hidden, name, neighbour=None)
    return hidden


def add_pod(statuses, name, host, paths=()):
    """Gives a pod the IP address `host` on that NIC."""
    status, own = statuses[node_of(name)], nic(statuses, name)
    pod = Nic(rail=own.rail, network="10.9.0.0/16", address=f"{host},2,1,4096", paths=dict(paths))
    pods = {**status.pod_nics, f"{device_in(name)}@pod": pod}
    statuses[node_of(name)] = status._replace(pod_nics=pods)
