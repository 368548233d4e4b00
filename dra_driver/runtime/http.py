"""The HTTP endpoint: /healthz, /readyz and /metrics."""

import contextlib
import logging
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

import prometheus_client

from dra_driver.model import Error
from dra_driver.runtime import logs

log = logging.getLogger(__name__)

Check = Callable[[], Sequence[str]]  # It returns what is wrong, and nothing if all is well.

MAX_CONNECTIONS = 32
MAX_HEAD_BYTES = 8192
_HEAD_SECONDS = 5.0
_REPLY_SECONDS = 10.0
_SCRAPES = 2  # Each holds a whole reply in memory, and reads every counter.


class ProbeServer(socketserver.ThreadingTCPServer):
    """ProbeServer answers probes and scrapes. Any pod can reach it, so all its costs are capped.

    When it is full, the oldest connection makes way: a probe asks at once, and so is never that
    one.
    """

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], *, health: Check, readiness: Check) -> None:
        self.checks = {"/healthz": health, "/readyz": readiness}
        self.scrapes = threading.Semaphore(_SCRAPES)
        self._open: dict[socket.socket, None] = {}
        self._threads_left = threading.Semaphore(2 * MAX_CONNECTIONS)
        host, port = address
        if not host and socket.has_dualstack_ipv6():
            host = "::"  # A pod's address may be of either family.
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise Error(
                f"cannot listen on {address[0]}:{port} ({error.strerror}): "
                "choose another --http-address"
            ) from error

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def run(self) -> None:
        while True:  # serve_forever would wake twice a second to look for a shutdown.
            self.handle_request()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            time.sleep(0.1)  # With no descriptor to spare, the socket stays readable.
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        for oldest in list(self._open)[: -(MAX_CONNECTIONS - 1)]:
            self._open.pop(oldest, None)
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._threads_left.acquire()
        self._open[request] = None
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._open.pop(request, None)
        self._threads_left.release()
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), OSError) and error:
            log.warning("cannot answer an HTTP request: %r", error)


class _Handler(socketserver.BaseRequestHandler):
    server: ProbeServer
    request: socket.socket

    def handle(self) -> None:
        method, target, *_ = (*self._head().split(maxsplit=2), "", "")
        path = target.partition("?")[0]
        if method != "GET":
            self._reply(HTTPStatus.BAD_REQUEST, b"send a GET with under 8 KiB of headers\n")
        elif path == "/metrics":
            self._scrape()
        elif check := self.server.checks.get(path):
            problems = check()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
            text = "".join(f"{logs.printable(line)}\n" for line in problems or ["ok"])
            self._reply(status, text.encode())
        else:
            self._reply(HTTPStatus.NOT_FOUND, b"try /healthz, /readyz or /metrics\n")

    def _head(self) -> str:
        """Returns "" unless the whole head comes in time. http.server limits each line alone."""
        head, deadline = b"", time.monotonic() + _HEAD_SECONDS
        while b"\n\n" not in head.replace(b"\r", b""):
            self.request.settimeout(max(0.001, deadline - time.monotonic()))
            if len(head) >= MAX_HEAD_BYTES or not (
                more := self.request.recv(MAX_HEAD_BYTES - len(head))
            ):
                return ""
            head += more
        return head.decode("latin-1")

    def _scrape(self) -> None:
        if not self.server.scrapes.acquire(timeout=1):
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"too many scrapes at once\n")
            return
        try:
            self._reply(HTTPStatus.OK, prometheus_client.generate_latest(), "; version=0.0.4")
        finally:
            self.server.scrapes.release()

    def _reply(self, status: HTTPStatus, body: bytes, version: str = "") -> None:
        head = (
            f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
            f"Content-Type: text/plain{version}; charset=utf-8\r\n\r\n"
        )
        self.request.settimeout(_REPLY_SECONDS)
        self.request.sendall(head.encode() + body)
