"""Finds the API server and the credentials for it, through `kubernetes.config`."""

import contextlib
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from kubernetes import config
from kubernetes.client import Configuration, rest

from dra_driver.model import UsageError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_LOOPBACK = "localhost,127.0.0.0/8,::1"


class NoCredentialsError(UsageError):
    """Nothing says where the API server is."""


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """Credentials says where the API server is, how to trust it and how to prove who we are.

    `authorization` returns the header's value, or "". Its argument says that the server refused
    the last one.
    """

    server: str
    tls: ssl.SSLContext
    authorization: Callable[[bool], str]
    namespace: str = "default"
    server_name: str | None = None
    proxy: str | None = None


def load(kubeconfig: str | None = None, context: str | None = None) -> Credentials:
    """Tries `kubeconfig`, $KUBECONFIG, the pod's service account and ~/.kube/config in turn."""
    path = kubeconfig or os.environ.get("KUBECONFIG", "")
    if not path and not context and os.environ.get("KUBERNETES_SERVICE_HOST"):
        try:
            return _read(_in_cluster, (SERVICE_ACCOUNT / "namespace").read_text().strip())
        except (OSError, config.ConfigException) as error:
            raise NoCredentialsError(
                f"this pod has no service account token in {SERVICE_ACCOUNT}: "
                "set automountServiceAccountToken, or pass --kubeconfig"
            ) from error
    if not path and not Path(path := os.path.expanduser("~/.kube/config")).exists():  # noqa: PTH111
        raise NoCredentialsError(
            "no API server is configured: pass --kubeconfig, set KUBECONFIG or run in a pod"
        )
    if not any(Path(part).is_file() for part in path.split(os.pathsep)):
        raise UsageError(
            f"the kubeconfig {path} does not exist: correct --kubeconfig or KUBECONFIG"
        )
    try:
        merged = config.kube_config.KubeConfigMerger(path).config
        chosen = config.kube_config.KubeConfigLoader(merged, context).current_context
        namespace = chosen["context"].get("namespace", "default")
        return _read(partial(_from_file, path, context), namespace)
    except Exception as error:  # The loader lets YAML, key, type and TLS errors through.
        cause = " ".join(str(error).split())
        command = "get-contexts" if context else "view"
        raise UsageError(
            f"cannot use the kubeconfig {path} ({cause}): check it with `kubectl config {command}`"
        ) from error


def contexts(kubeconfig: str | None = None) -> list[str]:
    """Returns the names of the kubeconfig's contexts, and none if it cannot be read."""
    try:
        return [each["name"] for each in config.list_kube_config_contexts(kubeconfig)[0]]
    except Exception:  # The loader lets YAML, key and type errors through.
        return []


def _in_cluster() -> Configuration:
    # A proxy that a cluster injects into every pod is for the outside, not for the API server.
    settings = Configuration(proxy="")
    files = (str(SERVICE_ACCOUNT / name) for name in ("token", "ca.crt"))
    config.incluster_config.InClusterConfigLoader(*files).load_and_set(settings)
    return settings


def _from_file(path: str, context: str | None) -> Configuration:
    settings = Configuration()
    config.load_kube_config(path, context, client_configuration=settings, persist_config=False)
    return settings


def _read(loader: Callable[[], Configuration], namespace: str) -> Credentials:
    settings = loader()
    url = urlsplit(settings.host)
    if url.scheme not in ("https", "http") or not url.hostname or url.port == 0:
        raise ValueError(f"its server {settings.host!r} is not an https:// URL")

    def authorization(refused: bool) -> str:
        nonlocal settings
        # The token's file can be caught in the middle of a swap, and the old token may still do.
        with contextlib.suppress(OSError, config.ConfigException):
            settings = loader() if refused else settings
            settings.auth_settings()  # This runs the library's own timed refresh.
        return str(settings.api_key.get("BearerToken", "")).strip()

    direct = rest.should_bypass_proxies(settings.host, f"{_LOOPBACK},{settings.no_proxy or ''}")
    return Credentials(
        server=settings.host,
        tls=_tls(settings),
        authorization=authorization,
        namespace=namespace,
        server_name=settings.tls_server_name,
        proxy=None if direct else settings.proxy,
    )


def _tls(settings: Configuration) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # Python 3.13 would refuse the CAs of older clusters, which lack key identifiers.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not settings.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    return context
