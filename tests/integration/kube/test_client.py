"""The API client's connections, against the real API server."""

import base64
import dataclasses
import json
import socket
import socketserver
import ssl
import threading

import pytest

from dra_driver.kube import credentials
from dra_driver.kube.client import ApiError, Client
from tests.support.cluster import NAMESPACES


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that knows CONNECT."""

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.heads.append(head)
        host, _, port = head.split()[1].rpartition(":")
        with socket.create_connection((host, int(port))) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(upstream, self.request), daemon=True).start()
            pump(self.request, upstream)


def pump(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
    except OSError:
        pass


def client(cluster, **changes):
    return Client(dataclasses.replace(credentials.load(str(cluster.plane.kubeconfig)), **changes))


def test_requests_share_one_connection_through_a_proxy(cluster):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.heads, proxy.daemon_threads, proxy.block_on_close = [], True, False
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        api = client(cluster, proxy=f"http://me:s%40cret@127.0.0.1:{proxy.server_address[1]}")
        assert api.find(NAMESPACES, "no-such") is None
        assert api.get(NAMESPACES, "default")["metadata"]["name"] == "default"
        proxy.shutdown()
    (head,) = proxy.heads
    assert "Proxy-Authorization: Basic bWU6c0BjcmV0" in head


@pytest.mark.parametrize(
    "changes",
    [{"tls": ssl.create_default_context()}, {"server_name": "another.example"}],
    ids=["unknown-ca", "wrong-name"],
)
def test_a_server_that_cannot_prove_itself_is_refused(cluster, changes):
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        client(cluster, **changes).get(NAMESPACES, "default")


def test_a_pod_uses_its_service_account_and_reads_a_new_token_after_a_401(
    cluster, tmp_path, monkeypatch
):
    kubeconfig = json.loads(cluster.plane.kubeconfig.read_text())
    server = kubeconfig["clusters"][0]["cluster"]
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(server["certificate-authority-data"]))
    (tmp_path / "namespace").write_text("team")
    (tmp_path / "token").write_text("expired")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", server["server"].rpartition(":")[2])
    loaded = credentials.load()
    api = Client(loaded)
    with pytest.raises(ApiError, match="401"):
        api.get(NAMESPACES, "default")
    (tmp_path / "token").write_text(kubeconfig["users"][0]["user"]["token"] + "\n")
    assert api.get(NAMESPACES, "default")["metadata"]["name"] == "default"
    assert api.namespace == "team"
    assert not loaded.tls.verify_flags & ssl.VERIFY_X509_STRICT
