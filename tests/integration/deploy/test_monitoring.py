"""The alerts under promtool, and the dashboard's queries on a real Prometheus."""

import itertools
import re
import subprocess

import pytest
import yaml

from dra_driver.demo import objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.hosts import write
from tests.support import chart, promtool
from tests.support.cluster import Cluster
from tests.support.controller import Controller
from tests.support.monitoring import OF_REAL_LINKS, PROBES, RULES, Prometheus, panel_queries
from tests.support.waiting import becomes, eventually

ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}

AGENT = 'instance="a",node="n1"'
NIC = f'{AGENT},device="nic0"'
HOLDER = f'device_holder_info{{{NIC},namespace="ml",pod="trainer"}}'
DOWN = f'device_fault{{{NIC},reason="LinkDown"}}'
LOADING = f'device_fault{{{NIC},reason="DriverNotReady"}}'
OFFERED, HEALTHY = f"device_offered{{{NIC}}}", f"device_healthy{{{NIC}}}"
DROPS = f'device_errors_total{{{NIC},counter="link_downed"}}'
SYMBOLS = f'device_errors_total{{{NIC},counter="symbol_error"}}'
PATH = f'{NIC},peer_node="n2",peer_device="nic0",size="full"'
OTHER_PATH = PATH.replace("n2", "n3")
CORDONED = f'device_condition{{{NIC},reason="Cordoned",effect="taint"}}'
ODD_QOS = f'device_condition{{{NIC},reason="QosMismatch",effect="report"}}'
PAUSED = f'device_pause_seconds_total{{{NIC},direction="receive",priority="3"}}'
ON, OFF = "1x40", "0x40"


def in_steps(rise):
    """A counter that the agent reads every 5 minutes."""
    return " ".join(str(minute // 5 * rise) for minute in range(41))


def probes(*paths):
    """Each is a path's labels, and how many of its probes are lost and answered in a minute."""
    return {
        f"probe_{name}_total{{{labels}}}": f"0+{rise}x40"
        for labels, lost, answered in paths
        for name, rise in (("lost", lost), ("answered", answered))
    }


# Each case has a sample a minute, a minute at which to look, and the one alert that then fires.
CASES = [
    ({HOLDER: ON, DOWN: ON}, 1, "RdmaHeldDeviceUnhealthy"),
    ({HOLDER: ON, DOWN.replace("nic0", "nic1"): ON}, 1, None),
    ({DOWN: ON, OFFERED: ON}, 6, "RdmaDeviceUnhealthy"),
    ({DOWN: ON, OFFERED: ON}, 4, None),
    ({DOWN: ON, OFFERED: OFF}, 6, None),
    ({DOWN.replace("LinkDown", "LowBandwidth"): ON, OFFERED: ON}, 6, "RdmaDeviceUnhealthy"),
    ({f'device_condition{{{NIC},reason="LinkErrors"}}': ON}, 6, "RdmaLinkWorsening"),
    ({f'device_condition{{{NIC},reason="QosMismatch"}}': ON}, 16, "RdmaQosMismatch"),
    ({f'device_condition{{{NIC},reason="QosMismatch"}}': "1x9 stale"}, 16, None),
    ({PAUSED: in_steps(150)}, 38, "RdmaPortPaused"),
    ({PAUSED: in_steps(30)}, 38, None),
    ({f'device_firmware_healthy{{{NIC},reporter="fw"}}': OFF}, 11, "RdmaFirmwareUnhealthy"),
    ({f'device_firmware_healthy{{{NIC},reporter="tx"}}': "1 0x4 1x9"}, 12, None),
    ({LOADING: ON, OFFERED: ON}, 31, "RdmaDriverNotReady"),
    ({LOADING: ON, OFFERED: ON}, 29, None),
    ({DROPS: "0+1x20", HEALTHY: ON}, 10, "RdmaLinkErrors"),
    ({SYMBOLS: "0+9x20", HEALTHY: OFF, DOWN: ON}, 10, "RdmaLinkErrors"),
    ({SYMBOLS: "0+1x20", DROPS: "7x9 8x9"}, 15, None),
    # A cable is changed under a cordon, during which the agent reports no counters.
    ({DROPS: "0x4 stale _x3 6x9", CORDONED: "_x5 1x3 stale", OFFERED: ON, HOLDER: ON}, 12, None),
    ({DROPS: "0+1x20", HEALTHY: OFF, ODD_QOS: ON}, 10, "RdmaLinkErrors"),
    ({f"prepare_errors_total{{{AGENT}}}": "0+1x20"}, 10, "RdmaPodsRefused"),
    ({f"prepare_errors_total{{{AGENT}}}": "0x5 1x9"}, 10, None),
    ({f"allocate_errors_total{{{AGENT}}}": "0x5 1x9"}, 10, "RdmaPodsRefused"),
    ({f"ready{{{AGENT}}}": OFF}, 6, "RdmaAgentNotReady"),
    ({f"ready{{{AGENT}}}": "0x3 1x9"}, 6, None),
    ({f'writes_current{{{AGENT},resource="resourceslices"}}': OFF}, 3, "RdmaWritesFailing"),
    ({f'writes_current{{{AGENT},resource="resourceslices"}}': "1 1 0 0"}, 3, None),
    ({f"config_valid{{{AGENT}}}": OFF}, 3, "RdmaConfigInvalid"),
    ({f"config_valid{{{AGENT}}}": ON}, 3, None),
    ({f"ledger_writable{{{AGENT}}}": OFF}, 3, "RdmaLedgerTrouble"),
    ({f"ledger_damaged_files{{{AGENT}}}": ON}, 3, "RdmaLedgerTrouble"),
    ({f"ledger_writable{{{AGENT}}}": ON, f"ledger_damaged_files{{{AGENT}}}": OFF}, 3, None),
    ({'controller_fabric_faults{instance="a",kind="Miscabled"}': ON}, 3, "RdmaFabricFault"),
    ({f'device_condition{{{AGENT},reason="NriUnavailable"}}': ON}, 6, "RdmaDevicesWithheld"),
    ({'controller_fabric_faults{instance="a",kind="Miscabled"}': OFF}, 3, None),
    ({f"probe_unreachable{{{NIC}}}": ON}, 2, "RdmaNicUnreachable"),
    ({f"probe_unreachable{{{NIC}}}": OFF}, 2, None),
    (probes((PATH, 3, 27), (OTHER_PATH, 3, 27)), 25, "RdmaProbeLoss"),
    # Loss to one peer alone, or of every probe, may be no more than a dead agent at the far end.
    (probes((PATH, 3, 27), (OTHER_PATH, 0, 30)), 25, None),
    (probes((PATH, 30, 0), (OTHER_PATH, 30, 0)), 25, None),
    ({f'probe_active{{{NIC},reason="its prober is stalled"}}': OFF}, 31, "RdmaProberFailing"),
    ({f'probe_active{{{NIC},reason="it is cordoned"}}': OFF}, 31, None),
    ({'controller_warnings{reason="RdmaEvictionLimited"}': ON}, 2, "RdmaEvictionsLimited"),
    ({'controller_warnings{reason="RdmaEvictionSkipped"}': ON}, 2, None),
    ({'controller_synced{instance="a"}': OFF}, 11, "RdmaControllerNotWorking"),
    ({'controller_synced{instance="a"}': OFF, 'controller_synced{instance="b"}': ON}, 11, None),
]


@pytest.mark.parametrize(("series", "minute", "alert"), CASES)
def test_an_alert_fires_for_its_cause_and_for_nothing_else(tmp_path, series, minute, alert):
    # A summary must not name a label that its alert lacks.
    named = re.findall(r"\$labels\.(\w+)", ALERTS[alert]["annotations"]["summary"]) if alert else []
    matchers = ",".join(['alertstate="firing"', *(f'{label}!=""' for label in named)])
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    queries = [f"count by (alertname) (ALERTS{{{m}}})" for m in (matchers, 'alertstate="firing"')]
    case = {
        "interval": "1m",
        "input_series": [{"series": f"rdma_dra_{s}", "values": v} for s, v in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": expected} for query in queries
        ],
    }
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [case]})
    )
    subprocess.run([promtool.find(), "test", "rules", tmp_path / "test.yaml"], check=True)


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_has_a_case_and_its_own_section_of_the_manual(alert):
    assert alert in {name for _, _, name in CASES}
    page, _, anchor = ALERTS[alert]["annotations"]["runbook_url"].partition("#")
    assert anchor == alert.lower() and f"\n### {alert}\n" in (chart.ROOT / page).read_text()


def test_the_panels_of_real_links_show_the_right_values(tmp_path):
    series = {
        f'bandwidth_bits_per_second{{{NIC},direction="send"}}': "390e9x60",
        f'pause_seconds_total{{{NIC},direction="send",priority="3"}}': "0+30x60",
        f"fec_corrected_bits_total{{{NIC}}}": "0+60x60",
        f"rate_bits_per_second{{{NIC}}}": "4x60",
        f"fec_uncorrected_blocks_total{{{NIC}}}": "0x30 7x30",
        f'optical_power_watts{{{NIC},direction="receive",lane="1"}}': "0.01x60",
        f'optical_power_watts{{{NIC},direction="receive",lane="2"}}': "0x60",
        f"module_temperature_celsius{{{NIC}}}": "45x60",
        f'firmware_errors_total{{{NIC},reporter="fw"}}': "0x30 2x30",
    }
    queries = filter(OF_REAL_LINKS.search, panel_queries("n1").values())
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"rdma_dra_device_{s}", "values": v} for s, v in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": f"abs(sum({query}) / {value} - 1) < bool 0.05",
                "eval_time": "60m",
                "exp_samples": [{"labels": "{}", "value": 1}],
            }
            for query, value in zip(queries, (390e9, 0.5, 0.25, 7, 10, 45, 2), strict=True)
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([promtool.find(), "test", "rules", tmp_path / "test.yaml"], check=True)


@pytest.fixture
def private_cluster(tmp_path):
    """The controller acts on all that is in a cluster."""
    with ControlPlane(tmp_path / "cluster") as plane:
        yield Cluster(plane)


def test_every_panel_has_data_from_the_real_agent_and_controller(
    private_cluster, make_node, tmp_path
):
    node = make_node(private_cluster)
    node.start()
    claim = node.scheduled(node.submit(objects.devices("rdma-ib")))
    node.container(claim)
    node.submit(objects.devices("rdma-ib"))
    node.host.nics["mlx5_2"].set_state("DOWN")
    counters = (
        "counters/port_xmit_wait",
        "counters/port_xmit_discards",
        "hw_counters/rnr_nak_retry_err",
    )
    queries = {
        key: query
        for key, query in panel_queries(node.name).items()
        if PROBES not in query and not OF_REAL_LINKS.search(query)
    }
    totals = itertools.count()

    def empty_panels():
        write(node.host.nics["mlx5_1"].directory / "ports/1", dict.fromkeys(counters, next(totals)))
        node.prepare(claim)
        return [name for name, query in queries.items() if not prometheus.values(query)]

    controller = Controller(private_cluster, tmp_path / "controller")
    try:
        with Prometheus(tmp_path, node.name, [node.agent, controller]) as prometheus:
            becomes(empty_panels, [])
            assert prometheus.values(queries["Unhealthy devices", "A"]) == [1]
            assert prometheus.values(ALERTS["RdmaControllerNotWorking"]["expr"].split("==")[0])
            node.host.nics["mlx5_0"].set_state("DOWN")
            held = f'ALERTS{{alertname="RdmaHeldDeviceUnhealthy",namespace="{node.namespace}"}}'
            eventually(lambda: prometheus.values(held), "the holder's alert")
    finally:
        controller.close()
