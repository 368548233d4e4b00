"""The alerts under promtool, and the dashboard's queries on a real Prometheus."""

import itertools
import json
import math
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from dra_driver.demo import binaries, objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.hosts import write
from dra_driver.demo.process import Process
from tests.support import chart, promtool
from tests.support.cluster import Cluster
from tests.support.controller import Controller
from tests.support.waiting import becomes, eventually

MONITORING = chart.ROOT / "deploy/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]

AGENT = 'instance="a",node="n1"'
NIC = f'{AGENT},device="nic0"'
HOLDER = f'device_holder_info{{{NIC},namespace="ml",pod="trainer"}}'
DOWN = f'device_fault{{{NIC},reason="LinkDown"}}'
LOADING = f'device_fault{{{NIC},reason="DriverNotReady"}}'
OFFERED, HEALTHY = f"device_offered{{{NIC}}}", f"device_healthy{{{NIC}}}"
DROPS = f'device_errors_total{{{NIC},counter="link_downed"}}'
SYMBOLS = f'device_errors_total{{{NIC},counter="symbol_error"}}'
ON, OFF = "1x40", "0x40"

# Each case has a sample a minute, a minute at which to look, and the one alert that then fires.
CASES = [
    ({HOLDER: ON, DOWN: ON}, 1, "RdmaHeldDeviceUnhealthy"),
    ({HOLDER: ON, DOWN.replace("nic0", "nic1"): ON}, 1, None),
    ({DOWN: ON, OFFERED: ON}, 6, "RdmaDeviceUnhealthy"),
    ({DOWN: ON, OFFERED: ON}, 4, None),
    ({DOWN: ON, OFFERED: OFF}, 6, None),
    ({LOADING: ON, OFFERED: ON}, 31, "RdmaDriverNotReady"),
    ({LOADING: ON, OFFERED: ON}, 29, None),
    ({DROPS: "0+1x20", HEALTHY: ON}, 10, "RdmaLinkErrors"),
    ({SYMBOLS: "0+9x20", HEALTHY: OFF, DOWN: ON}, 10, "RdmaLinkErrors"),
    ({SYMBOLS: "0+1x20", DROPS: "7x9 8x9"}, 15, None),
    # A cable is changed under a cordon, during which the agent reports no counters.
    ({DROPS: "0x4 stale _x3 6x9", HEALTHY: "1x4 0x3 1x9", OFFERED: ON, HOLDER: ON}, 12, None),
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


class Prometheus(Process):
    """It scrapes each service every second, with the labels that the chart's PodMonitor gives."""

    def __init__(self, directory, node, services):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self._address = f"127.0.0.1:{spare.getsockname()[1]}"
        targets = {"targets": [each.address for each in services], "labels": {"node": node}}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [
                {"job_name": "rdma", "honor_labels": True, "static_configs": [targets]}
            ],
        }
        (directory / "rules.yaml").write_text(yaml.safe_dump(RULES))
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        command = [binaries.find("prometheus"), f"--web.listen-address={self._address}"]
        super().__init__(command, directory / "prometheus.log", cwd=directory)
        self.wait_until(lambda: "ready to receive" in self.log.read_text())

    def values(self, query):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with opener.open(url) as response:
            values = [float(each["value"][1]) for each in json.load(response)["data"]["result"]]
        return [value for value in values if not math.isnan(value)]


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
        (panel["title"], target["refId"]): target["expr"]
        .replace("$node", node.name)
        .replace("$__rate_interval", "1m")
        for panel in PANELS
        for target in panel["targets"]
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
