"""Finds the API server, and the credentials for it."""

import base64
import os
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from dra_driver.model import UsageError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_SECONDS = 60  # the kubelet replaces a projected token minutes before it expires


class NoCredentialsError(UsageError):
    """Nothing says where the API server is."""


@dataclass(frozen=True, kw_only=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    # Gives the Authorization header, or "". Its argument says that the last one was refused.
    authorization: Callable[[bool], str]
    namespace: str = "default"
    server_name: str | None = None
    proxy: str | None = None


def load(kubeconfig: str | None = None) -> Credentials:
    """From `kubeconfig`, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    path = kubeconfig or os.environ.get("KUBECONFIG", "")
    if not path and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return _in_cluster()
    if not path and not Path(path := os.path.expanduser("~/.kube/config")).exists():  # noqa: PTH111
        raise NoCredentialsError(
            "no API server is configured: pass --kubeconfig, set KUBECONFIG or run in a pod"
        )
    if not any(Path(part).is_file() for part in path.split(os.pathsep)):
        raise UsageError(
            f"the kubeconfig {path} does not exist: correct --kubeconfig or KUBECONFIG"
        )
    try:
        found = _from_token_kubeconfig(path) or _from_any_kubeconfig(path)
        url = urlsplit(found.server)
        if url.scheme not in ("https", "http") or not url.hostname or url.port == 0:
            raise ValueError(f"its server {found.server!r} is not an https:// URL")
        if found.proxy and not found.proxy.startswith("http://"):
            raise ValueError("only an http:// proxy is supported")
        return found
    except Exception as error:  # the loader lets YAML, key, type and TLS errors through
        cause = " ".join(str(error).split())
        raise UsageError(
            f"cannot use the kubeconfig {path} ({cause}): check it with `kubectl config view`"
        ) from error


def _in_cluster() -> Credentials:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    try:
        return Credentials(
            server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
            tls=_tls(file=str(SERVICE_ACCOUNT / "ca.crt")),
            authorization=_TokenFile(SERVICE_ACCOUNT / "token"),
            namespace=(SERVICE_ACCOUNT / "namespace").read_text().strip(),
        )
    except OSError as error:
        raise NoCredentialsError(
            f"this pod has no service account token in {SERVICE_ACCOUNT}: "
            "set automountServiceAccountToken, or pass --kubeconfig"
        ) from error


def _from_token_kubeconfig(path: str) -> Credentials | None:
    """Handles a daemon's kubeconfig, a server and a token, without the 20 MiB of `kubernetes`."""
    try:
        document = yaml.safe_load(Path(path).read_bytes())
        context = _entry(document, "context", document["current-context"])
        cluster = _entry(document, "cluster", context["cluster"])
        user = _entry(document, "user", context["user"])
    except (OSError, LookupError, TypeError):
        return None
    plain = {"server", "certificate-authority", "certificate-authority-data"}
    if set(cluster) - plain or set(user) not in ({"token"}, {"tokenFile"}):
        return None
    folder = Path(path).parent
    file = cluster.get("certificate-authority")
    data = base64.b64decode(cluster.get("certificate-authority-data", "")).decode()
    return Credentials(
        server=cluster["server"],
        tls=_tls(file=file and str(folder / file), data=data),
        authorization=(
            _TokenFile(folder / user["tokenFile"])
            if "tokenFile" in user
            else lambda _: f"Bearer {user['token']}"
        ),
        namespace=context.get("namespace", "default"),
    )


def _entry(document: Any, kind: str, name: str) -> Mapping[str, Any]:
    entries = {entry["name"]: entry[kind] for entry in document[f"{kind}s"]}
    return dict(entries[name])


def _from_any_kubeconfig(path: str) -> Credentials:
    """Handles client certificates, exec plugins, proxies and merged files."""
    import kubernetes

    settings = kubernetes.client.Configuration()
    kubernetes.config.load_kube_config(path, client_configuration=settings, persist_config=False)
    _, current = kubernetes.config.list_kube_config_contexts(path)
    tls = _tls(file=settings.ssl_ca_cert)
    if not settings.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)

    def authorization(_refused: bool) -> str:
        return str(settings.auth_settings().get("BearerToken", {}).get("value") or "")

    return Credentials(
        server=settings.host,
        tls=tls,
        authorization=authorization,
        namespace=current["context"].get("namespace", "default"),
        server_name=settings.tls_server_name,
        proxy=None if _is_direct(settings.host) else settings.proxy,
    )


def _is_direct(server: str) -> bool:
    """Whether to pass the proxy by, as kubectl would."""
    import urllib.request

    host = urlsplit(server).hostname or ""
    return host in ("localhost", "127.0.0.1", "::1") or bool(urllib.request.proxy_bypass(host))


def _tls(*, file: str | None = None, data: str = "") -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=file, cadata=data or None)
    # Python 3.13 would refuse the CAs of older clusters, which lack key identifiers.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class _TokenFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = path.read_text().strip()
        self._read_at = time.monotonic()

    def __call__(self, refused: bool) -> str:
        if refused or time.monotonic() - self._read_at > _TOKEN_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._token = self._path.read_text().strip() or self._token
            except OSError:  # caught in the middle of a swap: the old token may still do
                self._read_at -= _TOKEN_SECONDS
        return f"Bearer {self._token}"
