"""The shipped alerts and dashboard, and a real Prometheus to run them in."""

import json
import math
import re
import socket
import urllib.parse
import urllib.request

import yaml

from dra_driver.demo import binaries
from dra_driver.demo.process import Process
from tests.support import chart

MONITORING = chart.ROOT / "deploy/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
PROBES = "rdma_dra_probe_"  # The panels with such a metric are tested in tests/privileged.
# A sample host has none of these metrics.
OF_REAL_LINKS = re.compile("rdma_dra_device_(bandwidth|pause|fec|optical|module|firmware)_")


def panel_queries(node):
    return {
        (panel["title"], target["refId"]): target["expr"]
        .replace("$node", node)
        .replace("$__rate_interval", "1m")
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        for target in panel["targets"]
    }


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
