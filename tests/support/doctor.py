"""A healthy node for `rdma-dra doctor` to examine, and the means to break it."""

import contextlib
import io
import json
import socket
from pathlib import Path

from dra_driver.cli.main import main
from dra_driver.demo.hosts import HostTree, write

CONTAINERD_CONFIG = "etc/containerd/config.toml"


def doctor(*arguments):
    """The exit status and the findings."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", "-o", "json", *map(str, arguments)])
    return status, json.loads(output.getvalue())["findings"]


def only(findings, check):
    """The one finding of a check that is not ok, with all its words in `text`."""
    [found] = [f for f in findings if f["check"] == check and f["status"] != "ok"]
    return {**found, "text": f"{found['message']} -> {found['cure']}"}


def statuses(findings, check):
    return {finding["status"] for finding in findings if finding["check"] == check}


class Node(contextlib.ExitStack):
    """Two InfiniBand NICs, a kubelet, and containerd 2 with its defaults.

    It is laid out as the agent's pod sees it: the host's files are below proc/1/root.
    """

    def __init__(self, directory: Path):
        super().__init__()
        self.directory = directory
        self.host = HostTree(directory / "host")
        self.files = self.host.root / "proc/1/root"
        self.kubelet_dir = directory / "k"
        self.cdi_dir = directory / "cdi"
        self.nri_socket = directory / "nri.sock"
        self.flags = []
        for n in range(2):
            self.host.add_nic(f"mlx5_{n}", f"0000:1{n}:00.0", netdev=f"ib{n}")
        for path in (self.files / "etc", self.files / "var"):
            path.mkdir(parents=True)
        (self.files / "var/run").symlink_to("/run")
        self.mount("run/cdi", self.cdi_dir)
        self.mount("var/lib/kubelet/plugins_registry", self.kubelet_dir / "plugins_registry")
        for name in ("device-plugins", "pod-resources"):
            self.listen(self.kubelet_dir / name / "kubelet.sock")
        self.listen(self.nri_socket)
        self.add_process(10, "/usr/bin/kubelet")
        self.set_containerd(2)

    def mount(self, on_host, in_pod):
        (self.files / on_host).mkdir(parents=True)
        in_pod.parent.mkdir(parents=True, exist_ok=True)
        in_pod.unlink(missing_ok=True)
        in_pod.symlink_to(self.files / on_host)

    def listen(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        server = self.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(path))
        server.listen()
        return server

    def add_process(self, pid, *arguments, **files):
        directory = self.host.root / f"proc/{pid}"
        write(directory, files)
        directory.mkdir(exist_ok=True)
        (directory / "cmdline").write_text("".join(f"{each}\0" for each in arguments))

    def set_containerd(self, major, config=None, *arguments, memlock=8 * 2**20):
        module = {1: "containerd/containerd", 2: "containerd/containerd/v2", None: "?"}[major]
        self.add_process(
            20,
            "/usr/bin/containerd",
            *arguments,
            exe=f"\x7fELF path\tgithub.com/{module}/cmd/containerd",
            limits=f"Max locked memory         {memlock}    {memlock}    bytes",
        )
        if config is not None:
            write(self.files, {CONTAINERD_CONFIG: config})

    def configure(self, *groups, **document):
        native = {"apiVersion": "rdma.dra.internal/v1alpha1", "kind": "NodeConfig"}
        write(self.directory, {"config": json.dumps(document or {**native, "groups": groups})})
        self.flags += ["--config", self.directory / "config"]

    @property
    def arguments(self):
        return [
            *(f"--host-root={self.host.root}", f"--kubelet-dir={self.kubelet_dir}"),
            *(f"--cdi-dir={self.cdi_dir}", f"--nri-socket={self.nri_socket}"),
            *map(str, self.flags),
        ]

    def findings(self):
        status, findings = doctor(*self.arguments)
        assert status == any(finding["status"] == "problem" for finding in findings)
        return findings

    def diagnosis(self, check):
        return only(self.findings(), check)

    def is_fine(self, check):
        return statuses(self.findings(), check) == {"ok"}
