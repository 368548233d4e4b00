"""`doctor --bundle` on a real kernel's sysfs."""

import base64
import gzip
import json
import sys

from tests.e2e import driver
from tests.support.chart import NAMESPACE


def without_guids(output):
    devices = json.loads(output)["devices"]
    return devices, [device["attributes"].pop("nodeGUID") for device in devices]


def test_a_nodes_bundle_reads_back_as_the_same_devices(lab, tmp_path):
    driver.install(lab)
    node, system, file = lab.node(1), lab.in_namespace(NAMESPACE), tmp_path / "bundle.tgz"
    agent = driver.agent(lab, node)
    real, guids = without_guids(system.exec(agent, "rdma-dra devices -o json"))
    file.write_bytes(base64.b64decode(system.exec(agent, "rdma-dra doctor --bundle - | base64")))

    command = [sys.executable, "-m", "dra_driver", "devices", "-o", "json", "--host-root", file]
    copied, aliases = without_guids(lab.run(*command, f"--kubelet-dir={tmp_path}"))
    assert [device["name"] for device in real] == ["rdma0", "rdma1"]
    assert copied == real
    assert len({*guids, *aliases}) == 4

    content = gzip.decompress(file.read_bytes()).decode()
    mac = node.run("cat /sys/class/net/rdma0/address").strip()
    gid = node.run("cat /sys/class/infiniband/rxe0/ports/1/gids/1").strip()
    for private in (node.address(), node.address("rdma0"), mac, gid, *guids):
        assert private not in content
