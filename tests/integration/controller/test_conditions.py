"""One condition reads the same in every place that shows it."""

import json

import pytest

from dra_driver.cli.main import main
from tests.support.controller import wait_told
from tests.support.node import IB0, IB_RESOURCE, node_config
from tests.support.waiting import becomes, eventually


@pytest.fixture
def on_node(node, capsys):
    def run(command):
        flags = {"host-root": node.host.root, "kubelet-dir": node.kubelet.paths.root}
        flags |= {"config": node.config_file} if node.config_file else {}
        capsys.readouterr()
        main([command, "-o", "json", *(f"--{flag}={path}" for flag, path in flags.items())])
        return json.loads(capsys.readouterr().out)

    return run


def reasons(devices):
    device = next(each for each in devices if each["name"] == IB0)
    return device["healthy"], device["withheld"], [each["reason"] for each in device["conditions"]]


def in_status(plugin, node):
    return reasons(json.loads(plugin("--node", node.name, "-o", "json"))["nodes"][0]["devices"])


def doctor_says(on_node):
    found = (each for each in on_node("doctor")["findings"] if each["check"] in ("link", "agent"))
    return [(each["status"], each["message"]) for each in found if "mlx5_0" in each["subjects"]]


def test_a_tolerated_fault_withholds_nothing_and_shows_everywhere(cluster, node, plugin, on_node):
    terms = {"resourceName": IB_RESOURCE, "minRateGbps": 999, "tolerate": ["SlowLink"]}
    node.configure(node_config({"name": "ib", "match": {"linkLayer": "InfiniBand"}} | terms))
    agent = node.start()
    claim = node.scheduled(pod := node.submit())
    node.container(claim)

    expected = False, False, ["SlowLink"]
    assert in_status(plugin, node) == reasons(on_node("devices")["devices"]) == expected
    assert "SlowLink, on offer" in plugin("--node", node.name, "--unhealthy")
    assert "SlowLink, on offer" in plugin("explain", str(pod))
    becomes(lambda: node.ready(claim), [("True", "SlowLink")])
    assert [status for status, _ in doctor_says(on_node)] == ["warning"]
    assert agent.metric("rdma_dra_device_condition", reason="SlowLink", effect="report") == 1
    assert agent.metric("rdma_dra_device_healthy", device=IB0) == 0
    becomes(lambda: [each["reason"] for each in cluster.events(node.name)], ["SlowLink"])


def test_what_only_the_agent_knows_reaches_doctor_and_devices(node, plugin, on_node):
    node.start()
    node.host.nics["mlx5_0"].set_counter("link_downed", 5)  # One reading cannot show these drops.
    becomes(lambda: in_status(plugin, node), (False, True, ["Flapping"]))
    assert reasons(on_node("devices")["devices"]) == (False, True, ["Flapping"])
    ((status, message),) = doctor_says(on_node)
    assert (status, "flapping" in message) == ("problem", True)


def test_a_cordon_hides_no_fault_from_a_holder_and_doctor_names_no_person(
    cluster, node, controller, plugin, on_node
):
    node.start()
    node.container(node.claim(IB0, pods=[pod := node.running_pod()]))
    plugin("cordon", node.name, "ib0", "--reason", "ticket 77")
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: in_status(plugin, node), (False, True, ["Cordoned", "LinkDown"]))
    assert "link down" in wait_told(cluster, pod, "RdmaDeviceFailed")
    assert "ticket 77" not in str(doctor_says(on_node))
    eventually(lambda: "cordoned" in (node.ledger.parent / "cordons.json").read_text())
    node.agent.kill()
    assert reasons(on_node("devices")["devices"]) == (False, True, ["Cordoned", "LinkDown"])
