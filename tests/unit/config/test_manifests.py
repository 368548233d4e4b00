"""Configs inside other objects, the mistakes that people make in them, and `config init`."""

import json

import pytest
import yaml

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.cli.main import main
from dra_driver.config import loader, shared_plugin
from dra_driver.config.document import ConfigError
from dra_driver.demo import samples
from dra_driver.host.discovery import Host
from tests.support import hosts

POOL = {"resourceName": "a", "rdmaHcaMax": 63, "selectors": {"ifNames": ["ib0"]}}
PLUGIN = json.dumps({"configList": [POOL]}, indent=2)
CONFIG_MAP = {"kind": "ConfigMap", "metadata": {"name": "rdma"}, "data": {"config.json": PLUGIN}}
POLICY = {"kind": "NicClusterPolicy", "spec": {"rdmaSharedDevicePlugin": {"config": PLUGIN}}}
OTHER_MAP = {"kind": "ConfigMap", "data": {"ca.crt": "text"}}


def parse(text):
    return loader.parse(text.encode(), "file")


@pytest.mark.parametrize(
    "documents",
    [
        [CONFIG_MAP],
        [POLICY],
        [{"kind": "List", "items": [OTHER_MAP, POLICY]}],
        [{"kind": "DaemonSet"}, CONFIG_MAP],
    ],
    ids=["ConfigMap", "policy", "list", "several documents"],
)
def test_a_config_is_found_inside_an_object(documents, tmp_path, capsys):
    path = tmp_path / "manifest.yaml"
    path.write_text(yaml.safe_dump_all(documents))
    assert loader.load(path) == parse(PLUGIN)
    assert main(["config", "convert", str(path)]) == 0
    assert parse(capsys.readouterr().out).groups[0].resource_name == "rdma/a"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"configList": [POOL | {"resourcePrefix": "my_site"}]}), "resourcePrefix: exp"),
        (PLUGIN.replace('"configList"', '// pools\n"configList"'), "JSON has no comments"),
        (PLUGIN.replace("63,", "63, /* many */"), "JSON has no comments"),
        (json.dumps(POOL), "no configList"),
        (json.dumps([POOL]), "no configList"),
        (yaml.safe_dump({**POLICY, "spec": {}}), "does not run the shared plugin"),
        (yaml.safe_dump_all([POLICY, CONFIG_MAP]), "it holds 2 configs"),
        (yaml.safe_dump({**CONFIG_MAP, "data": {"c": "{]"}}), "in c of ConfigMap rdma: line 1"),
    ],
    ids=lambda value: value[-24:],
)
def test_one_message_names_the_cause(text, words):
    with pytest.raises(ConfigError, match=words) as caught:
        parse(text)
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize(
    "names", [["e0p1"], ["bond0"], ["second"], ["ib*", " ", "", "ib0"]], ids=str
)
def test_a_converted_config_knows_a_nic_by_any_of_its_netdevs(tree, names):
    hosts.add_bond(tree, 0, "20")
    tree.add_netdev(
        "second", tree.add_nic("mlx4_0", "0000:82:00.0", netdev="ib0", ports=2).parent, dev_port=1
    )
    before = parse(json.dumps({"configList": [POOL | {"selectors": {"ifNames": names}}]}))
    after = parse(yaml.safe_dump(shared_plugin.convert(before)[0]))
    offered = [[o.offered for o in scan_once(Host(tree.root), each)] for each in (before, after)]
    assert offered[0] == offered[1]
    assert sum(offered[0]) == 1


def test_what_a_group_cannot_have_is_said_beforehand(tree):
    network = {"type": "macvlan", "subnet": "10.78.0.0/24"}
    infiniband = {"name": "ib", "match": {"linkLayer": "InfiniBand"}, "network": network}
    crowded = {"name": "full", "attributes": dict.fromkeys("abcdef", 1)}
    first, second = hosts.config(infiniband, crowded).warnings
    assert "macvlan needs Ethernet" in first
    assert "no room for leafSwitch, gpuDistance" in second


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_init_writes_a_config_whose_resources_have_exactly_the_compute_nics(name, tmp_path, capsys):
    tree = samples.build(name, tmp_path)
    assert main(["config", "init", f"--host-root={tree.root}"]) == 0
    text = capsys.readouterr().out
    config = parse(text)
    assert not config.warnings
    default = {n: (o.offered, o.role, o.conditions.blocking) for n, o in hosts.look(tree).items()}
    for state in scan_once(Host(tree.root), config):
        assert (state.offered, state.role, state.conditions.blocking) == default[
            state.device.kernel_name
        ]
        assert not state.offered or (state.group.name == "frontend") == (state.role == "frontend")
    assert main(["config", "init", "--helm", f"--host-root={tree.root}"]) == 0
    (tmp_path / "values.yaml").write_text(capsys.readouterr().out)
    assert main(["config", "check", str(tmp_path / "values.yaml")]) == 0
    assert loader.load(tmp_path / "values.yaml") == config
    values = yaml.safe_load((tmp_path / "values.yaml").read_text())
    assert values == {"config": {"groups": yaml.safe_load(text)["groups"]}}
