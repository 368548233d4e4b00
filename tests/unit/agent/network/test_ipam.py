import ipaddress
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.agent.network.ipam import Range
from dra_driver.kube import reservations
from dra_driver.model import Network, Ref, Route


def walk(subnet, **fields):
    return Range(Network(type="macvlan", subnet=subnet, **fields)).walk()


@pytest.mark.parametrize(
    ("subnet", "fields", "expected"),
    [
        ("10.0.0.0/30", {}, ["10.0.0.1", "10.0.0.2"]),
        ("10.0.0.0/31", {}, ["10.0.0.0", "10.0.0.1"]),
        ("10.0.0.7/32", {}, ["10.0.0.7"]),
        ("fd00::/126", {}, ["fd00::1", "fd00::2", "fd00::3"]),
        ("10.0.0.0/30", {"gateway": "10.0.0.1"}, ["10.0.0.2"]),
        ("10.0.0.0/30", {"routes": (Route(destination="::/0", gateway="10.0.0.2"),)}, ["10.0.0.1"]),
        ("10.0.0.0/24", {"range_start": "10.0.0.254", "range_end": "10.0.0.255"}, ["10.0.0.254"]),
        ("10.0.0.0/24", {"range_start": "10.0.0.0", "range_end": "10.0.0.1"}, ["10.0.0.1"]),
        ("10.0.0.0/24", {"range_start": "10.0.0.255"}, []),
    ],
)
def test_each_usable_address_comes_once(subnet, fields, expected):
    assert sorted(walk(subnet, **fields)) == expected


def test_a_huge_subnet_is_never_enumerated():
    found = set(itertools.islice(walk("fd00::/48"), 5))
    assert len(found) == 5
    assert all(ipaddress.ip_address(each) in ipaddress.ip_network("fd00::/48") for each in found)


@settings(derandomize=True, deadline=None, database=None)
@given(st.from_regex(r"[a-z0-9]([-a-z0-9.]{0,200}[a-z0-9])?", fullmatch=True), st.booleans())
def test_a_reservation_survives_any_node_name(node, by_claim):
    holder = Ref(uid="u", namespace="team", name="job")
    sent = reservations.Reservation(
        address="fd00::1", node=node, holder=holder, by_claim=by_claim, uid="object"
    )
    manifest = sent.manifest(f"unit-{node}", "::/64")
    manifest["metadata"]["uid"] = "object"
    assert reservations.Reservation.read(manifest) == sent
    for value in manifest["metadata"]["labels"].values():
        assert len(value) <= 63 and value[0].isalnum() and value[-1].isalnum()
