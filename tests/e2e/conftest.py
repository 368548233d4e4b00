"""Fixtures for tests against real nodes. They need root; tests/e2e/lab has the machinery."""

import re
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.e2e import fabric
from tests.e2e.lab import lifecycle, report, topology
from tests.e2e.lab.cluster import Lab

_TIMEOUT = 900
_ORDER = (
    "test_exclusive.py",
    "test_bandwidth.py",
    "test_vfs.py",
    "test_diagnose.py",
    "test_fabric.py",
    "test_release.py",
    "test_reload.py",
)
_BOOTED = pytest.StashKey[list[Lab]]()


@pytest.fixture(scope="session")
def lab_turn() -> Iterator[None]:
    """Waits until no other test run on this machine is using a lab."""
    with lifecycle.turn():
        yield


@pytest.fixture(scope="session")
def cluster(lab_turn: None, pytestconfig: pytest.Config) -> Iterator[Lab]:
    """Two nodes, for set-up that outlives a test, such as installing the chart."""
    with _use(topology.STANDARD, pytestconfig) as lab:
        yield lab


@pytest.fixture(scope="module")
def exclusive_cluster(lab_turn: None, pytestconfig: pytest.Config) -> Iterator[Lab]:
    """A separate cluster of one node, with a newer kernel in exclusive RDMA netns mode."""
    with _use(topology.EXCLUSIVE, pytestconfig) as lab:
        yield lab


@pytest.fixture(scope="module")
def own_lab(lab_turn: None, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """A separate cluster of the module's VARIANT, with one namespace for all its tests."""
    with _use(request.module.VARIANT, request.config) as lab:
        yield from _with_namespace(lab, request.module.VARIANT.name)


@pytest.fixture(scope="session")
def _fabric(lab_turn: None, pytestconfig: pytest.Config) -> Iterator[tuple[Lab, ExitStack]]:
    with ExitStack() as stack:
        lab = stack.enter_context(_use(topology.FABRIC, pytestconfig))
        stack.enter_context(fabric.switches(lab))
        yield lab, stack


@pytest.fixture(scope="module")
def fabric_cluster(_fabric: tuple[Lab, ExitStack], request: pytest.FixtureRequest) -> Iterator[Lab]:
    """A separate cluster of three nodes. It ends with the last module that uses it."""
    lab, stack = _fabric
    yield lab
    users = [item for item in request.session.items if "fabric_cluster" in item.fixturenames]
    if users[-1].path == request.path:
        stack.close()


@pytest.fixture(scope="class")
def fabric_class_lab(fabric_cluster: Lab, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """`fabric_cluster`, with one namespace for all the tests of a class."""
    yield from _with_namespace(fabric_cluster, request.node.name)


@pytest.fixture
def fabric_lab(fabric_cluster: Lab, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """`fabric_cluster`, with a namespace of this test's own as the default."""
    yield from _with_namespace(fabric_cluster, request.node.name)


@pytest.fixture
def lab(cluster: Lab, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """`cluster`, with a namespace of this test's own as the default."""
    yield from _with_namespace(cluster, request.node.name)


@pytest.fixture
def exclusive_lab(exclusive_cluster: Lab, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """`exclusive_cluster`, with a namespace of this test's own as the default."""
    yield from _with_namespace(exclusive_cluster, request.node.name)


@pytest.fixture(scope="module")
def new_namespace(cluster: Lab) -> Callable[[str], AbstractContextManager[Lab]]:
    """Gives a fixture what `lab` gives a test, for pods that serve several tests."""
    return partial(contextmanager(_with_namespace), cluster)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # A lab of a module's own comes and goes before the shared one boots, to have the CPU to itself.
    items.sort(key=lambda item: _ORDER.index(item.path.name) if item.path.name in _ORDER else 99)
    # Set-up is not timed: it includes a cold build, and waiting for another user of the lab.
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent) and not item.get_closest_marker(
            "timeout"
        ):
            item.add_marker(pytest.mark.timeout(_TIMEOUT, func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Function,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    if result.failed:
        # After a failure in set-up, such as of the chart's install, the test has no lab yet.
        own = [value for value in (item.funcargs or {}).values() if isinstance(value, Lab)]
        labs = own or item.config.stash.get(_BOOTED, [])
        for lab in {lab.pid: lab for lab in labs}.values():
            result.sections.extend(report.sections(lab))
    return result


@contextmanager
def _use(variant: topology.Variant, config: pytest.Config) -> Iterator[Lab]:
    booted = config.stash.setdefault(_BOOTED, [])
    with lifecycle.use(variant) as lab:
        booted.append(lab)
        yield lab
        booted.remove(lab)


def _with_namespace(cluster: Lab, test: str) -> Iterator[Lab]:
    label = re.sub("[^a-z0-9]+", "-", test.lower())[:40].strip("-")
    lab = cluster.in_namespace(f"{label}-{secrets.token_hex(2)}")
    lab.kubectl("create", "namespace", lab.namespace)
    lab.wait_for(lambda: lab.get("serviceaccount", "default"), "the default service account")
    yield lab
    # The next test needs the devices back, but need not wait for the namespace itself to go.
    lab.kubectl("delete", "namespace", lab.namespace, "--wait=false")
    lab.kubectl("delete", "pods", "--all", "--now", "--wait=false")
    lab.wait_for(lambda: not lab.get("pods,resourceclaims")["items"], "the test's pods to go")
