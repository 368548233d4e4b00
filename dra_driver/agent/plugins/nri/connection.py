"""Stays connected to the container runtime, and answers each of its calls in time."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from dra_driver.agent.nri_status import NriStatus
from dra_driver.agent.plugins.nri import ttrpc
from dra_driver.model import Error
from dra_driver.rpc import nri_pb2, ttrpc_pb2
from dra_driver.runtime import exhaustion
from dra_driver.runtime.logs import one_line

log = logging.getLogger(__name__)

T = TypeVar("T")

NAME = "rdma-dra"
_INDEX = "80"  # late, so that a memlock limit from another plugin is there to be seen
_PLUGIN = nri_pb2.DESCRIPTOR.services_by_name["Plugin"]
_RUNTIME = nri_pb2.DESCRIPTOR.services_by_name["Runtime"]
_DEFAULT_TIMEOUT_SECONDS = 2.0
# A late answer is worse than an error: the runtime drops the plugin and starts the pod without it.
_SHARE_OF_TIMEOUT = 0.5
_HANDSHAKE_SECONDS = 30
MAX_JOBS = 64
_RETRY_SECONDS = 0.5
# Many nodes have no NRI at all, so a socket that stays away is looked for less often.
_RESTART_SECONDS = 30.0
_ABSENT_SECONDS = 2.0


class OverdueError(Error):
    """OverdueError means that the work goes on, for the runtime's next try to find done."""


class Deadline:
    """Deadline is how long one call of the runtime may still take."""

    def __init__(self, seconds: float, jobs: dict[object, threading.Thread] | None = None) -> None:
        """`jobs` is shared by all calls, and has the work that has outlasted earlier ones."""
        self.subject = ""  # The UID of the pod that the call is about.
        self._end = time.monotonic() + seconds
        self._jobs = {} if jobs is None else jobs

    def run(self, what: str, work: Callable[[], T]) -> T:
        """Does `work` in another thread, and waits for it only as long as the runtime will.

        A retry waits for the same work on the same `subject`, so a stuck kernel call gathers no
        threads.
        """
        future: Future[T] = Future()

        def settle() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                if time.monotonic() > self._end:
                    log.warning("%s failed: %s", what, error)
                future.set_exception(error)

        if earlier := self._jobs.get((what, self.subject)):
            self._wait_for(earlier)
        for key in [key for key, thread in self._jobs.items() if not thread.is_alive()]:
            del self._jobs[key]
        if (what, self.subject) not in self._jobs and len(self._jobs) < MAX_JOBS:
            thread = threading.Thread(target=settle, name="nri-call", daemon=True)
            thread.start()
            self._jobs[what, self.subject] = thread
            self._wait_for(thread)
        if not future.done():
            raise OverdueError(f"{what} is taking a while; the kubelet will try again")
        return future.result()

    def _wait_for(self, thread: threading.Thread) -> None:
        thread.join(max(0, self._end - time.monotonic()))


class Connection:
    """Connection routes each call to the servicer's method of that name, with a Deadline.

    A method runs on the thread that reads the socket, so may block only through its Deadline.
    """

    def __init__(self, path: Path, servicer: object, status: NriStatus) -> None:
        self._path = path
        self._jobs: dict[object, threading.Thread] = {}
        self._servicer = servicer
        self._status = status

    def run(self, stop: threading.Event) -> None:
        answered_at = time.monotonic()
        while not stop.is_set():
            cause = "the runtime closed the connection"
            try:
                self._serve()
            except OSError as error:
                cause = error.strerror or str(error)
            except Error as error:
                cause = str(error)
            finally:  # An unexpected error ends the connection too, and the runner then retries.
                if self._status.connected:
                    answered_at = time.monotonic()
                if not stop.is_set():
                    self._status.set_disconnected(
                        f"NRI is not connected at {self._path} ({cause}): enable NRI in the "
                        "container runtime, or correct --nri-socket"
                    )
            restarting = time.monotonic() - answered_at < _RESTART_SECONDS
            stop.wait(_RETRY_SECONDS if restarting or self._path.exists() else _ABSENT_SECONDS)

    def _serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as handle:
            handle.settimeout(_HANDSHAKE_SECONDS)
            handle.connect(str(self._path))
            peer = ttrpc.Connection(handle)
            peer.call(ttrpc.Channel.RUNTIME, _registration())
            for message in peer.messages():
                if message.kind == ttrpc.Kind.REQUEST:
                    self._answer(peer, message)
                    handle.settimeout(None if self._status.connected else _HANDSHAKE_SECONDS)
                elif message.kind == ttrpc.Kind.RESPONSE and message.response().status.code:
                    raise Error(f"registration was refused: {message.response().status.message}")

    def _answer(self, peer: ttrpc.Connection, message: ttrpc.Message) -> None:
        call = message.request()
        if call.service != _PLUGIN.full_name or call.method not in _PLUGIN.methods_by_name:
            peer.refuse(
                message, ttrpc.Code.UNIMPLEMENTED, one_line(f"{call.service}.{call.method}")
            )
            return
        try:
            with exhaustion.refusing():
                response = self._dispatch(call)
        except Exception as error:  # whatever went wrong, the pod must not start without its NIC
            log.warning("%s: %s", call.method, error, exc_info=not isinstance(error, Error))
            peer.refuse(message, ttrpc.Code.FAILED, one_line(f"{NAME}: {error}"))
            return
        if isinstance(response, nri_pb2.SynchronizeResponse) and not response.more:
            log.info("connected to NRI at %s", self._path)
            self._status.set_connected()
        peer.answer(message, response.SerializeToString())

    def _dispatch(self, call: ttrpc_pb2.Request) -> Message:
        deadline = Deadline(
            _SHARE_OF_TIMEOUT * (call.timeout_nano / 1e9 or _DEFAULT_TIMEOUT_SECONDS), self._jobs
        )
        request = GetMessageClass(_PLUGIN.methods_by_name[call.method].input_type)
        response: Message = getattr(self._servicer, call.method)(
            request.FromString(call.payload), deadline
        )
        return response


def _registration() -> ttrpc_pb2.Request:
    request = nri_pb2.RegisterPluginRequest(plugin_name=NAME, plugin_idx=_INDEX)
    return ttrpc_pb2.Request(
        service=_RUNTIME.full_name, method="RegisterPlugin", payload=request.SerializeToString()
    )
