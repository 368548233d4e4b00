"""Installs the Debian packages that a test needs, without starting any daemon of theirs."""

import os
import subprocess
import tempfile
from pathlib import Path

# In these namespaces, a package's script finds no init system, no network, and a policy that
# forbids it to start a service. Whatever it starts all the same ends with them.
_INSTALL = """
apt-get update || true
apt-get install -y --no-install-recommends --download-only "$@"
unshare --mount --net --pid --fork --kill-child --mount-proc sh -ec '
    mount -t tmpfs none /run
    if [ -e /usr/sbin/policy-rc.d ]; then mount --bind "$POLICY" /usr/sbin/policy-rc.d; fi
    apt-get install -y --no-install-recommends --no-download "$@"
    if command -v systemctl; then for unit in "$@"; do systemctl disable "$unit" || true; done; fi
' sh "$@"
"""


def need(*packages):
    missing = [package for package in packages if not _is_installed(package)]
    if not missing:
        return
    assert os.geteuid() == 0, f"this test needs: apt-get install {' '.join(missing)}"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        policy = Path(directory, "policy-rc.d")
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        settings = {"DEBIAN_FRONTEND": "noninteractive", "POLICY": str(policy), "PATH": path}
        subprocess.run(
            ["sh", "-ec", _INSTALL, "sh", *missing], env=os.environ | settings, check=True
        )


def _is_installed(package):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"
