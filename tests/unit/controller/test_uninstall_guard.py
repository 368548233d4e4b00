"""Which holders make `helm uninstall` refuse."""

import threading
from unittest import mock

import pytest

from dra_driver.controller.cache import nodes
from dra_driver.controller.reconcilers.uninstall_guard import UninstallGuard

HOLDER = {"unit": "nic", "resourceName": "nvidia.com/rdma0", "pods": ["ml/trainer"]}


@pytest.mark.parametrize(
    ("attributes", "shares", "holders", "refuses"),
    [
        ({"linkLayer": "Ethernet"}, 1, [HOLDER], True),
        ({"linkLayer": "Ethernet"}, 1, [], False),
        ({"linkLayer": "Ethernet"}, 2, [HOLDER], False),
        ({"linkLayer": "Ethernet", "simulated": True}, 1, [HOLDER], False),
        ({"linkLayer": "InfiniBand"}, 1, [HOLDER], False),
    ],
)
def test_an_extended_resource_that_may_have_the_hosts_netdev(attributes, shares, holders, refuses):
    entry = {"name": "nic", "reason": "Held", "message": "", "forClaims": True}
    entry |= {"attributes": attributes, "shares": shares, "holders": holders}
    client, cache, stop = mock.Mock(), mock.Mock(), mock.Mock(threading.Event)
    client.find.return_value = None
    cache.claims.items.return_value = {}
    cache.slices.items.return_value = {("", "slice"): nodes.from_entries("node", [entry])}
    stop.wait.side_effect = [False, True]
    with mock.patch("dra_driver.kube.leases.owned_by_account", return_value={}):
        UninstallGuard(client, cache, "ns").run(stop)
    assert client.create.called == refuses
