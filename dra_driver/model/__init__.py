"""The driver's nouns, as frozen values with no I/O."""

from dra_driver.model.attributes import (
    ATTRIBUTES,
    COMPUTE,
    DRIVER,
    FRONTEND,
    LATER_ATTRIBUTES,
    MAX_ATTRIBUTE_LENGTH,
    MAX_ATTRIBUTES,
    NUMA_NODE,
    PCI_BUS_ID,
    PCIE_ROOT,
    STANDARD_ATTRIBUTES,
    UNHEALTHY_TAINT,
    WITHHELD_ANNOTATION,
    Value,
)
from dra_driver.model.conditions import Condition, Conditions, Effect, Reason, Scope
from dra_driver.model.config import (
    ERRORS_PER_HOUR,
    Config,
    Group,
    Parameters,
    Pool,
    Vfs,
    VfSettings,
)
from dra_driver.model.devices import Device, DeviceNode, DeviceState, Link, PortState, device_of
from dra_driver.model.errors import Error, UsageError
from dra_driver.model.grants import (
    Attachment,
    Grant,
    GrantedDevice,
    Ref,
    Sandbox,
    claim_grant_id,
    unit_grant_id,
)
from dra_driver.model.network import (
    HOST_SUBNET,
    HostRoute,
    IpConfig,
    Netdev,
    Network,
    NextHop,
    Route,
    SavedRoute,
)
