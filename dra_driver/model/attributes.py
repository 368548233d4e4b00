"""The names that the driver publishes."""

from collections.abc import Mapping

DRIVER = "rdma.dra.internal"
# On a ResourceSlice: a JSON list of the node's devices that cannot be claimed now, and why.
WITHHELD_ANNOTATION = f"{DRIVER}/withheld"
UNHEALTHY_TAINT = f"{DRIVER}/unhealthy"

PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
NUMA_NODE = "resource.kubernetes.io/numaNode"

Value = str | int | bool

# A CEL selector that reads a missing attribute aborts the whole allocation, so every device has
# all of these. Each maps to its value when unknown.
ATTRIBUTES: Mapping[str, Value] = {
    "rdmaDevice": "",
    "ifName": "",
    "linkLayer": "Unknown",
    "transport": "",
    "rateGbps": 0,
    "mtu": 0,
    "ports": 0,
    "vendorID": "",
    "deviceID": "",
    "kernelDriver": "",
    "firmware": "",
    "nodeGUID": "",
    "subnetPrefix": "",
    "pkeys": "",
    "isVF": False,
    "pfAddress": "",
    "defaultRoute": False,
    "pcieSwitch": "",
    "nearestGPU": "",
    "group": "",
    "shared": False,
}
# These are left out when unknown, so that matchAttribute never matches two unknowns.
STANDARD_ATTRIBUTES: Mapping[str, Value] = {PCIE_ROOT: "", PCI_BUS_ID: "", NUMA_NODE: 0}
# These are added in this order, when they are known and while the device has room for them.
LATER_ATTRIBUTES: Mapping[str, Value] = {"role": "", "rail": 0, "leafSwitch": "", "gpuDistance": ""}
MAX_ATTRIBUTES = 32  # A capacity counts as one too.
MAX_ATTRIBUTE_LENGTH = 64

COMPUTE, FRONTEND = "compute", "frontend"
