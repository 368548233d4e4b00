"""The lab's variants, and its names and addresses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tests.e2e.lab import cache

# The API server owns the address of the `kubernetes` Service, so pods need no kube-proxy.
API_ADDRESS = "10.96.0.1"
GATEWAY = "10.77.0.1"
SHELL_PORT = 2323
# Each is a bridge on the host and a netdev on every node. The last has no RDMA device at boot.
NETWORKS = ("eth0", "rdma0", "rdma1", "spare0")
RDMA_DEVICES = {"rxe0": "rdma0", "rxe1": "rdma1"}

FEATURE_GATES = {
    "DRAConsumableCapacity": True,
    "DRADeviceTaints": True,
    "DRAExtendedResource": True,
    "ResourceHealthStatus": True,
}


@dataclass(frozen=True)
class Variant:
    name: str
    nodes: int
    kernel_suite: str
    rdma_netns: str
    feature_gates: Mapping[str, bool] = field(default_factory=FEATURE_GATES.copy)
    sriov: bool = False  # The last network's NIC is an igb, which has VFs.

    @property
    def directory(self) -> Path:
        """The state and logs of its latest run."""
        return cache.DIRECTORY / "run" / self.name

    @property
    def share(self) -> Path:
        """What its nodes see as /lab."""
        return self.directory / "share"


STANDARD = Variant("standard", nodes=2, kernel_suite="trixie", rdma_netns="shared")
# Blame needs two witnesses. The other tests do without the cost of a third guest.
FABRIC = Variant("fabric", nodes=3, kernel_suite="trixie", rdma_netns="shared")
# A slow NIC is blamed only against three partners.
BANDWIDTH = Variant("bandwidth", nodes=4, kernel_suite="trixie", rdma_netns="shared")
SRIOV = Variant("sriov", nodes=2, kernel_suite="trixie", rdma_netns="shared", sriov=True)
# Soft-RoCE in trixie's own kernel cannot move to another network namespace.
EXCLUSIVE = Variant("exclusive", nodes=1, kernel_suite="trixie-backports", rdma_netns="exclusive")
VARIANTS = {each.name: each for each in (STANDARD, FABRIC, BANDWIDTH, SRIOV, EXCLUSIVE)}


def node_name(number: int) -> str:
    return f"node{number}"


def address(number: int, network: str = "eth0") -> str:
    """A node's address on a network. Each is a /24."""
    if network == "eth0":
        return f"10.77.0.{10 + number}"
    return f"10.78.{NETWORKS.index(network) - 1}.{number}"


def pod_subnet(number: int) -> str:
    return f"10.244.{number}.0/24"
