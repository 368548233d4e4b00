"""Names that `explain` refuses before it asks the cluster."""

import pytest

from dra_driver.cli.main import main
from dra_driver.kube.client import PODS


@pytest.mark.parametrize(
    "words", [["\udcff"], ["..", "-n", ".."], ["pods/ml/x"], ["x", "-n", ".."]]
)
def test_a_name_that_no_pod_can_have_gets_one_message(words, capsys, tmp_path):
    assert main(["explain", *words, f"--kubeconfig={tmp_path}/none"]) == 2
    assert " is not a " in capsys.readouterr().err


def test_no_name_leaves_its_place_in_a_path():
    assert PODS.path("..", "\udcff/") == "/api/v1/namespaces/%252E%252E/pods/%3F%2F"
