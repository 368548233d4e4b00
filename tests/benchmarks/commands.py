"""The CPU time of `status`, `fabric`, `explain` and `check` on a large cluster.

    python -m tests.benchmarks.commands [--nodes N]

Each command is a real process that prints to a pipe. The API server is a stand-in, which also
answers each check in place of the agents.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from dra_driver.cli import terminal
from tests.benchmarks.population import Population
from tests.benchmarks.stand_in_api import StandInApi
from tests.benchmarks.usage import AS_INSTALLED


def answer_checks(_, item):
    stats = {"sent": 10, "small": 10, "full": 10, "microseconds": 20}
    item["status"]["surveys"] = {
        name: {device: dict.fromkeys(test["peers"], stats) for device, test in tests.items()}
        for name, tests in item["spec"].get("checks", {}).items()
    }


def commands(population):
    short, selective = population.waiting[:2]
    return {
        "status": ["status"],
        "fabric": ["fabric"],
        "explain, of a pod that needs too many NICs": ["explain", "-n", *short],
        "explain, of a pod whose selector fits no NIC": ["explain", "-n", *selective],
        "check, of 32 nodes": ["check", *population.nodes[:32]],
        "check, of every node": ["check", "--timeout=600"],
    }


def cpu_seconds_of(arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "dra_driver", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | AS_INSTALLED)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=5000, help="at least 100 (default: 5000)")
    nodes = max(100, parser.parse_args().nodes)
    with tempfile.TemporaryDirectory() as name, StandInApi() as api:
        print(f"Loading {nodes} nodes into a stand-in API server", file=sys.stderr)
        population = Population(Path(name, "host"), nodes)
        population.load_into(api)
        api.on_write = answer_checks
        kubeconfig = f"--kubeconfig={api.write_kubeconfig(Path(name, 'config'))}"
        for command in ("status", "fabric", "explain", "check"):  # This writes their bytecode.
            cpu_seconds_of([command, "--help"])
        rows = [
            [title, f"{cpu_seconds_of([*arguments, kubeconfig]):.2f}"]
            for title, arguments in commands(population).items()
        ]
    print(terminal.table([f"{nodes} NODES", "CPU, S"], rows))


if __name__ == "__main__":
    main()
