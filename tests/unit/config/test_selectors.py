"""`match` and `exclude`, typed as people type them."""

import json

import pytest

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.cli.main import main
from dra_driver.config import loader
from dra_driver.config.document import ConfigError
from dra_driver.demo.hosts import HostTree
from dra_driver.host.discovery import Host
from dra_driver.model import PCI_BUS_ID
from tests.support.node import node_config, three_nics


def files(directory, **selectors):
    directory.mkdir(exist_ok=True)
    config = directory / "config.json"
    config.write_text(json.dumps(node_config({"name": "all", **selectors})))
    return three_nics(HostTree(directory / "host")).root, config


def offered(directory, **selectors):
    root, config = files(directory, **selectors)
    return {s.device.netdev for s in scan_once(Host(root), loader.load(config)) if s.offered}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("ifName", f"rdma0{gap}rdma1") for gap in (",", ", ", " ", ";", "|")),
        ("ifName", ["\u201crdma0\u201d", "\u2018rdma1\u2019"]),
        ("ifName", "'rdma*'"),
        ("netdevs", "rdma0,rdma1"),
        ("rdmaDevice", "mlx5_[1,2]"),
        (PCI_BUS_ID, ["3b:00.0", "5C:00.*"]),
        (PCI_BUS_ID, "00000000:3B:00.0, 0000:5c:00.0"),
    ],
)
def test_a_value_means_what_was_meant(tmp_path, key, value):
    assert offered(tmp_path / "a", exclude={key: value}) == {"ib0"}
    assert offered(tmp_path / "b", match={key: value}) == {"rdma0", "rdma1"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("ifName", text) for text in ("rdma{0,1}", "^rdma0$", "rdma.*", "3b:00.0", "!ib0", ",")),
        ("ifName", "rdma\u20130"),
        ("rdmaDevice", "mlx5_1:1"),
        (PCI_BUS_ID, "3b:00"),
        (PCI_BUS_ID, "rdma0"),
        ("pkeys", "32769"),
        ("firmware", "\u201c28.*\u201d"),
    ],
)
def test_a_value_that_no_nic_can_have_is_refused(tmp_path, key, value):
    with pytest.raises(ConfigError, match=f"exclude.{key}: expected"):
        offered(tmp_path, exclude={key: value})


@pytest.mark.parametrize(
    ("exclude", "warning"),
    [
        ({"ifName": ["rdma0", "RDMA1"]}, 'RDMA1, which no NIC here has. Did you mean "rdma1"'),
        ({"ifName": "rdma0", "rdmaDevice": "mlx5_2"}, "must match every key"),
        ({"ifName": "rdma0"}, ""),
        ({"defaultRoute": True}, ""),
    ],
)
def test_devices_warns_of_an_exclude_that_misses(tmp_path, capsys, exclude, warning):
    root, config = files(tmp_path, exclude=exclude)
    main(["devices", f"--host-root={root}", f"--config={config}", f"--kubelet-dir={tmp_path}"])
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)
