"""`rdma-dra doctor` on a real node, and in real pods."""

import json

import pytest

from tests.e2e import driver
from tests.e2e.driver import pod, with_claim, with_doctor
from tests.e2e.lab.cluster import CommandError
from tests.support.chart import NAMESPACE


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster)


def doctor(lab, name, *flags):
    """The exit status, and the findings of each check."""
    try:
        status, output = 0, lab.exec(name, ["rdma-dra", "doctor", "-o", "json", *flags])
    except CommandError as error:
        status, output = error.status, error.output
    checks = {}
    for finding in json.JSONDecoder().raw_decode(output)[0]["findings"]:
        checks.setdefault(finding["check"], []).append(finding)
    print(output)
    return status, checks


def statuses(checks):
    return {name: {finding["status"] for finding in each} for name, each in checks.items()}


def test_a_sound_node_passes_and_pods_learn_what_they_have(lab):
    one, two = lab.nodes
    held = with_doctor(pod("held", two, hostNetwork=True, securityContext={"runAsUser": 1000}))
    lab.apply([*with_claim(held, "rdma1"), with_doctor(pod("bare", two))])

    status, checks = doctor(lab.in_namespace(NAMESPACE), driver.agent(lab, one))
    assert status == 0
    for name in ("devices", "link", "roce-address", "kubelet-dir", "other-plugin", "cdi", "nri"):
        assert statuses(checks)[name] == {"ok"}, checks[name]

    lab.wait_ready("held", "bare")
    status, checks = doctor(lab, "held", "--in-pod")
    assert status == 0
    # On the host's network, libfabric is told no GID, and takes the link-local one.
    amiss = [each for found in checks.values() for each in found if each["status"] != "ok"]
    assert [(each["check"], each["status"]) for each in amiss] == [("libraries", "warning")]
    assert checks["devices"][0]["subjects"] == ["rxe1"]
    assert checks["gid"][0]["details"] == {"gidIndex": 1, "address": two.address("rdma1")}

    status, checks = doctor(lab, "bare", "--in-pod")
    assert status == 1
    assert "resources.limits" in checks["devices"][0]["cure"]
