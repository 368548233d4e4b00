import pytest

from dra_driver.kube import fields

NAME = "nvidia.com/ib0"


@pytest.mark.parametrize(("policy", "amount"), [({}, 1), ({"restartPolicy": "Always"}, 2)])
def test_a_sidecars_units_add_to_the_pods_and_an_init_containers_do_not(policy, amount):
    container = {"resources": {"limits": {NAME: "1"}}}
    pod = {"spec": {"initContainers": [container | policy], "containers": [container]}}
    assert fields.resource_amounts(pod) == {NAME: amount}
