"""Creates the self-test's pods, talks to them, says why one does not start, and deletes them."""

import contextlib
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from dra_driver import __version__
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, EVENTS, PODS, ApiError, Client, Object, Resource
from dra_driver.selftest import manifests, messages
from dra_driver.selftest.messages import RUN_DOCTOR, Order, Stage, State
from dra_driver.selftest.nodes import Nic, Node
from dra_driver.selftest.report import Redactor, StepError

POLL_SECONDS = 0.5
_DELETE_ATTEMPTS = 5
_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


class Pods:
    """Pods has the two pods of one API's test. It waits at most `seconds` for each stage."""

    def __init__(self, client: Client, namespace: str, seconds: int, redact: Redactor) -> None:
        self._client, self._namespace = client, namespace
        self._seconds, self._redact = seconds, redact
        self._nodes: dict[str, Node] = {}  # By the name of the pod.
        self._created: list[tuple[Resource[Any], str]] = []

    @property
    def names(self) -> set[str]:
        return {f"{self._namespace}/{name}" for name in self._nodes}

    def create(self, node: Node, claimed: Sequence[Nic], limits: Mapping[str, int]) -> None:
        name = f"rdma-selftest-{secrets.token_hex(4)}"
        lifetime = self._seconds * len(Stage)
        self._nodes[name] = node
        pod = self._create(PODS, manifests.pod(node, self._namespace, name, limits, lifetime))
        if claimed:
            self._create(CLAIMS, manifests.claim(pod, claimed))

    def order(self, orders: Sequence[Order]) -> None:
        for name, order in zip(self._nodes, orders, strict=True):
            annotations = {manifests.ORDER_ANNOTATION: messages.encode(order)}
            metadata = {"namespace": self._namespace, "name": name, "annotations": annotations}
            self._client.merge(PODS, {"metadata": metadata})

    def reach(self, stage: Stage) -> list[State]:
        """Waits until both pods have ended a stage. Raises StepError if one cannot."""
        deadline = time.monotonic() + self._seconds
        return [self._await(name, stage, deadline) for name in self._nodes]

    def delete(self) -> bool:
        """Returns whether every deletion was accepted. A signal takes effect only afterwards."""
        with _signals_deferred():
            left = self._created
            for attempt in range(_DELETE_ATTEMPTS):
                time.sleep(attempt * POLL_SECONDS)
                if not (left := [each for each in left if not self._try_delete(*each)]):
                    break
        return not left

    def are_gone(self) -> bool:
        return not any(self._client.find(*each, self._namespace) for each in self._created)

    def _create(self, resource: Resource[Any], body: Object) -> Object:
        name = body["metadata"]["name"]
        # Nothing has this name yet. The request fails for a user who could not clean up.
        self._client.delete(resource, name, self._namespace)
        # The object is listed first, because a request that is cut short may still create it.
        self._created.append((resource, name))
        try:
            return cast(Object, self._client.create(resource, body))
        except ApiError as error:
            if not error.transient:
                self._created.pop()
            raise

    def _try_delete(self, resource: Resource[Any], name: str) -> bool:
        try:
            self._client.delete(resource, name, self._namespace)
        except ApiError:
            return False
        return True

    def _await(self, name: str, stage: Stage, deadline: float) -> State:
        label = self._nodes[name].label
        while True:
            late = time.monotonic() > deadline
            try:
                pod = self._client.find(PODS, name, self._namespace)
                if not pod or "deletionTimestamp" in pod["metadata"]:
                    raise StepError(f"the pod on {label} was deleted", "run the test again")
                if fields.finished(pod):
                    raise self._why_ended(cast(Object, pod), label)
                running = pod.get("status", {}).get("phase") == "Running"
                state = messages.last(State, self._log(name)) if running else None
            except ApiError as error:
                if late or not error.transient:
                    raise
            else:
                if state and state.stage >= stage:
                    return state
                if late and running:
                    cause = f"the pod on {label} did not end the stage {stage.name.lower()}"
                    cure = "check dmesg there for a driver or firmware fault, or raise --timeout"
                    raise StepError(f"{cause} within {self._seconds} s", cure)
                if late:
                    raise self._why_pending(cast(Object, pod), label)
            time.sleep(POLL_SECONDS)

    def _log(self, name: str) -> str:
        path = PODS.path(self._namespace, name, "log")
        return self._client.text(path, container=manifests.CONTAINER, tailLines="50")

    def _why_ended(self, pod: Object, label: str) -> StepError:
        status, ended = pod["status"], _container_state(pod).get("terminated", {})
        said = (status.get("message") or ended.get("message") or "").strip()
        if "unknown command peer" in said:
            cure = f"upgrade the chart to {__version__} or later"
            return StepError(f"the agent's image on {label} is too old for this test", cure)
        reason = status.get("reason") or ended.get("reason") or status["phase"]
        last_line = self._redact(said.rpartition("\n")[2])
        return StepError(f"the pod on {label} ended with {reason}: {last_line}", RUN_DOCTOR)

    def _why_pending(self, pod: Object, label: str) -> StepError:
        cause = f"the pod on {label} is still Pending after {self._seconds} s"
        if not pod["spec"].get("nodeName"):
            said = next((c.get("message") for c in pod["status"].get("conditions", ())), None)
            return StepError(
                f"{cause}. The scheduler says: {self._redact(said or 'nothing')}",
                "check that the node has room for a pod, and that no job has just taken its NICs",
            )
        if (reason := _container_state(pod).get("waiting", {}).get("reason")) in _IMAGE_REASONS:
            return StepError(
                f"{cause}, as it cannot get the agent's image ({reason})",
                "leave out --namespace, or copy the agent's pull secrets into that namespace",
            )
        if warning := self._last_warning(pod):
            return StepError(f"{cause}. Its last warning is: {self._redact(warning)}", RUN_DOCTOR)
        return StepError(
            f"{cause}, with no warning", "check the node's kubelet, or raise --timeout"
        )

    def _last_warning(self, pod: Object) -> str:
        selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
        selector += ",reason!=FailedScheduling"  # The pod waited for its claim to be created.
        events = list(self._client.list(EVENTS, self._namespace, fieldSelector=selector))
        return events[-1].get("message", "") if events else ""


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(2 * POLL_SECONDS)
    return met


def _container_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in statuses if each["name"] == manifests.CONTAINER), {})


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
