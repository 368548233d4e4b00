"""A stand-in InfiniBand fabric, on which real probers run over verbs_stand_in.c."""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path

from dra_driver.demo.hosts import write
from dra_driver.kube.client import RDMA_NODES
from tests.support import packages
from tests.support.waiting import eventually


class Wire:
    def __init__(self):
        packages.need("gcc", "libc6-dev", "libibverbs-dev")
        self._temporary = tempfile.TemporaryDirectory(prefix="wire-", dir="/tmp")
        self.directory = Path(self._temporary.name)
        self._lids = {}
        self._numbers = itertools.count(1)
        source, library = Path(__file__).with_name("verbs_stand_in.c"), "libibverbs.so.1"
        command = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", source, "-o", library]
        subprocess.run(command, cwd=self.directory, check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._temporary.cleanup()

    def plug(self, host):
        """Connects a tree's InfiniBand NICs, and returns the environment for its agent."""
        names = []
        write(host.root, {"proc/sys/kernel/random/boot_id": "the-only-boot"})
        for name, nic in host.nics.items():
            if (nic.directory / "ports/1/link_layer").read_text().strip() == "InfiniBand":
                [verbs] = (nic.parent / "infiniband_verbs").iterdir()
                node = host.root / "dev/infiniband" / verbs.name
                node.unlink()
                node.symlink_to("/dev/null")  # The agent probes only through a character device.
                names.append(f"{name}={self.lid(host, name)}")
        directory = str(self.directory)
        return {"LD_LIBRARY_PATH": directory, "WIRE": directory, "DEVICES": ",".join(names)}

    def set_mtu(self, host, name, size):
        """With 0, the NIC's switch port is a black hole."""
        self._set(host, name, "mtu", size)

    def set_loss(self, host, name, percent):
        """The NIC loses this share of what is sent to it, and so of each round trip."""
        self._set(host, name, "loss", percent)

    def set_rate(self, host, name, gbps):
        self._set(host, name, "gbps", gbps)

    def is_connected(self, host, name):
        """Returns whether the NIC has the queue pairs of a bandwidth test."""
        return (self.directory / f"{self.lid(host, name)}.connected").exists()

    def require_grh(self, host, name):
        """Makes the port one that sends and takes only packets with a global route header."""
        self._set(host, name, "grh", 1)

    def refuse_routes(self, host, name, code):
        """Makes ibv_create_ah fail with this errno, or succeed with 0."""
        self._set(host, name, "refuse", code)

    def _set(self, host, name, setting, value):
        (self.directory / f"{self.lid(host, name)}.{setting}").write_text(str(value))

    def lid(self, host, name):
        if (host.root, name) not in self._lids:
            self._lids[host.root, name] = next(self._numbers)
        return self._lids[host.root, name]

    def is_open(self, host, name):
        return (self.directory / str(self._lids[host.root, name])).exists()


def start_probing(wire, nodes, mode="enforce"):
    """Starts the agents, and returns when every NIC reaches each of its peers."""
    for node in nodes:
        node.start(f"--probes={mode}", env=wire.plug(node.host), ready=False)
    wait_sound(nodes)


def reported(node):
    item = node.client.find(RDMA_NODES, node.name) or {}
    return item.get("status", {}).get("nics", {})


def wait_sound(nodes):
    def is_sound(node):
        paths = [list(nic.get("paths", {}).values()) for nic in reported(node).values()]
        return paths and all(len(each) >= 2 and set(each) == {"ok"} for each in paths)

    eventually(lambda: all(map(is_sound, nodes)), "every NIC to reach its peers")


def prober_pid(log):
    return int(re.findall(r"started the prober as process (\d+)", log)[-1])
