"""The process that is a running lab. It must start in a network namespace of its own.

Nothing names that namespace and every child dies with this process, so the bridges, taps, guests
and control plane all go when it does, even by SIGKILL.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.process import Process
from tests.e2e.lab import cache, machine, topology


def serve(variant: topology.Variant, kernel: Path, disks: list[Path], kept: bool) -> None:
    numbers = range(1, variant.nodes + 1)
    with cache.lock(variant.name), ExitStack() as stack:
        shutil.rmtree(variant.directory, ignore_errors=True)
        variant.share.mkdir(parents=True)
        for name in ("init.sh", "sealed_runc.py"):
            shutil.copy(cache.GUEST_FILES / name, variant.share)
        _make_networks(numbers)
        users = {number: f"system:node:{topology.node_name(number)}" for number in numbers}
        control_plane = ControlPlane(
            variant.directory / "control-plane",
            feature_gates=variant.feature_gates,
            users={user: ["system:nodes"] for user in users.values()},
            kubelets=True,
            address=topology.API_ADDRESS,
            port=443,
        )
        stack.enter_context(control_plane)

        cpu = machine.accelerator(kernel)
        guests = []
        for number in numbers:
            etc = machine.write_files(variant, number)
            control_plane.write_kubeconfig(etc / "kubeconfig", control_plane.tokens[users[number]])
            name = topology.node_name(number)
            command = machine.command(variant, number, kernel, disks, cpu)
            guests.append(Process(command, variant.directory / f"{name}.log", name=name))
            stack.callback(guests[-1].kill)

        state = {
            "pid": os.getpid(),
            "kept": kept,
            "nodes": variant.nodes,
            "kubeconfig": str(control_plane.kubeconfig),
            "accelerator": cpu[1],
        }
        partial = variant.directory / "state.partial"
        partial.write_text(json.dumps(state))
        stack.callback(partial.rename(variant.directory / "state.json").unlink)
        while True:
            for part in (control_plane, *guests):
                part.check()
            time.sleep(1)


def _make_networks(numbers: range) -> None:
    commands = ["link set lo up"]
    for network in topology.NETWORKS:
        commands.append(f"link add {network} up type bridge")
        for number in numbers:
            commands.append(f"tuntap add {network}-{number} mode tap")
            commands.append(f"link set {network}-{number} master {network} up")
    commands.append(f"address add {topology.GATEWAY}/24 dev eth0")
    commands.append(f"address add {topology.API_ADDRESS}/32 dev lo")
    for number in numbers:
        commands.append(f"route add {topology.pod_subnet(number)} via {topology.address(number)}")
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    order = json.loads(sys.argv[1])
    serve(
        topology.Variant(**order["variant"]),
        Path(order["kernel"]),
        [Path(disk) for disk in order["disks"]],
        order["kept"],
    )
