import hypothesis
import pytest

from dra_driver.demo.hosts import HostTree

# The same examples on every run, and no deadline: a busy machine must not fail a test.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def tree(tmp_path):
    return HostTree(tmp_path / "host")
