"""Withholds every device while NVIDIA's Network Operator is replacing the RDMA driver."""

from dra_driver.agent.monitor.node_watch import NodeWatch
from dra_driver.model import DeviceState, Fault, Reason

LABEL = "network.nvidia.com/operator.mofed.wait"
_NOT_READY = Fault(
    Reason.DRIVER_NOT_READY,
    f"the Network Operator's driver is not ready, as this Node has the label {LABEL}=true: "
    "look at the operator's driver pod on this node",
)


class DriverGate:
    """DriverGate is the fault source for that label. The reload takes ib_core, and so every NIC."""

    def __init__(self, node: NodeWatch) -> None:
        self.changed = node.changed
        self._watch = node

    def fault(self, state: DeviceState) -> Fault | None:
        return _NOT_READY if is_closed(self._watch) else None


def is_closed(watch: NodeWatch) -> bool:
    node = watch.node
    return node is not None and node.labels.get(LABEL) == "true"
