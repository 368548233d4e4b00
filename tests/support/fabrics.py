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
    reports = {}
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
        reports[f"{prefix}{number}"] = RdmaNodeStatus(ENFORCE, nics)
    for name, others in peers.mesh(all_nics(reports)).items():
        change(reports, name, paths=dict.fromkeys(others, State.OK))
    return reports


def nic(reports, name):
    return reports[node_of(name)].nics[device_in(name)]


def change(reports, name, **fields):
    report = reports[node_of(name)]
    nics = {**report.nics, device_in(name): nic(reports, name)._replace(**fields)}
    reports[node_of(name)] = report._replace(nics=nics)


def swap(reports, one, other):
    ends = nic(reports, one).neighbour, nic(reports, other).neighbour
    change(reports, one, neighbour=ends[1])
    change(reports, other, neighbour=ends[0])


def set_path(reports, one, other, state, *, both=True):
    change(reports, one, paths={**nic(reports, one).paths, other: state})
    if both:
        set_path(reports, other, one, state, both=False)


def cut_off(reports, name):
    for peer in nic(reports, name).paths:
        set_path(reports, name, peer, State.LOST)
    change(reports, name, episode="e1")


def on_leaf(reports, leaf):
    return [
        nic_id(node, device)
        for node, report in reports.items()
        for device, each in report.nics.items()
        if each.neighbour.name == leaf
    ]
