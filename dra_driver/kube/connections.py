"""Warm connections to the API server.

The claim's GET is half of a prepare. On http.client it is a sixth quicker than on urllib3.
"""

import base64
import contextlib
import http.client
import select
import socket
from collections.abc import Iterator, Mapping
from urllib.parse import unquote, urlsplit

from dra_driver.kube.credentials import Credentials

WARM = 4
FAILURES = (OSError, http.client.HTTPException)

_CONNECT_SECONDS = 5
# Keep-alives find a dead API server in half a minute, where a silent watch would wait for long.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Connections:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._server = urlsplit(credentials.server)
        self._idle: list[http.client.HTTPConnection] = []

    @contextlib.contextmanager
    def exchange(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        """Raises one of FAILURES. The connection is used again if the response is read whole."""
        connection = self._take() or self._connect()
        reusable = False
        try:
            connection.sock.settimeout(timeout)
            connection.request(method, self._server.path.rstrip("/") + path, body, headers)
            response = connection.getresponse()
            yield response
            reusable = response.isclosed() and not response.will_close
        finally:
            if reusable and len(self._idle) < WARM:
                self._idle.append(connection)
            else:
                connection.close()

    def _take(self) -> http.client.HTTPConnection | None:
        with contextlib.suppress(IndexError):
            while connection := self._idle.pop():
                poll = select.poll()
                poll.register(connection.sock, select.POLLIN)
                if not poll.poll(0):  # all that an idle connection can have to say is goodbye
                    return connection
                connection.close()
        return None

    def _connect(self) -> http.client.HTTPConnection:
        host, secure = self._server.hostname or "", self._server.scheme == "https"
        port = self._server.port or (443 if secure else 80)
        if self._credentials.proxy:
            connection = _through(self._credentials.proxy, host, port)
        else:
            connection = http.client.HTTPConnection(host, port, _CONNECT_SECONDS)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):  # `status` also runs on macOS
                connection.sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        if secure:
            name = self._credentials.server_name or host
            connection.sock = self._credentials.tls.wrap_socket(
                connection.sock, server_hostname=name
            )
        return connection


def _through(proxy_url: str, host: str, port: int) -> http.client.HTTPConnection:
    proxy = urlsplit(proxy_url)
    connection = http.client.HTTPConnection(
        proxy.hostname or "", proxy.port or 80, _CONNECT_SECONDS
    )
    secret = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    login = {"Proxy-Authorization": f"Basic {base64.b64encode(secret).decode()}"}
    connection.set_tunnel(host, port, login if proxy.username else None)
    return connection
