"""The `kubernetes` package's ApiClient, which carries every request."""

import contextlib
import ssl
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import urllib3
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.utils.keepalive import tcp_keepalive_socket_options

from dra_driver.kube.credentials import Credentials

WARM = 4  # Bursts queue for this many connections, which is quicker than a handshake each.
FAILURES = (OSError, urllib3.exceptions.HTTPError, ApiException)

_KEPT = 32  # The pool also has to take back the connection of every watch.
_CONNECT_SECONDS = 5


class Connections:
    """Connections sends requests as raw JSON, with no retry. Threads can share it."""

    def __init__(self, credentials: Credentials) -> None:
        login = urllib3.util.parse_url(credentials.proxy or "").auth
        proxy_headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
        settings = Configuration(
            host=credentials.server.rstrip("/"),
            verify_ssl=credentials.tls.verify_mode != ssl.CERT_NONE,
            tls_server_name=credentials.server_name,
            proxy=credentials.proxy or "",
            no_proxy="",
            proxy_headers={name.title(): value for name, value in proxy_headers.items()},
            retries=False,
            connection_pool_maxsize=_KEPT,
            # These find a dead API server in half a minute, where a silent watch would wait on.
            socket_options=tcp_keepalive_socket_options(idle=15, interval=5, count=3),
        )
        self._api = ApiClient(settings)
        # Configuration has no setting for the context, which is what admits older clusters' CAs.
        self._api.rest_client.pool_manager.connection_pool_kw["ssl_context"] = credentials.tls
        if not settings.verify_ssl:  # The kubeconfig asked for this, so it needs no warning.
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)

    @contextlib.contextmanager
    def exchange(
        self, method: str, path: str, body: object, headers: Mapping[str, str], timeout: float
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Raises one of FAILURES. `body` is a JSON value or None."""
        response = self._api.call_api(
            method,
            self._api.configuration.host + path,
            header_params=dict(headers),
            body=body,
            _request_timeout=(_CONNECT_SECONDS, timeout),
        ).response
        try:
            yield response
        finally:
            # A response that was read whole has given its connection back already.
            response.close()
            response.release_conn()
