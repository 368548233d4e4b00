"""Runs `kubectl rdma` as its user does: through the real kubectl and the installed plugin."""

import json
import subprocess
import sys
from pathlib import Path

from dra_driver.demo import binaries
from dra_driver.demo.process import Process


class Plugin:
    def __init__(self, kubeconfig, home):
        self._home = home
        self._env = {"PATH": str(Path(sys.executable).parent), "KUBECONFIG": str(kubeconfig)}
        self._env["HOME"] = str(home)
        # The installed script would otherwise import the checkout that it was installed from.
        self._env["PYTHONPATH"] = str(Path(__file__).resolve().parents[2])

    def __call__(self, *arguments, exits=0):
        return self.kubectl("rdma", *arguments, exits=exits)

    def kubectl(self, *arguments, exits=0):
        result = self._run(*arguments, exits=exits)
        return result.stderr if exits else result.stdout

    def report(self, *arguments, exits=0):
        """Returns the output of a command that exits with 1 when it finds a fault."""
        return self._run("rdma", *arguments, exits=exits).stdout

    def _run(self, *arguments, exits):
        command = [binaries.find("kubectl"), *arguments]
        result = subprocess.run(command, env=self._env, capture_output=True, text=True)
        print("$ kubectl", *arguments, f"\n{result.stdout}{result.stderr}")
        assert result.returncode == exits
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "-o", "json"))

    def start(self, *arguments):
        command = [binaries.find("kubectl"), "rdma", *arguments]
        return Process(command, self._home / f"{arguments[0]}.log", env=self._env)
