"""The resource names that `config init` offers for rails that cannot reach each other."""

import re

import pytest

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.config import native, proposal
from dra_driver.host.discovery import Host
from dra_driver.model import HostRoute, Netdev
from tests.support import hosts
from tests.unit.config.test_config import parse


@pytest.mark.parametrize(
    ("form", "route", "separate"),
    [
        ("10.0.{}.5/24", "192.0.2.0/24", True),
        ("10.0.{}.5/24", "::/0", True),
        ("10.0.{}.5/24", "10.0.0.0/16", False),
        ("10.0.{}.5/16", "192.0.2.0/24", False),
    ],
)
def test_each_rail_is_offered_a_name_unless_the_rails_reach_each_other(tree, form, route, separate):
    hosts.add_rails(tree, 2, **hosts.ETHERNET)
    routes = (HostRoute(destination=route),)
    netdevs = {
        f"rail{n}": Netdev(name="r", addresses=(form.format(n),), routes=routes) for n in (0, 1)
    }

    def names(text):
        return [state.group.resource_name for state in scan_once(Host(tree.root), parse(text))]

    text = proposal.propose(scan_once(Host(tree.root), native.DEFAULT), netdevs)
    assert names(text) == ["nvidia.com/rdma0"] * 2
    uncommented = re.sub(r"(?m)^  # (?=- |  )", "  ", text)
    own = ["nvidia.com/rail0", "nvidia.com/rail1"]
    assert names(uncommented) == (own if separate else names(text))
