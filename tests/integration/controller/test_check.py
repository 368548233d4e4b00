"""`check` and `fabric` against a real API server. The tests write the agents' part themselves."""

import json
import time
import uuid

import pytest

from dra_driver.fabric import documents
from dra_driver.fabric.api import PathStats, State
from dra_driver.kube.client import NODES, RDMA_NODES
from tests.support import fabrics
from tests.support.waiting import eventually


class Reports:
    """Four nodes with one NIC each."""

    def __init__(self, client):
        self.client = client
        self.statuses = fabrics.rails(1, 4, 1, probed=True, prefix=f"c{uuid.uuid4().hex[:6]}-")
        self.names = list(self.statuses)

    def write(self):
        for name, status in self.statuses.items():
            body = {"metadata": {"name": name}, "status": documents.write_status(status)}
            self.client.merge(RDMA_NODES, body, "status")

    def checks(self, name):
        return self.client.get(RDMA_NODES, name).get("spec", {}).get("checks", {})


@pytest.fixture
def reports(cluster):
    found = Reports(cluster.client)
    for name in found.names:
        for kind, resource in (("Node", NODES), ("RdmaNode", RDMA_NODES)):
            head = {"apiVersion": resource.api_version, "kind": kind}
            cluster.client.create(resource, head | {"metadata": {"name": name}, "spec": {}})
    found.write()
    yield found
    for name in found.names:
        cluster.client.delete(RDMA_NODES, name)
        cluster.client.delete(NODES, name)


def test_a_check_makes_room_for_itself_and_leaves_nothing_after_sigterm(reports, plugin):
    one, other = reports.names[:2]
    earlier = [f"check-{int(time.time()) - age}-00" for age in range(1, 17)]
    spec = {"checks": {name: {} for name in earlier}}
    reports.client.merge(RDMA_NODES, {"metadata": {"name": one}, "spec": spec})
    running = plugin.start("check", f"node/{one}", other)
    eventually(lambda: reports.checks(other) and reports.checks(one).keys() - set(earlier))
    assert running.stop() == 143
    assert (reports.checks(one).keys(), reports.checks(other)) == (set(earlier[:-1]), {})


def test_a_check_fails_for_nodes_in_two_partitions_although_each_path_works(
    reports, plugin, tmp_path
):
    for name in reports.names[2:]:
        fabrics.change(reports.statuses, f"{name}/nic0", network="ib:b")
    reports.write()
    running = plugin.start("check", *reports.names)
    for name in reports.names:
        [(check, tests)] = eventually(lambda name=name: reports.checks(name)).items()
        results = {check: {"nic0": dict.fromkeys(tests["nic0"]["peers"], PathStats(10, 10, 10))}}
        reports.statuses[name] = reports.statuses[name]._replace(test_results=results)
    reports.write()
    assert running.wait() == 1
    text = (tmp_path / "check.log").read_text()
    assert "2 paths checked: 0 failed" in text
    assert "({}, {} on ib:a; {}, {} on ib:b)".format(*reports.names) in text


def test_only_the_tables_exit_1_for_a_fault_and_a_pods_address_is_on_its_nic(reports, plugin):
    one = f"{reports.names[0]}/nic0"
    fabrics.set_paths(reports.statuses, State.SMALL, lambda *ends: one in ends)
    fabrics.add_pod(reports.statuses, one, "10.9.0.1")
    reports.write()
    for output, code in {"table": 1, "wide": 1, "dot": 0, "svg": 0}.items():
        plugin("fabric", "-o", output, exits=code)
    nodes = {node["name"]: node for node in json.loads(plugin("fabric", "-o", "json"))["nodes"]}
    [nic] = nodes[reports.names[0]]["nics"]
    assert (nic["name"], nic["pod"]["address"], nic["faults"]) == (
        "nic0",
        "10.9.0.1",
        ["MtuTooSmall"],
    )
