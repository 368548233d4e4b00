"""NCCL, Mooncake and NIXL in pods. The programs that drive them are in programs/."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.e2e import driver
from tests.e2e.lab import topology, wheels, wire

_WHEELS = {"nccl": wheels.nccl, "mooncake": wheels.inference, "nixl": wheels.inference}
_PROGRAMS = Path(__file__).with_name("programs")
_MOUNT = "/consumers"


def with_libraries(manifest):
    """The pod gets the driver's image, which has Python and rdma-core, and what `command` needs."""
    spec = driver.with_doctor(manifest)["spec"]
    source = {"path": f"/lab{_MOUNT}", "type": "DirectoryOrCreate"}
    spec["volumes"] = [{"name": "consumers", "hostPath": source}]
    mount = {"name": "consumers", "mountPath": _MOUNT, "readOnly": True}
    spec["containers"][0]["volumeMounts"] = [mount]
    return manifest


def command(lab, library):
    """Puts a library in the guests' shared folder, and returns the command for its receiver.

    The sender adds the receiver's pod IP. With `--forever`, both go on and print each round.
    """
    shared, unpacked = lab.directory / f"share{_MOUNT}", _WHEELS[library]()
    shared.mkdir(exist_ok=True)
    if not (shared / unpacked.name).exists():
        lab.run("cp", "--archive", "--link", unpacked, shared)
    lab.run("cp", "--recursive", _PROGRAMS, shared)
    return f"python3 {_MOUNT}/programs/over_{library}.py"


def run(lab, library, receiver, sender, prefix=""):
    """Moves one round of data, and returns what each pod printed."""
    program = f"{prefix} timeout 150 {command(lab, library)} 2>&1"
    address = lab.get("pod", receiver)["status"]["podIP"]
    with ThreadPoolExecutor() as pool:
        ends = {
            receiver: pool.submit(lab.exec, receiver, program),
            sender: pool.submit(lab.exec, sender, f"{program} {address}"),
        }
    for name, end in ends.items():
        print(f"{name}:\n{end.exception() or end.result()}")
    return {name: end.result() for name, end in ends.items()}


@contextmanager
def capture(lab, node):
    """Yields a set, which at the end has each RC packet's netdev, source, destination and DSCP."""
    cables = {f"{netdev}-{node.number}": netdev for netdev in topology.RDMA_DEVICES.values()}
    listen = lab.command(sys.executable, "-I", wire.__file__, *cables)
    packets = set()
    with subprocess.Popen(listen, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
        assert listener.stdout.readline() == b"listening\n"
        yield packets
        for cable, source, destination, traffic_class in json.loads(listener.communicate()[0]):
            packets.add((cables[cable], source, destination, traffic_class >> 2))
