"""Which nodes a pod allows: its nodeSelector, its node affinity and its tolerations."""

import re
from collections.abc import Iterable, Mapping
from sys import intern
from typing import NamedTuple, cast

from dra_driver.kube import objects
from dra_driver.kube.scheduling_objects import NodeSelector, PodScheduling

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_NAME_FIELD = "metadata.name"
_HOSTNAME = "kubernetes.io/hostname"
_UNSCHEDULABLE = "node.kubernetes.io/unschedulable"
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")


class Taint(NamedTuple):
    """Taint repels pods from a node, or requests from a device."""

    key: str
    value: str
    effect: str
    rule: str = ""  # The DeviceTaintRule that the taint comes from.

    def __str__(self) -> str:
        text = f"{self.key}={self.value}" if self.value else self.key
        return f"{text} (DeviceTaintRule {self.rule})" if self.rule else text


class Toleration(NamedTuple):
    """Toleration matches taints. An empty key or effect, or a value of None, matches any."""

    key: str
    value: str | None
    effect: str


class Requirement(NamedTuple):
    """Requirement is one comparison of a node selector."""

    key: str
    operator: str
    values: tuple[str, ...]
    field: bool = False

    @property
    def names_one_node(self) -> bool:
        by_name = self.key == (_NAME_FIELD if self.field else _HOSTNAME)
        return by_name and self.operator == "In" and len(self.values) == 1

    def holds(self, name: str, labels: Mapping[str, str]) -> bool:
        value = name if self.field and self.key == _NAME_FIELD else labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        if value is None or not all(map(_INTEGER.fullmatch, (value, *self.values))):
            return False
        difference = int(value) - int(self.values[0])
        return difference > 0 if self.operator == "Gt" else difference < 0


Terms = tuple[tuple[Requirement, ...], ...]


class Placement(NamedTuple):
    """Placement is what a pod asks of a node, beside its claims."""

    selector: frozenset[tuple[str, str]] = frozenset()
    affinity: Terms | None = None
    tolerations: tuple[Toleration, ...] = ()
    unread: tuple[str, ...] = ()  # Other requirements, which only the scheduler evaluates.

    @property
    def pinned(self) -> bool:
        """Returns whether it names one node, as a DaemonSet and Kueue's topology scheduling do."""
        named = [{r.values for r in term if r.names_one_node} for term in self.affinity or ()]
        return _HOSTNAME in dict(self.selector) or bool(named and set.intersection(*named))

    def refusal(self, name: str, labels: Mapping[str, str], taints: Iterable[Taint]) -> str:
        """Says what keeps the pod off this node, or returns ""."""
        if not labels.items() >= self.selector:
            key, value = min(self.selector - labels.items())
            return f"the pod's nodeSelector needs {key}={value}"
        if not admits(self.affinity, name, labels):
            return "the pod's node affinity does not match"
        if taint := untolerated(taints, self.tolerations):
            cordoned = taint.key == _UNSCHEDULABLE
            return "the node is cordoned" if cordoned else f"the pod does not tolerate {taint}"
        return ""


def of_pod(item: objects.Pod) -> Placement:
    spec = cast(PodScheduling, item["spec"])
    affinity = spec.get("affinity", {})
    containers = [*spec["containers"], *spec.get("initContainers", ())]
    ports = [port for each in containers for port in each.get("ports", ())]
    amounts = [each.get("resources", {}).get("requests") for each in containers]
    unread = {
        "resource requests": any(amounts) or "resources" in spec or "overhead" in spec,
        "pod affinity": "podAffinity" in affinity or "podAntiAffinity" in affinity,
        "topology spread": "topologySpreadConstraints" in spec,
        "host ports": any("hostPort" in port for port in ports),
        "volumes": any(
            {"persistentVolumeClaim", "ephemeral"} & {*v} for v in spec.get("volumes", ())
        ),
        "scheduling gates": "schedulingGates" in spec,
        "own scheduler": spec.get("schedulerName", "default-scheduler") != "default-scheduler",
    }
    return Placement(
        frozenset(spec.get("nodeSelector", {}).items()),
        terms(affinity.get("nodeAffinity", {}).get(_REQUIRED)),
        tuple(map(toleration, spec.get("tolerations", ()))),
        tuple(name for name, present in unread.items() if present),
    )


def terms(selector: NodeSelector | None) -> Terms | None:
    if selector is None:
        return None
    return tuple(
        tuple(
            Requirement(intern(r["key"]), intern(r["operator"]), tuple(r.get("values", ())), field)
            for field, listed in ((False, t.get("matchExpressions")), (True, t.get("matchFields")))
            for r in listed or ()
        )
        for t in selector["nodeSelectorTerms"]
    )


def admits(selector: Terms | None, name: str, labels: Mapping[str, str]) -> bool:
    """A selector of None admits every node. An empty term admits no node."""
    if selector is None:
        return True
    return any(term and all(each.holds(name, labels) for each in term) for term in selector)


def toleration(item: Mapping[str, object]) -> Toleration:
    value = None if item.get("operator") == "Exists" else str(item.get("value", ""))
    return Toleration(str(item.get("key", "")), value, str(item.get("effect", "")))


def taints(items: Iterable[Mapping[str, object]], rule: str = "") -> tuple[Taint, ...]:
    """Returns the taints that forbid scheduling."""
    return tuple(
        Taint(str(each["key"]), str(each.get("value", "")), str(each["effect"]), rule)
        for each in items
        if each["effect"] in ("NoSchedule", "NoExecute")
    )


def node_taints(item: objects.Node) -> tuple[Taint, ...]:
    spec = item.get("spec", {})
    cordon = [Taint(_UNSCHEDULABLE, "", "NoSchedule")] if spec.get("unschedulable") else []
    return (*cordon, *taints(spec.get("taints", ())))


def untolerated(present: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> Taint | None:
    for taint in present:
        if not any(
            key in ("", taint.key) and value in (None, taint.value) and effect in ("", taint.effect)
            for key, value, effect in tolerations
        ):
            return taint
    return None
