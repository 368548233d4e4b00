"""The three-node lab's switches, the faults that tests give them, and what the driver then says."""

import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dra_driver.demo.process import Process
from dra_driver.model import device_of
from tests.e2e.lab.cluster import CommandError
from tests.support import packages

RAILS = ("rdma0", "rdma1")
# Runs a command where a netdev is, on the host or in a pod.
BESIDE = """
for each in /proc/1/ns/net /run/netns/*; do
  if nsenter -n$each ip link show {0} >/dev/null 2>&1; then exec nsenter -n$each {1}; fi
done
exit 1
"""


@contextmanager
def switches(lab):
    """Gives each rail's bridge the voice of a leaf switch."""
    packages.need("lldpd")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        directory.chmod(0o755)  # lldpd reads its config as a user of its own.
        for rail in RAILS:
            files, taps = directory / rail, ",".join(f"{rail}-{n.number}" for n in lab.nodes)
            config = files.with_suffix(".conf")
            config.write_text(
                f"configure system hostname leaf-{rail}\nconfigure lldp tx-interval 5\n"
                "configure lldp tx-hold 100\n"
            )
            flags = ["-d", "-I", taps, "-C", taps, "-O", config, "-u", files]
            stack.enter_context(
                Process(lab.command("lldpd", *flags), lab.directory / f"lldpd-{rail}.log")
            )
        yield


def nics(lab):
    items = lab.get("rdmanodes")["items"]
    return {
        f"{item['metadata']['name']}/{name}": nic
        for item in items
        for name, nic in (item["status"]["nics"] | item["status"].get("podNics", {})).items()
    }


def wait_sound(lab):
    def sound():
        found = nics(lab)
        for name, nic in found.items():
            assert len(nic["paths"]) >= 2 and set(nic["paths"].values()) == {"ok"}, (name, found)
            assert "verdict" not in nic, (name, found)
        assert len(found) >= 6 and not withheld(lab), found
        return True

    lab.wait_for(sound, "every NIC to reach its peers")


def withheld(lab):
    return {
        f"{item['spec']['nodeName']}/{device_of(device['name'])}": device["taints"][0]["value"]
        for item in lab.get("resourceslices")["items"]
        for device in item["spec"]["devices"] or ()
        if device.get("taints")
    }


def said(run, *arguments):
    """Returns what a command prints, even if it exits with a fault."""
    try:
        return run(*arguments)
    except CommandError as error:
        return error.output


@contextmanager
def black_hole(lab, node, rail):
    lab.run("ip", "link", "set", f"{rail}-{node.number}", "nomaster")
    try:
        yield "Unreachable"
    finally:
        lab.run("ip", "link", "set", f"{rail}-{node.number}", "master", rail)


def wait_withheld(lab, node, rail, reason):
    started, expected = time.monotonic(), {f"{node.name}/{rail}": reason}
    lab.wait_for(lambda: withheld(lab) == expected, f"only {expected} to be withheld")
    print(f"{expected} after {time.monotonic() - started:.1f} s")
