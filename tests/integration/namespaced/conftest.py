"""These tests run through ../test_in_namespaces.py, and never in the machine's own namespaces."""

import os
import subprocess

import pytest

from tests.integration.namespaced.namespaces import Namespace

if os.environ.get("TESTS_NAMESPACED"):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def new_netns(tmp_path):
    made = []

    def make() -> Namespace:
        made.append(Namespace(tmp_path / f"netns-{len(made)}"))
        return made[-1]

    yield make
    for namespace in made:
        namespace.destroy()


@pytest.fixture
def switch(new_netns) -> Namespace:
    namespace = new_netns()
    namespace.ip("link add name fabric up type bridge")
    return namespace


@pytest.fixture
def host_netns(new_netns, switch) -> Namespace:
    """The node's namespace. The test's own stands for the agent's pod."""
    namespace = new_netns()
    for name in ("rdma0", "rdma1"):
        namespace.add_nic(name, switch)
    return namespace
