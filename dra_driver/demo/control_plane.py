"""A real Kubernetes control plane, as local processes."""

import base64
import http.client
import json
import os
import secrets
import socket
import ssl
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from dra_driver.demo import binaries
from dra_driver.demo.process import Process
from dra_driver.model import Error

_SERVICE_RANGE = "10.96.0.0/16"
# Node lifecycle is left out: it would taint every Node that has no kubelet, and evict its pods.
_CONTROLLERS = (
    "clusterrole-aggregation-controller",
    "daemonset-controller",
    "deployment-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "replicaset-controller",
    "resourceclaim-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "validatingadmissionpolicy-status-controller",
)


class ControlPlane:
    """ControlPlane runs etcd, the API server, the scheduler and the controller manager.

    `users` maps more user names to their groups; `tokens` then has a token for each. `kubelets`
    says that every Node has a real kubelet, and turns on the controllers and taints that need one.
    """

    def __init__(
        self,
        directory: Path,
        *,
        feature_gates: Mapping[str, bool] = {},
        scheduler: bool = True,
        controller_manager: bool = True,
        apiserver_args: Sequence[str] = (),
        users: Mapping[str, Sequence[str]] = {},
        kubelets: bool = False,
        address: str = "127.0.0.1",
        port: int | None = None,
        progress: binaries.Progress | None = None,
    ) -> None:
        self.directory = directory.absolute()
        self.kubeconfig = self.directory / "admin.kubeconfig"
        # The API server makes this pair itself, which spares users a need for openssl.
        self.ca_file = self.directory / "certs" / "apiserver.crt"
        self._key_file = self.ca_file.with_suffix(".key")
        self._users = {"admin": ["system:masters"], **users}
        self.tokens = {user: secrets.token_hex(24) for user in self._users}
        self._feature_gates = dict(feature_gates)
        self._apiserver_args = apiserver_args
        self._kubelets = kubelets
        self._address = address
        self._progress = progress

        components = ["etcd", "kube-apiserver"]
        components += ["kube-scheduler"] if scheduler else []
        components += ["kube-controller-manager"] if controller_manager else []
        self._components = components
        self._processes: dict[str, Process] = {}
        self._etcd_port, self._peer_port, self._scheduler_port, spare = _free_ports(4)
        self._port = port or spare
        self.url = f"https://{address}:{self._port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns when every component is ready for work."""
        for name in (*self._components, "kubectl"):
            binaries.find(name, self._progress)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_private(
            self.directory / "tokens.csv",
            "".join(
                f'{self.tokens[user]},{user},{user},"{",".join(groups)}"\n'
                for user, groups in self._users.items()
            ),
        )
        try:
            self._start_etcd()
            self.start_apiserver()
            self.write_kubeconfig(self.kubeconfig, self.tokens["admin"])
            self._start_clients()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        # The state is disposable, and a graceful API server waits a minute for open watches.
        while self._processes:
            self._processes.popitem()[1].kill()

    def check(self) -> None:
        """Raises, with the end of its log, if a component has exited."""
        for process in self._processes.values():
            process.check()

    def start_apiserver(self) -> None:
        """Starts the API server, always on the same port and data, and waits until it is ready."""
        if "kube-apiserver" in self._processes:
            return
        args = [
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            f"--bind-address={self._address}",
            f"--advertise-address={self._address}",
            f"--secure-port={self._port}",
            f"--cert-dir={self.ca_file.parent}",
            "--endpoint-reconciler-type=none",  # an Endpoints object cannot hold a loopback address
            f"--service-cluster-ip-range={_SERVICE_RANGE}",
            f"--token-auth-file={self.directory / 'tokens.csv'}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self._key_file}",
            f"--service-account-signing-key-file={self._key_file}",
            "--kubelet-preferred-address-types=InternalIP",
        ]
        if not self._kubelets:
            args.append("--disable-admission-plugins=TaintNodesByCondition")
        if self._feature_gates.get("DRADeviceTaints"):
            # The scheduler then lists DeviceTaintRules, and never syncs if they are not served.
            args.append("--runtime-config=resource.k8s.io/v1alpha3=true")
        self._spawn("kube-apiserver", *args, self._gates_flag(), *self._apiserver_args)
        self._wait("kube-apiserver", self._port, "/readyz")
        self._wait("kube-apiserver", self._port, "/api/v1/namespaces/default")

    def stop_apiserver(self) -> None:
        """Kills the API server, as a crash would."""
        if process := self._processes.pop("kube-apiserver", None):
            process.kill()

    def write_kubeconfig(self, path: Path, token: str, server: str | None = None) -> Path:
        """Writes a kubeconfig for `token`. `server` replaces the URL, say with a proxy's."""
        cluster = {"server": server or self.url}
        if cluster["server"].startswith("https:"):
            authority = base64.b64encode(self.ca_file.read_bytes()).decode()
            cluster["certificate-authority-data"] = authority
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        }
        _write_private(path, json.dumps(config, indent=2) + "\n")
        return path

    def kubectl(self, *args: str, stdin: str | None = None) -> str:
        """Runs kubectl as the administrator, and returns its output."""
        result = subprocess.run(
            [
                binaries.find("kubectl"),
                f"--kubeconfig={self.kubeconfig}",
                f"--cache-dir={self.directory / 'kubectl-cache'}",
                *args,
            ],
            input=stdin or "",
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise Error(f"kubectl {' '.join(args)} failed: {result.stderr.strip()}")
        return result.stdout

    def _start_etcd(self) -> None:
        client_url = f"http://127.0.0.1:{self._etcd_port}"
        peer_url = f"http://127.0.0.1:{self._peer_port}"
        self._spawn(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
            # A lone member still sits out one election timeout before it leads.
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ).wait_until(lambda: _answers(http.client.HTTPConnection("127.0.0.1", self._etcd_port, 5)))

    def _start_clients(self) -> None:
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", self._gates_flag()]
        if "kube-scheduler" in self._components:
            self._spawn(
                "kube-scheduler",
                *common,
                f"--bind-address={self._address}",
                f"--secure-port={self._scheduler_port}",
                f"--tls-cert-file={self.ca_file}",
                f"--tls-private-key-file={self._key_file}",
            )
        if "kube-controller-manager" in self._components:
            self._spawn(
                "kube-controller-manager",
                *common,
                "--secure-port=0",
                f"--controllers={'*' if self._kubelets else ','.join(_CONTROLLERS)}",
                f"--root-ca-file={self.ca_file}",
                f"--flex-volume-plugin-dir={self.directory / 'volume-plugins'}",  # it creates this
                "--kube-api-qps=200",
                "--kube-api-burst=400",
            )
            account = "/api/v1/namespaces/default/serviceaccounts/default"
            self._wait("kube-controller-manager", self._port, account)
        if "kube-scheduler" in self._components:
            self._wait("kube-scheduler", self._scheduler_port, "/readyz")

    def _gates_flag(self) -> str:
        gates = (f"{name}={str(on).lower()}" for name, on in self._feature_gates.items())
        return f"--feature-gates={','.join(gates)}"

    def _spawn(self, name: str, *args: str) -> Process:
        # etcd refuses to start when one of the user's ETCD_* variables shadows a flag.
        env = {key: value for key, value in os.environ.items() if not key.startswith("ETCD_")}
        process = Process([binaries.find(name), *args], self.directory / f"{name}.log", env=env)
        self._processes[name] = process
        return process

    def _wait(self, name: str, port: int, path: str) -> None:
        def ready() -> bool:
            self.check()
            try:
                context = ssl.create_default_context(cafile=self.ca_file)
            except OSError:  # not written yet
                return False
            connection = http.client.HTTPSConnection(
                self._address, port, timeout=5, context=context
            )
            # The scheduler cannot verify a token, and needs none for its health endpoints.
            token = {"Authorization": f"Bearer {self.tokens['admin']}"}
            return _answers(connection, path, token if port == self._port else {})

        self._processes[name].wait_until(ready)


def _answers(
    connection: http.client.HTTPConnection, path: str = "/health", headers: Mapping[str, str] = {}
) -> bool:
    with closing(connection):
        try:
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:  # all are held at once, so that they differ
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.chmod(0o600)
    path.write_text(text)
