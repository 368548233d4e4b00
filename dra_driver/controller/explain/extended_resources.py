"""The claim that the scheduler would make for a pod's extended resources.

With the gate DRAExtendedResource, it stores that claim only once it has found the pod a node.
"""

from collections import Counter
from collections.abc import Mapping

from dra_driver.controller.cache.claims import Ask, Claim, DeviceClass
from dra_driver.controller.cache.nodes import Node
from dra_driver.controller.cache.pods import Pod
from dra_driver.model import Ref


def served_by_class(
    classes: Mapping[str, DeviceClass], nodes: Mapping[str, Node]
) -> dict[str, str]:
    """Maps each resource that exactly one class serves, and no node's device plugin, to that class.

    Where a device plugin has the name too, the pod may fit with no claim at all.
    """
    counts = Counter(each.resource_name for each in classes.values() if each.resource_name)
    return {
        each.resource_name: name
        for name, each in classes.items()
        if counts[each.resource_name] == 1
        and not any(each.resource_name in node.resource_names for node in nodes.values())
    }


def implied_claims(pod: Pod, served: Mapping[str, str]) -> list[Claim]:
    """Returns that claim, or no claim if no class serves any of the pod's resources."""
    requests = tuple(
        (Ask(served[name], amount, name=name),) for name, amount in pod.amounts if name in served
    )
    return [Claim(Ref(namespace=pod.ref.namespace), requests=requests)] if requests else []
