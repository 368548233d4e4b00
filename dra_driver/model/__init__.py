"""The driver's nouns, as frozen values with no I/O."""

from dra_driver.model.attributes import (
    ATTRIBUTES,
    DRIVER,
    MAX_ATTRIBUTE_LENGTH,
    NUMA_NODE,
    PCI_BUS_ID,
    PCIE_ROOT,
    STANDARD_ATTRIBUTES,
    UNHEALTHY_TAINT,
    WITHHELD_ANNOTATION,
    Value,
)
from dra_driver.model.config import Config, Group, Parameters, Pool
from dra_driver.model.devices import (
    Device,
    DeviceNode,
    Fault,
    Link,
    Offer,
    PortState,
    Reason,
    device_of,
)
from dra_driver.model.errors import Error, UsageError
from dra_driver.model.grants import (
    Attachment,
    Grant,
    Holding,
    Ref,
    Sandbox,
    claim_grant_id,
    unit_grant_id,
)
from dra_driver.model.network import HostRoute, Netdev, Network, Route

__all__ = [
    "ATTRIBUTES",
    "DRIVER",
    "MAX_ATTRIBUTE_LENGTH",
    "NUMA_NODE",
    "PCIE_ROOT",
    "PCI_BUS_ID",
    "STANDARD_ATTRIBUTES",
    "UNHEALTHY_TAINT",
    "WITHHELD_ANNOTATION",
    "Attachment",
    "Config",
    "Device",
    "DeviceNode",
    "Error",
    "Fault",
    "Grant",
    "Group",
    "Holding",
    "HostRoute",
    "Link",
    "Netdev",
    "Network",
    "Offer",
    "Parameters",
    "Pool",
    "PortState",
    "Reason",
    "Ref",
    "Route",
    "Sandbox",
    "UsageError",
    "Value",
    "claim_grant_id",
    "device_of",
    "unit_grant_id",
]
