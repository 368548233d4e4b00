"""Reports and orders as the JSON of an RdmaNode, whose schema is api/rdma-node.schema.json.

The API server has checked the types. Text is cleaned here, since any node may have written it.
"""

from collections.abc import Mapping
from sys import intern
from typing import Any

from dra_driver.fabric.api import (
    OFF,
    Neighbour,
    Nic,
    PathStats,
    PathTest,
    PathTests,
    ProbeSpec,
    RdmaNodeStatus,
    State,
    StatsByPeer,
    Unreachable,
    plain,
)

Json = Mapping[str, Any]

# A reader takes a part with another version for an empty one, so it can never blame by mistake.
VERSION = 1
_MAX_TEXT = 320  # This holds a NIC's ID, or the reason why it is not probed.
_STATES = {state.value: state for state in State}


def write_status(status: RdmaNodeStatus) -> Json:
    tests = {
        name: {device: write_stats(stats_by_peer) for device, stats_by_peer in devices.items()}
        for name, devices in status.test_results.items()
    }
    nics = {device: _write_nic(nic) for device, nic in status.nics.items()}
    return {"version": VERSION, "probes": status.mode, "nics": nics, "surveys": tests}


def read_status(status: Json) -> RdmaNodeStatus:
    if status.get("version") != VERSION:
        return RdmaNodeStatus()
    tests = {
        name: {device: read_stats(stats_by_peer) for device, stats_by_peer in devices.items()}
        for name, devices in status.get("surveys", {}).items()
    }
    nics = {_text(device): _read_nic(nic) for device, nic in status.get("nics", {}).items()}
    return RdmaNodeStatus(_text(status.get("probes", OFF)), nics, tests)


def write_spec(spec: ProbeSpec) -> Json:
    return {
        "version": VERSION,
        "peers": spec.peers,
        "inquiries": write_tests(spec.confirmation_tests),
        "verdicts": {
            device: write_unreachable(finding) for device, finding in spec.unreachable.items()
        },
    }


def read_spec(spec: Json) -> ProbeSpec:
    probes = spec.get("probes", {})
    if probes.get("version") != VERSION:
        return ProbeSpec()
    return ProbeSpec(
        {intern(device): _peers(peers) for device, peers in probes.get("peers", {}).items()},
        read_tests(probes.get("inquiries", {})),
        {device: read_unreachable(each) for device, each in probes.get("verdicts", {}).items()},
    )


def write_tests(tests: PathTests) -> Json:
    return {
        name: {device: test._asdict() for device, test in devices.items()}
        for name, devices in tests.items()
    }


def read_tests(tests: Json) -> PathTests:
    return {
        name: {device: _read_test(test) for device, test in devices.items()}
        for name, devices in tests.items()
    }


def write_stats(stats_by_peer: StatsByPeer) -> Json:
    return {peer: stats._asdict() for peer, stats in stats_by_peer.items()}


def read_stats(stats_by_peer: Json) -> StatsByPeer:
    return {
        _text(peer): PathStats(*(stats.get(field, 0) for field in PathStats._fields))
        for peer, stats in stats_by_peer.items()
    }


def write_unreachable(finding: Unreachable) -> Json:
    fields = finding._asdict()
    return {"episode": fields.pop("outage_id"), **fields}


def read_unreachable(item: Json) -> Unreachable:
    witnesses = tuple(map(_text, item.get("witnesses", ())))
    return Unreachable(item.get("episode", ""), witnesses, bool(item.get("withhold")))


def read_neighbour(item: Json) -> Neighbour | None:
    identity, name, port = (intern(plain(item.get(key, ""))) for key in ("id", "name", "port"))
    uplinks = tuple(intern(plain(each)) for each in item.get("uplinks", ()))
    return Neighbour(identity, name, port, uplinks) if identity else None


def _write_nic(nic: Nic) -> Json:
    fields = nic._asdict() | {"neighbour": nic.neighbour and nic.neighbour._asdict()}
    fields["rdmaDevice"] = fields.pop("rdma_device")
    fields["episode"] = fields.pop("outage_id")
    fields["verdict"] = fields.pop("confirmed_outage_id")
    return {key: value for key, value in fields.items() if value}


def _read_nic(item: Json) -> Nic:
    paths = item.get("paths", {}).items()
    texts = ("rail", "network", "address", "unprobed", "episode", "verdict")
    rail, network, address, unprobed, outage_id, finding = (_text(item.get(k, "")) for k in texts)
    return Nic(
        rdma_device=_text(item.get("rdmaDevice", "")),
        rail=rail,
        neighbour=read_neighbour(item.get("neighbour", {})),
        down=bool(item.get("down")),
        network=network,
        address=address,
        unprobed=unprobed,
        paths={_text(peer): _STATES[state] for peer, state in paths if state in _STATES},
        outage_id=outage_id,
        confirmed_outage_id=finding,
    )


def _read_test(item: Json) -> PathTest:
    return PathTest(item.get("address", ""), _peers(item.get("peers", {})), item.get("rounds", 1))


def _peers(peers: Json) -> dict[str, str]:
    return {_text(peer): _text(address) for peer, address in peers.items()}


def _text(value: str) -> str:
    return intern(plain(value, _MAX_TEXT))
