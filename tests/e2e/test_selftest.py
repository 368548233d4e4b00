"""`kubectl rdma selftest` with real pods, the chart's image and Soft-RoCE."""

import json

import pytest

from tests.e2e import driver, fabric
from tests.e2e.lab.cluster import CommandError

APIS = ("claim", "extended resource")


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster)


def selftest(lab, *flags):
    """Returns the exit status and the output, in which nothing may identify the lab."""
    names = [node.name for node in lab.nodes]
    try:
        status, output = 0, driver.plugin(lab, "selftest", *names, "-n", lab.namespace, *flags)
    except CommandError as error:
        status, output = error.status, error.output
    print(output)
    assert not [each for each in (*names, lab.namespace, "10.7", "localhost") if each in output]
    assert not lab.get("pods,resourceclaims")["items"]
    return status, output


def test_it_passes_on_every_rail_through_both_apis(lab):
    status, output = selftest(lab)
    assert status == 0
    lines = [" ".join(line.split()) for line in output.splitlines()]
    for step in (f"{api}, rail {rail}" for api in APIS for rail in (0, 1)):
        assert any(line.startswith(f"pass {step} RDMA writes arrived intact") for line in lines)


@pytest.mark.full
def test_it_fails_on_a_black_hole_and_names_its_rail(lab):
    with fabric.black_hole(lab, lab.nodes[1], "rdma1"):
        status, output = selftest(lab, "-o", "json")
    steps = {step["name"]: step for step in json.JSONDecoder().raw_decode(output)[0]["steps"]}
    assert status == 1
    for api in APIS:
        assert steps[f"{api}, rail 0"]["result"] == steps[f"{api}, clean-up"]["result"] == "pass"
        assert steps[f"{api}, rail 1"]["result"] == "fail"
        assert "reach the other NIC" in steps[f"{api}, rail 1"]["message"]
