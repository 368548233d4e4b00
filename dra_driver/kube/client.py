"""Requests to the API server, as plain JSON."""

import contextlib
import json
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Generic, TypeVar, cast
from urllib.parse import quote, urlencode

import prometheus_client
import tenacity
import urllib3

from dra_driver import __version__
from dra_driver.kube import connections, decoding, dra_objects, objects
from dra_driver.kube.credentials import Credentials
from dra_driver.model import DRIVER, Error
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

Object = dict[str, Any]  # This is for JSON that we write. What we read has a TypedDict.
T = TypeVar("T")

# The kubelet gives a prepare 45 s, so one that meets a silent server can still tell it why.
_TIMEOUT_SECONDS = 10.0
_PAGE = 500
_SLOT_SECONDS = 1.0

_WRITES = prometheus_client.Counter(
    "rdma_dra_api_writes", "Writes sent to the API server", ["resource", "method", "code"]
)


@dataclass(frozen=True)
class Resource(Generic[T]):
    """Resource is one kind of API object. Its type parameter is the TypedDict that it reads as."""

    api_version: str
    plural: str
    shape: Any = field(default=None, compare=False)  # See `only`.

    def only(self, shape: Any) -> "Resource[T]":
        """Lets lists skip the fields that this TypedDict lacks. Never write such an object back."""
        return Resource(self.api_version, self.plural, shape)

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        parts = ["apis" if "/" in self.api_version else "api", self.api_version]
        parts += ["namespaces", _segment(namespace)] if namespace else []
        parts += [self.plural, _segment(name), subresource]
        return "/" + "/".join(filter(None, parts))


def _segment(name: str) -> str:
    """Keeps any name in its place in a path, where the server then refuses a bad one."""
    return quote(name, safe=":", errors="replace") if name.strip(".") else "%252E" * len(name)


NODES = Resource[objects.Node]("v1", "nodes")
PODS = Resource[objects.Pod]("v1", "pods")
EVENTS = Resource[objects.Event]("v1", "events")
CONFIG_MAPS = Resource[objects.ConfigMap]("v1", "configmaps")
LEASES = Resource[objects.Lease]("coordination.k8s.io/v1", "leases")
IP_ADDRESSES = Resource[objects.IPAddress]("networking.k8s.io/v1", "ipaddresses")
SERVICE_CIDRS = Resource[objects.ServiceCIDR]("networking.k8s.io/v1", "servicecidrs")
CLAIMS = Resource[dra_objects.ResourceClaim]("resource.k8s.io/v1", "resourceclaims")
CLAIM_TEMPLATES = Resource[dra_objects.ResourceClaimTemplate](
    "resource.k8s.io/v1", "resourceclaimtemplates"
)
DEVICE_CLASSES = Resource[dra_objects.DeviceClass]("resource.k8s.io/v1", "deviceclasses")
SLICES = Resource[dra_objects.ResourceSlice]("resource.k8s.io/v1", "resourceslices")
RDMA_NODES = Resource[objects.RdmaNode](f"{DRIVER}/v1alpha1", "rdmanodes")
# A cluster serves this kind in one of these versions, or in none.
TAINT_RULES = tuple(
    Resource[dra_objects.DeviceTaintRule](f"resource.k8s.io/{version}", "devicetaintrules")
    for version in ("v1", "v1beta2", "v1alpha3")
)


class ApiError(Error):
    """The API server refused a request. With `status` 0, it did not answer at all."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or self.status >= 500


class Client:
    """Client reads and writes API objects, and raises ApiError for every failure.

    It is safe to share between threads. It repeats a request only with a new token after a 401, and
    leaves other retries to `retry_forever`.
    """

    def __init__(self, credentials: Credentials) -> None:
        self.server = credentials.server.rstrip("/")
        self.namespace = credentials.namespace
        self._authorization = credentials.authorization
        self._slots = threading.Semaphore(connections.WARM)
        self._connections = connections.Connections(credentials)

    def get(self, resource: Resource[T], name: str, namespace: str = "") -> T:
        return self.request("GET", resource, resource.path(namespace, name))

    def find(self, resource: Resource[T], name: str, namespace: str = "") -> T | None:
        """Returns None if there is no such object."""
        try:
            return self.get(resource, name, namespace)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def pages(
        self, resource: Resource[T], namespace: str = "", **query: str
    ) -> Iterator[objects.Page[T]]:
        query["limit"] = str(_PAGE)
        shape = resource.shape and cast(Any, objects.Page)[resource.shape]
        paged = Resource[objects.Page[T]](resource.api_version, resource.plural, shape)
        while True:
            page = self.request("GET", paged, resource.path(namespace), query=query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def list(self, resource: Resource[T], namespace: str = "", **query: str) -> Iterator[T]:
        for page in self.pages(resource, namespace, **query):
            yield from page["items"] or ()

    def first_served(
        self, versions: Iterable[Resource[T]], *, required: bool = False, **query: str
    ) -> Resource[T] | None:
        """Returns the first version of an optional kind that the cluster has.

        If we may not list it, a caller that has not `required` it gets None, and the user is told.
        """
        for resource in versions:
            try:
                self.request("GET", resource, resource.path(), query={**query, "limit": "1"})
                return resource
            except ApiError as error:
                if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                    raise
                # RBAC also refuses a kind that does not exist, so only discovery can tell.
                if error.status == HTTPStatus.NOT_FOUND or not self._serves(resource):
                    continue
                if required:
                    raise
                log.warning("you may not list %s, so this leaves them out", resource.plural)
                break
        return None

    def _serves(self, resource: Resource[T]) -> bool:
        group = self.find(Resource[Object](resource.api_version, ""), "") or {}
        return any(each["name"] == resource.plural for each in group.get("resources") or ())

    def user(self) -> Object:
        """Returns whom the server takes this client for."""
        reviews = Resource[Object]("authentication.k8s.io/v1", "selfsubjectreviews")
        return dict(self.create(reviews, {"metadata": {}})["status"]["userInfo"])

    def version(self) -> str:
        reply = self.request("GET", Resource[Object]("", "version"), "/version")
        return str(reply.get("gitVersion", ""))

    def release(self) -> tuple[int, int]:
        """Returns the server's major and minor version, or zeros if it does not tell them."""
        try:
            version = self.version()
        except ApiError as error:
            if error.transient:
                raise
            return 0, 0
        found = re.match(r"v(\d+)\.(\d+)", version)
        return (int(found[1]), int(found[2])) if found else (0, 0)

    def text(self, path: str, **query: str) -> str:
        """Returns a reply that is not JSON, such as a pod's log."""
        with self._send("GET", path, query=query) as response:
            return response.read().decode(errors="replace")

    def create(self, resource: Resource[T], body: Object, **query: str) -> T:
        path = resource.path(body["metadata"].get("namespace", ""))
        return self.request("POST", resource, path, body=body, query=query)

    def replace(self, resource: Resource[T], body: Object, subresource: str = "") -> T:
        metadata = body["metadata"]
        path = resource.path(metadata.get("namespace", ""), metadata["name"], subresource)
        return self.request("PUT", resource, path, body=body)

    def merge(self, resource: Resource[T], body: Object, subresource: str = "") -> T:
        """Sends a JSON merge patch to the object that `body` names."""
        return self._patch(resource, body, subresource, "application/merge-patch+json", {})

    def apply(self, resource: Resource[T], body: Object, manager: str, subresource: str = "") -> T:
        """Sends a forced server-side apply."""
        query = {"fieldManager": manager, "force": "true"}
        return self._patch(resource, body, subresource, "application/apply-patch+yaml", query)

    def delete(
        self, resource: Resource[T], name: str, namespace: str = "", **preconditions: str
    ) -> None:
        """Succeeds if the object is already gone."""
        body = {"preconditions": preconditions}
        try:
            self.request("DELETE", resource, resource.path(namespace, name), body=body)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def watch(
        self, resource: Resource[T], namespace: str, version: str, seconds: int, **query: str
    ) -> Iterator[objects.WatchEvent[T]]:
        """Yields the events after `version`, until the server ends the watch after `seconds`."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        query["timeoutSeconds"] = str(seconds)
        path = resource.path(namespace)
        with self._send("GET", path, query=query, timeout=seconds + _TIMEOUT_SECONDS) as response:
            for event in map(decoding.loads, response):
                if event["type"] == "ERROR":
                    code, message = event["object"].get("code", 500), event["object"].get("message")
                    raise ApiError(code, f"watch {path}: {message}")
                yield event

    def request(self, method: str, resource: Resource[T], path: str, **options: Any) -> T:
        status = 0
        # If the warm connections stay busy, one stuck request must not hold up another.
        has_slot = self._slots.acquire(timeout=_SLOT_SECONDS)
        try:
            with self._send(method, path, **options) as response:
                reply: T = decoding.loads(response.read(), resource.shape)
            status = response.status
            return reply
        except ApiError as error:
            status = error.status
            raise
        finally:
            if has_slot:
                self._slots.release()
            if method != "GET":
                _WRITES.labels(resource.plural, method, str(status)).inc()

    def _patch(
        self,
        resource: Resource[T],
        body: Object,
        subresource: str,
        kind: str,
        query: Mapping[str, str],
    ) -> T:
        metadata = body["metadata"]
        path = resource.path(metadata.get("namespace", ""), metadata["name"], subresource)
        return self.request("PATCH", resource, path, body=body, query=query, content_type=kind)

    @contextlib.contextmanager
    def _send(
        self,
        method: str,
        path: str,
        *,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        timeout: float = _TIMEOUT_SECONDS,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Yields a successful response. A failure to read it becomes an ApiError too."""
        url = f"{path}?{urlencode(query)}" if query else path
        headers = {"Accept": "application/json", "User-Agent": f"rdma-dra/{__version__}"}
        if body is not None:
            headers["Content-Type"] = content_type
        for refused in (False, True):  # after a 401 the token on disk may be newer than ours
            if authorization := self._authorization(refused):
                headers["Authorization"] = authorization
            try:
                with self._connections.exchange(method, url, body, headers, timeout) as response:
                    if response.status < HTTPStatus.MULTIPLE_CHOICES:
                        yield response
                        return
                    refusal = _refusal(method, path, response)
            except connections.FAILURES as error:
                message = f"no answer from the API server at {self.server} ({error})"
                raise ApiError(0, message) from error
            except ValueError as error:
                raise ApiError(0, f"{self.server} did not answer {path} with JSON") from error
            if refusal.status != HTTPStatus.UNAUTHORIZED:
                break
        raise refusal


def _refusal(method: str, path: str, response: urllib3.BaseHTTPResponse) -> ApiError:
    data = response.read()
    try:
        detail = json.loads(data)["message"]
    except (ValueError, LookupError, TypeError):
        detail = data[:200].decode(errors="replace").strip()
    delay = response.headers.get("Retry-After", "")
    message = f"{method} {path} got {response.status}: {detail}"
    return ApiError(response.status, message, min(int(delay), 30) if delay.isdecimal() else 0)


def backoff(ceiling: float) -> Callable[[tenacity.RetryCallState], float]:
    """Waits longer each time, with full jitter so that nodes spread out, and for Retry-After."""
    jittered = tenacity.wait_random_exponential(multiplier=0.2, max=ceiling)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return 0.05 + jittered(state) + (error.retry_after if isinstance(error, ApiError) else 0)

    return wait


def retry_forever(
    action: Callable[[], T], stop: threading.Event, last_error: LastError
) -> T | None:
    """Repeats `action` until it raises no ApiError, which `last_error` holds meanwhile.

    Returns None if `stop` came first.
    """

    def report(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        last_error.set(str(state.outcome.exception()))

    def sleep(seconds: float) -> None:
        stop.wait(seconds)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ApiError),
        wait=backoff(15),
        stop=tenacity.stop_when_event_set(stop),
        sleep=sleep,
        before_sleep=report,
        retry_error_callback=lambda _: None,
    )
    result = retrying(action)
    if not stop.is_set():
        last_error.clear()
    return result
