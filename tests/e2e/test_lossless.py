"""The agent reads a test module's DCB, ethtool and devlink answers, as a real kernel encodes them.

`lldpd` is the switch. The agent reads a port anew when its switch's PFC changes, so these tests
change that instead of waiting 5 minutes.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dra_driver.demo.process import Process
from tests.e2e import driver
from tests.e2e.driver import plugin, pod, with_claim
from tests.e2e.fabric import nics, said, withheld
from tests.e2e.lab import lab_nic, topology
from tests.support import packages
from tests.support.chart import NAMESPACE

pytestmark = pytest.mark.full

VARIANT = topology.Variant("lossless", nodes=1, kernel_suite="trixie", rdma_netns="shared")
RAIL, PARAMETERS = "rdma0", "/sys/module/lab_nic/parameters"
CONFIG = {"groups": [{"name": "rails", "trafficClass": 106}]}  # DSCP 26


@pytest.fixture(scope="module")
def lab(own_lab):
    node = own_lab.node(1)
    shutil.copy(lab_nic.module(node.run("uname -r").strip()), VARIANT.share)
    node.run(f"[ -d {PARAMETERS} ] || insmod /lab/lab_nic.ko")
    node.run(f"dcb app replace dev {RAIL} dscp-prio 26:3")
    driver.install(own_lab, config=CONFIG)
    return own_lab


@pytest.fixture(scope="module")
def announce(lab):
    """Returns a function that sets the switch's PFC mask."""
    packages.need("lldpd")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)  # lldpd reads its config as a user of its own.
        config, control, tap = Path(directory, "conf"), Path(directory, "socket"), f"{RAIL}-1"
        config.write_text("configure lldp tx-interval 2\nconfigure lldp tx-hold 100\n")
        command = lab.command("lldpd", "-d", "-I", tap, "-C", tap, "-O", config, "-u", control)

        def set_mask(mask):
            tlv = (
                f"configure lldp custom-tlv replace oui 00,80,c2 subtype 11 oui-info 08,{mask:02x}"
            )
            lab.run("lldpcli", "-u", control, *tlv.split())

        with Process(command, lab.directory / "lldpd.log"):
            lab.wait_for(lambda: nics(lab)[f"node1/{RAIL}"]["neighbour"], "the switch's LLDP")
            yield set_mask


def metrics(lab, device=RAIL):
    path = (
        f"/api/v1/namespaces/{NAMESPACE}/pods/{driver.agent(lab, lab.node(1))}:8080/proxy/metrics"
    )
    return {
        (
            sample.name.removeprefix("rdma_dra_device_"),
            *(value for key, value in sorted(sample.labels.items()) if key != "device"),
        ): sample.value
        for family in text_string_to_metric_families(lab.kubectl("get", "--raw", path))
        for sample in family.samples
        if sample.labels.get("device") == device
    }


def reasons(lab):
    return {key[2] for key in metrics(lab) if key[0] == "condition"}


def doctor(lab):
    agent = driver.agent(lab, lab.node(1))
    return " ".join(said(lab.in_namespace(NAMESPACE).exec, agent, ["rdma-dra", "doctor"]).split())


def test_the_metrics_have_what_the_driver_answered(lab):
    lab.wait_for(lambda: metrics(lab)["firmware_errors_total", "fw_fatal"], "the first reading")
    expected = {
        ("pfc_enabled", "3"): 1,
        ("pfc_enabled", "0"): 0,
        ("pause_enabled", "receive"): 1,
        ("pause_enabled", "send"): 0,
        ("pause_frames_total", "send"): 11,
        ("pause_frames_total", "receive"): 12,
        ("pause_seconds_total", "receive", "3"): 2.5,
        ("pause_seconds_total", "send", "3"): 0.5,
        ("fec_corrected_blocks_total",): 700,
        ("fec_uncorrected_blocks_total",): 0,
        ("fec_corrected_bits_total",): 5e9,
        ("module_temperature_celsius",): 45.5,
        ("optical_power_watts", "receive", "4"): 0.001,
        ("optical_power_watts", "send", "1"): 0.0012,
        ("firmware_healthy", "fw_fatal"): 0,
        ("firmware_errors_total", "fw_fatal"): 1,
    }
    found = metrics(lab)
    assert {key: found.get(key) for key in expected} == expected
    assert not reasons(lab)
    summary = lab.wait_for(lambda: nics(lab)[f"node1/{RAIL}"]["qos"], "the settings' summary")
    assert summary == "PFC on priority 3, for DSCP 26"


def test_a_switch_that_differs_and_a_worsening_link_are_only_reported(lab, announce):
    node = lab.node(1)
    node.run(f"echo 500 >{PARAMETERS}/receive_power; echo 7 >{PARAMETERS}/uncorrected_step")
    announce(1 << 4)
    lab.wait_for(lambda: reasons(lab) == {"QosMismatch"}, "the mismatch, and one bad reading")
    assert "QosMismatch" in said(plugin, lab, "--unhealthy")
    announce(1 << 3)
    lab.wait_for(lambda: reasons(lab) == {"LinkErrors"}, "the second bad reading")
    output = doctor(lab)
    assert "lane 4 receives less light" in output and "failed to correct blocks" in output
    assert not withheld(lab)


def test_a_netdev_in_a_pod_is_still_read_and_its_emptied_dscp_table_is_no_fault(lab):
    node = lab.node(1)
    # Only the move causes a reading, and the ledger has recorded the move by then.
    node.run(f"echo 7777 >{PARAMETERS}/receive_power")
    lab.apply(with_claim(pod("holder", node), RAIL))
    lab.wait_ready("holder")
    assert RAIL not in node.run("ls /sys/class/net").split()
    lab.wait_for(
        lambda: metrics(lab)["optical_power_watts", "receive", "4"] == 0.0007777, "a new reading"
    )
    assert nics(lab)[f"node1/{RAIL}"]["qos"] == "PFC on priority 3, for DSCP 26"
    assert "QosMismatch" not in reasons(lab)


def test_a_driver_without_the_calls_gives_unknown(lab):
    log = driver.agent_log(lab, lab.node(1))
    for what in ("PFC settings", "FEC counts", "optics"):
        assert log.count(f"rdma1: {what} unknown") == 1
    assert not any(key[0].startswith(("pfc", "fec", "optical")) for key in metrics(lab, "rdma1"))
