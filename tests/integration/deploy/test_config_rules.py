"""Helm refuses the configs that an agent would refuse, at the same key, and no others."""

import json
import re

import pytest

from dra_driver.config import loader
from dra_driver.config.document import ConfigError
from tests.support import chart
from tests.support.node import node_config

HOST = {"subnet": "host", "rangeStart": 0, "rangeEnd": 200}
V4, V6 = {"subnet": "10.1.0.0/23"}, {"subnet": "fd00:1::/64"}


def net(base=None, **fields):
    return {"network": {"type": "macvlan", **(base or {}), **fields}}


GOOD = [
    {"dra": False, "resourceName": "example.com/a"},
    net(),
    net(type="move") | {"shares": 1},
    net(type="ipoib", pkey="0x8012"),
    net(HOST, vlan=7, routes="10.0.0.0/8"),
    net(HOST, rangeStart=9, rangeEnd=2_000_000),
    net(V4, rangeStart="10.1.0.9", rangeEnd="10.1.1.10", gateway="10.1.0.1"),
    net(V4, routes=["0.0.0.0/0", {"destination": "10.9.0.0/16", "gateway": "10.1.1.1"}]),
    net(V4, routes={"destination": "10.9.0.1/32"}),
    net(V6, rangeStart="FD00:1::9", rangeEnd="fd00:1:0:0:0:0:0:a", routes=["::/0"]),
    net(V6, gateway="fd00:1::10.0.0.1"),
    net(V6, gateway="fe80::1", routes=[{"destination": "fd09::/64", "gateway": "FE80::2"}]),
    net(type="ipoib", pkey=0x8012),
    net(type="ipoib", pkey="0x1f4c"),
    net(subnet="240.0.0.0/24"),
]
BAD = [
    {"name": "first"},
    {"dra": False},
    {"resourceName": "kubernetes.io/rdma"},
    {"attributes": {"rdmaDevice": "mine"}},
    {"match": {"vendorID": "mellanox"}},
    {"match": {"ifName": "ib0 "}},
    net(type="move") | {"shares": 2},
    net(type="ipoib", vlan=7),
    net(pkey=18),
    net(subnet="host"),
    net(HOST, rangeEnd="10.1.0.9"),
    net(HOST, rangeStart=1000),
    net(HOST, gateway="10.1.0.1"),
    net(HOST, routes=[{"destination": "10.9.0.0/16", "gateway": "10.1.0.1"}]),
    net(V4, rangeStart=5),
    net(gateway="10.1.0.1"),
    net(subnet="10.1.1.0/23"),
    net(subnet="10.1.0.0/33"),
    net(subnet="10.256.0.0/16"),
    net(V4, gateway="10.1.2.1"),
    net(V4, gateway="router"),
    net(V4, rangeStart="10.1.0.10", rangeEnd="10.1.0.9"),
    net(V4, routes=["fd00::/8"]),
    net(V4, routes=["10.9.0.1/16"]),
    net(V6, rangeStart="fd00:2::1"),
    net(subnet="fd00:1::1/64"),
    net(subnet="224.1.0.0/24"),
    net(subnet="127.0.0.0/24"),
    net(subnet="0.0.0.0/0"),
    net(subnet="ff02::/64"),
    net(subnet="::/64"),
    net(type="ipoib", pkey=8012),
    net(type="ipoib", pkey=0x8000),
    net(type="ipoib", pkey="0x0"),
    net(V4, gateway="fe80::1"),
    net(V6, gateway="fe80::1%eth0"),
    net(V6, rangeStart="fe80::1"),
]


def test_helm_accepts_what_the_agent_accepts():
    groups = [{"name": f"g{n}"} | group for n, group in enumerate(GOOD)]
    documents = chart.render({"config": {"groups": groups}})
    (text,) = (each["data"]["config.yaml"] for each in documents if each["kind"] == "ConfigMap")
    assert len(loader.parse(text.encode(), "the chart").groups) == len(GOOD)


@pytest.mark.parametrize("group", BAD, ids=json.dumps)
def test_helm_refuses_what_the_agent_refuses(group):
    groups = [{"name": "first"}, {"name": "second"} | group]
    with pytest.raises(ConfigError) as refusal:
        loader.parse(json.dumps(node_config(*groups)).encode(), "the test")
    path = refusal.value.problems[0].partition(":")[0]
    key = re.escape(path.rpartition(".")[2])
    with pytest.raises(chart.RenderError, match=rf"config\.{re.escape(path)}: |{key}'"):
        chart.render({"config": {"groups": groups}})
