import hypothesis
import pytest

from dra_driver.demo.hosts import HostTree
from tests.support.agent import Rig

# The same examples on every run, and no deadline: a busy machine must not fail a test.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def tree(tmp_path):
    return HostTree(tmp_path / "host")


@pytest.fixture
def rig(tmp_path, tree):
    with Rig(tmp_path) as rig:
        rig.tree = tree
        yield rig
