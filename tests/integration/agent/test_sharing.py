"""`shares` above 1, through both APIs."""

import grpc
import pytest

from dra_driver.model import device_of
from tests.support.node import IB0, IB_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays


def share(node, shares):
    group = {
        "name": "ib",
        "match": {"ifName": "ib0"},
        "shares": shares,
        "resourceName": IB_RESOURCE,
    }
    node.configure(node_config(group))


def published_shares(node):
    if not node.cluster.alpha:
        return len(node.devices())
    return sum(
        int(d.get("capacity", {"shares": {"value": 1}})["shares"]["value"])
        for d in node.devices().values()
    )


def test_the_cap_holds_across_both_apis(any_node):
    node = any_node
    share(node, 3)
    node.start()
    assert list(node.devices()) == (
        [IB0] if node.cluster.alpha else [f"{IB0}-s{n}" for n in range(3)]
    )

    node.kubelet.allocate(IB_RESOURCE, [f"{IB0}-s2"], node.running_pod(IB_RESOURCE))
    becomes(lambda: published_shares(node), 2)
    pods = [node.submit() for _ in range(2)]
    claims = [node.scheduled(pod) for pod in pods]
    for claim in claims:
        (device,) = node.prepare(claim).devices
        assert device_of(device.device_name) == IB0
        assert bool(device.share_id) == node.cluster.alpha
    node.wait_unschedulable(extra := node.submit())
    node.delete_pod(extra)
    becomes(lambda: node.healthy_units(IB_RESOURCE), {f"{IB0}-s2"})

    with pytest.raises(grpc.RpcError, match="has 3 of 3 shares held"):
        node.kubelet.allocate(IB_RESOURCE, [f"{IB0}-s0"])
    assert "has 3 of 3 shares held" in node.prepare(node.claim(f"{IB0}-s2")).error
    node.delete_pod(pods[0])
    node.unprepare(claims[0])
    becomes(lambda: len(node.healthy_units(IB_RESOURCE)), 2)


def test_one_who_was_granted_a_nic_alone_keeps_it_alone_when_sharing_is_turned_on(node):
    share(node, 1)
    node.start()
    claim = node.claim(IB0)
    node.container(claim)
    share(node, 4)
    becomes(lambda: len(node.kubelet.units[IB_RESOURCE]), 4)
    assert node.healthy_units(IB_RESOURCE) == set()
    becomes(node.devices, {})
    node.unprepare(claim)
    becomes(lambda: published_shares(node), 4)


def test_a_thousand_shares_are_written_once(alpha_node):
    share(alpha_node, 1000)
    alpha_node.start()
    eventually(alpha_node.devices)
    alpha_node.agent.stop()
    alpha_node.start()
    stays(lambda: len(alpha_node.proxy.writes("resourceslices")), 1, seconds=1)
