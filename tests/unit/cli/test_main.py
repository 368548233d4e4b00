"""The command line, as a process."""

import json
import os
import subprocess
import sys

import pytest

from dra_driver.config import loader

POOL = '{"configList": [{"resourceName": "a", "rdmaHcaMax": 9, "devices": ["ib0"]}]}'


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, stdin="", **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        command = [sys.executable, "-m", "dra_driver", *map(str, arguments)]
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, env=env, cwd=tmp_path
        )

    return run


def test_devices_prints_the_documented_json(cli, tree):
    tree.add_nic("mlx5_0", "0000:3b:00.0", state="DOWN")
    (device,) = json.loads(cli("devices", "-o", "json", RDMA_DRA_HOST_ROOT=str(tree.root)).stdout)[
        "devices"
    ]
    assert device.pop("attributes")["rateGbps"] == 400
    message = device.pop("reason")
    assert message.startswith("link down")
    assert device == {
        "name": "pci-0000-3b-00-0",
        "offered": True,
        "healthy": False,
        "withheld": True,
        "conditions": [
            {"reason": "LinkDown", "message": message, "effect": "taint", "tolerated": False}
        ],
        "deviceNodes": ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"],
    }


def test_the_table_is_plain_in_a_pipe_whatever_sysfs_holds(cli, tree):
    tree.add_nic("mlx5_\x1b[2J", "0000:3b:00.0", state="INIT")
    output = cli("devices", "--host-root", tree.root).stdout
    assert "NoSubnetManager" in output
    assert "\x1b" not in output


def test_one_set_of_flags_fits_every_command(cli, tree):
    assert cli("devices", "--host-root", tree.root, "--node-name=n", "--mode=dra").returncode == 0


def test_a_host_without_rdma_says_why(cli, tree):
    (tree.sys / "class/infiniband").rmdir()
    assert "modules are not loaded" in cli("devices", "--host-root", tree.root).stdout


def test_convert_prints_a_config_that_check_accepts(cli):
    converted = cli("config", "convert", "-", stdin=POOL).stdout
    assert converted.startswith("# What would differ")
    assert loader.parse(converted.encode(), "converted").groups[0].shares == 9
    assert "a valid NodeConfig" in cli("config", "check", "-", stdin=converted).stdout
    assert "rdma/a (9 units)" in cli("config", "check", "-", stdin=POOL).stdout


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["device"], {}, 'Did you mean "devices"?'),
        (["--host-root", "/", "devices"], {}, "Flags follow the command"),
        (["devices", "--host-rot=/"], {}, 'Did you mean "--host-root"?'),
        (["devices", "--host-root=nowhere"], {}, "is not a directory"),
        (["node"], {"RDMA_DRA_MODE": "dar"}, "from $RDMA_DRA_MODE"),
        (["node", "--http-address=8080"], {}, "is not HOST:PORT"),
        (["node", "--node-name=n"], {}, "--mode device-plugin needs none"),
        (["node", "--node-name=n", "--kubeconfig=nowhere"], {}, "does not exist"),
        (["node", "--node-name=n", f"--kubeconfig={__file__}"], {}, "cannot use the kubeconfig"),
        (["-config-file", "nowhere", "--node-name=n"], {}, "No such file"),
        (["config", "check", "."], {}, "Is a directory"),
    ],
)
def test_bad_usage_exits_2_with_one_message(cli, arguments, variables, message):
    result = cli(*arguments, **variables)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
