"""Directed-route queries against Debian's InfiniBand simulator, beside ibnetdiscover."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from dra_driver.demo.process import Process
from dra_driver.fabric import documents, overview
from dra_driver.fabric.api import Nic, RdmaNodeStatus
from tests.support import packages
from tests.support.waiting import eventually

BLOCKS, NODES_A_BLOCK, RAILS, SPINES = 2, 4, 2, 2
SWAPPED = {("n1", 0): 1, ("n1", 1): 0}


def fat_tree():
    """Returns a rail-optimised fabric in ibsim's format, with two of one node's cables swapped."""
    ports = defaultdict(dict)

    def cable(*ends):
        for (name, port), far in (ends, ends[::-1]):
            ports[name][port] = far

    for block in range(BLOCKS):
        for rail in range(RAILS):
            for spine in range(SPINES):
                uplink = f"leaf-{block}-{rail}", NODES_A_BLOCK + spine + 1
                cable(uplink, (f"spine-{spine}", block * RAILS + rail + 1))
            for place in range(NODES_A_BLOCK):
                node = f"n{block * NODES_A_BLOCK + place}"
                leaf = f"leaf-{block}-{SWAPPED.get((node, rail), rail)}"
                cable((leaf, place + 1), (f"{node} mlx5_{rail}", 1))
    return "\n".join(
        f'{"Hca" if " " in name else "Switch"}\t{max(own)} "{name}"\n'
        + "".join(f'[{port}]\t"{far}"[{at}]\n' for port, (far, at) in sorted(own.items()))
        for name, own in ports.items()
    )


@contextmanager
def simulator(directory):
    """Yields a function that runs a program as one HCA. The sockets are in a namespace of ours."""
    packages.need("ibsim-utils", "libumad2sim0", "infiniband-diags")
    [library] = Path("/usr/lib").glob("**/umad2sim/libumad2sim.so")
    (directory / "net").write_text(fat_tree())
    command = ["unshare", "--net", "ibsim", "-s", "-n", directory / "net"]
    with Process(command, directory / "ibsim.log") as process:

        def run(hca, *program, stdin=""):
            enter = ["nsenter", f"--target={process.pid}", "--net"]
            settings = ["env", f"LD_PRELOAD={library}", f"SIM_HOST={hca}"]
            command = [*enter, *settings, *program]
            return subprocess.check_output(command, input=stdin, text=True, cwd=directory)

        eventually(lambda: "sim:ctl" in Path(f"/proc/{process.pid}/net/unix").read_text())
        yield run


def test_the_leaves_are_ibnetdiscovers_and_two_swapped_cables_are_named(tmp_path):
    child = sys.executable, "-m", "dra_driver.agent.fabric.query_child", "/"
    with simulator(tmp_path) as run:
        listing = run("n0 mlx5_0", "ibnetdiscover", "--ports")
        cables = r"^CA .* - SW +\d+ +(\d+) (0x\w+) \( '(.*)' - '(.*)' \)"
        theirs = {hca: (g, leaf, port) for port, g, hca, leaf in re.findall(cables, listing, re.M)}
        question = json.dumps({"nic": ["ibsim0", 1, None]})
        answers = {hca: json.loads(run(hca, *child, stdin=question))["nic"] for hca in theirs}
    ours = {hca: documents.read_neighbour(answer) for hca, answer in answers.items()}
    assert len(theirs) == BLOCKS * NODES_A_BLOCK * RAILS
    assert {hca: end[:3] for hca, end in ours.items()} == theirs

    nics = defaultdict(dict)
    for hca, end in ours.items():
        node, device = hca.split()
        nics[node][device] = Nic(device, device[-1], end)
    found = overview.build({node: RdmaNodeStatus(nics=own) for node, own in nics.items()}, {}, {})
    assert [(each.subject, each.message.rpartition(": ")[2]) for each in found.findings] == [
        ("n1/mlx5_0", "move the cable to leaf-0-0 port 2"),
        ("n1/mlx5_1", "move the cable to leaf-0-1 port 2"),
    ]
    assert [len(nodes) for nodes in found.blocks().values()] == [NODES_A_BLOCK] * BLOCKS
    assert len({node.labels.fabric for node in found.nodes}) == 1
