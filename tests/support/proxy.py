"""A proxy before the real API server, which counts requests and injects faults."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit


class Request(NamedTuple):
    method: str
    path: str
    authorization: str = ""

    @property
    def is_watch(self):
        return "watch=true" in self.path


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may block, return a status to answer with, or "drop" to hang up."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(plane.url).netloc
        self.tls = ssl.create_default_context(cafile=plane.ca_file)
        self.requests = []
        self.fault = lambda request: None
        self.watches = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def writes(self, resource=""):
        """Those that can change something, so not dry runs."""
        return [
            request
            for request in list(self.requests)
            if request.method != "GET" and resource in request.path and "dryRun" not in request.path
        ]

    def break_watches(self, *, expired=False):
        """Ends every open watch. With `expired`, as the API server does for too old a version."""
        for handler in list(self.watches):
            handler.end_watch(expired)

    def close(self):
        self.break_watches()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # killed agents reset their connections


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPSConnection(self.server.upstream, context=self.server.tls)
        self.expired = False
        with contextlib.closing(self.upstream):
            super().handle()

    def forward(self):
        request = Request(self.command, self.path, self.headers.get("Authorization", ""))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "drop":
            self.close_connection = True
        elif fault:
            self.reply(fault, json.dumps({"code": fault, "message": "injected"}).encode())
        else:
            headers = {key: value for key, value in self.headers.items() if key != "Host"}
            self.upstream.request(self.command, self.path, body, headers)
            response = self.upstream.getresponse()
            if request.is_watch and response.status == 200:
                self.stream(response)
            else:
                self.reply(response.status, response.read())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    def stream(self, response):
        self.close_connection = True
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.server.watches.add(self)
        try:
            with contextlib.suppress(OSError, http.client.HTTPException):
                for line in response:
                    self.chunk(line)
            if self.expired:
                status = {"kind": "Status", "code": 410, "message": "too old resource version"}
                self.chunk(json.dumps({"type": "ERROR", "object": status}).encode() + b"\n")
                self.chunk(b"")
        finally:
            self.server.watches.discard(self)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def end_watch(self, expired):
        self.expired = expired
        with contextlib.suppress(OSError, AttributeError, TypeError):
            socket.socket.shutdown(self.upstream.sock, socket.SHUT_RDWR)

    def log_message(self, *_):
        pass
