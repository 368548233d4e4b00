"""The HTTP endpoint: /healthz, /readyz and /metrics."""

import socket
import socketserver
from collections.abc import Callable, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import prometheus_client

from dra_driver.model import Error

# Returns what is wrong; nothing means fine.
Check = Callable[[], Sequence[str]]


class ProbeServer(socketserver.ThreadingTCPServer):
    """ProbeServer answers the kubelet's probes and Prometheus's scrapes."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, address: tuple[str, int], *, health: Check, readiness: Check) -> None:
        self.checks = {"/healthz": health, "/readyz": readiness}
        host, port = address
        if not host and socket.has_dualstack_ipv6():
            host = "::"  # a pod's address may be of either family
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
        while True:  # serve_forever would wake twice a second to look for a shutdown
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            body = prometheus_client.generate_latest()
            self._reply(HTTPStatus.OK, body, "text/plain; version=0.0.4; charset=utf-8")
        elif check := self.server.checks.get(path):
            problems = check()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
            self._reply(status, "".join(f"{line}\n" for line in problems or ["ok"]).encode())
        else:
            self._reply(HTTPStatus.NOT_FOUND, b"try /healthz, /readyz or /metrics\n")

    def _reply(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        try:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # the prober gave up
            pass

    def log_message(self, format: str, *args: object) -> None:
        pass
