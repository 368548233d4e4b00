"""Makes a DeviceTaintRule count for extended resources, as the scheduler makes it for claims."""

import threading
from collections.abc import Callable

from dra_driver.kube.client import TAINT_RULES, Client
from dra_driver.kube.dra_objects import DeviceTaintRule
from dra_driver.kube.informer import OptionalInformer
from dra_driver.model import DRIVER, DeviceState, device_of

_LOOK_SECONDS = 300.0


class TaintRules:
    """TaintRules follows the rules that name their devices by driver, pool or name.

    Kubernetes 1.35 dropped selection by class and by CEL, which the agent does not evaluate.
    """

    def __init__(self, client: Client, node_name: str, on_change: Callable[[], None]) -> None:
        self._node_name = node_name
        self._informer = OptionalInformer(
            client, TAINT_RULES, self._device, on_change, look_every=_LOOK_SECONDS
        )

    def run(self, stop: threading.Event) -> None:
        self._informer.run(stop)

    def refusal(self, state: DeviceState) -> str:
        for (_, rule), device in self._informer.items().items():
            if device in ("", state.device.name):
                return f"{state.device.label} is tainted by the DeviceTaintRule {rule}"
        return ""

    def _device(self, rule: DeviceTaintRule) -> str | None:
        """Returns the device that the rule taints here, "" for all of them, or None."""
        selector, effect = rule["spec"].get("deviceSelector"), rule["spec"]["taint"]["effect"]
        if selector is None or effect not in ("NoSchedule", "NoExecute"):
            return None
        if selector.get("selectors") or selector.get("deviceClassName"):
            return None
        here = selector.get("pool", self._node_name) == self._node_name
        ours = selector.get("driver", DRIVER) == DRIVER
        return device_of(selector.get("device", "")) if here and ours else None
