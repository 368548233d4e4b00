"""Runs the tests in namespaced/, which make real netdevs, as root of a user namespace.

A process with threads cannot enter one, hence the second pytest. To run some of them alone:

    python -m tests.integration.test_in_namespaces -k move
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# In a PID namespace, all that the tests started ends with them.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]


def _run(*options: str) -> int:
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options]
    return subprocess.call(
        [*_UNSHARE, "--mount-proc", *command, str(Path(__file__).with_name("namespaced"))],
        env={
            **os.environ,
            "TESTS_NAMESPACED": "1",
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        },
    )


@pytest.mark.timeout(1200)  # Each test of that folder has its own limit.
def test_networking_on_real_netdevs(tmp_path_factory):
    assert _run("-q", f"--basetemp={tmp_path_factory.mktemp('ns')}") == 0, (
        "see the captured output. These tests need iproute2, and unprivileged user namespaces "
        "(on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
    )


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))
