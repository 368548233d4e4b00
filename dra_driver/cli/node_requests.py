"""Asks agents through their RdmaNodes, waits for the answers, and removes the requests."""

import contextlib
import secrets
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from dra_driver.fabric import documents, inspections
from dra_driver.fabric.api import StatsByPeer, nic_id
from dra_driver.fabric.inspections import Inspection, InspectionRequest
from dra_driver.fabric.probe.path_tests import Plan
from dra_driver.kube.client import RDMA_NODES, ApiError, Client, Object
from dra_driver.model import Error

T = TypeVar("T")

POLL_SECONDS = 0.5
_ABANDONED_SECONDS = 900  # A command that was killed leaves its requests in the spec.
_WORKERS = 8
_ATTEMPTS = 3
# The CRD allows this many entries in each of these fields of one node's spec.
_ROOM = {"checks": 16, "inspections": inspections.MAX_REQUESTS}


class Answers(NamedTuple):
    """Answers is what arrived in time."""

    stats: dict[str, StatsByPeer]  # by NIC
    inspections: dict[str, Inspection]  # by node


def new_name() -> str:
    return f"check-{int(time.time())}-{secrets.token_hex(4)}"


def on_each(action: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """Makes one request for each name, several at a time."""
    names = list(names)
    with ThreadPoolExecutor(_WORKERS) as pool:
        return dict(zip(names, pool.map(action, names), strict=True))


def ask(
    client: Client, plan: Plan, pods: Mapping[str, InspectionRequest], seconds: float
) -> Answers:
    """Sends each node its tests and its inspection in one patch."""
    name = new_name()
    answers = Answers({}, {})
    removals: dict[str, Object] = {}

    def patch(node: str, spec: Object) -> Mapping[str, Any]:
        return client.merge(RDMA_NODES, {"metadata": {"name": node}, "spec": spec}).get("spec", {})

    def request(node: str) -> None:
        own: Object = {}
        if node in plan:
            own["checks"] = documents.write_tests({name: plan[node]})
        if node in pods:
            own["inspections"] = {name: documents.write_inspection_request(pods[node])}
        removals[node] = {field: {name: None} for field in own}
        stored: Mapping[str, Any] = {}
        for _ in range(_ATTEMPTS + 1):  # Another command may take the last place first.
            try:
                stored = patch(node, {f: surplus(stored, f, _ROOM[f] - 1) | own[f] for f in own})
            except ApiError as error:
                if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                    raise
                stored = client.get(RDMA_NODES, node).get("spec", {})
            else:
                removals[node] = {f: surplus(stored, f, _ROOM[f]) | {name: None} for f in own}
                return
        cure = "wait for other checks to end, and upgrade the chart if it is older than this CLI"
        raise Error(f"the RdmaNode {node} does not accept another check: {cure}")

    def has_answered(node: str) -> bool:
        status = client.get(RDMA_NODES, node).get("status", {})
        # The NICs are most of a status, and a large job would parse them again at each poll.
        results = documents.read_status({**status, "nics": {}}).test_results.get(name, {})
        answers.stats.update({nic_id(node, device): each for device, each in results.items()})
        if inspection := documents.read_inspection(status, name):
            answers.inspections[node] = inspection
        return results.keys() >= plan.get(node, {}).keys() and bool(inspection or node not in pods)

    def withdraw(node: str) -> None:
        with contextlib.suppress(ApiError):
            patch(node, removals[node])

    with exiting_on_signals():
        try:
            waiting = list(on_each(request, {**plan, **pods}))
            deadline = time.monotonic() + seconds
            while waiting and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                waiting = [n for n, done in on_each(has_answered, waiting).items() if not done]
        finally:
            # The requests' threads have ended, so no request can arrive after its withdrawal.
            on_each(withdraw, removals)
    return answers


def surplus(spec: Mapping[str, Any], field: str, room: int) -> Object:
    """Returns the patch that drops abandoned entries, and the oldest of those beyond `room`."""
    names = sorted(spec.get(field, {}), key=_began, reverse=True)
    abandoned = (each for each in names if time.time() - _began(each) > _ABANDONED_SECONDS)
    return dict.fromkeys([*abandoned, *names[room:]])


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Lets `finally` clauses run when a job's time limit or a closed terminal ends the command."""

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # `timeout` sends its signal twice.
        raise SystemExit(128 + number)

    numbers = (signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.signal(n, leave) for n in numbers if signal.getsignal(n) is signal.SIG_DFL}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _began(name: str) -> float:
    """Returns the Unix time in a check's name. Another tool's entry counts as a new one."""
    began = name.removeprefix("check-").partition("-")[0]
    return float(began) if began.isdecimal() else time.time()
