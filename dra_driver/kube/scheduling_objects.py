"""The parts of pods and Nodes that decide where a pod may run, in the manner of `objects`."""

from typing import Any, Required, TypedDict


class Requirement(TypedDict, total=False):
    """Requirement compares one label or field of a Node with some values."""

    key: Required[str]
    operator: Required[str]
    values: list[str]


class NodeSelectorTerm(TypedDict, total=False):
    """NodeSelectorTerm matches the Nodes that meet all of its requirements."""

    matchExpressions: list[Requirement]
    matchFields: list[Requirement]


class NodeSelector(TypedDict):
    """NodeSelector matches the Nodes that any of its terms matches."""

    nodeSelectorTerms: list[NodeSelectorTerm]


class NodeSpec(TypedDict, total=False):
    """NodeSpec says which pods a Node repels."""

    unschedulable: bool
    taints: list[dict[str, str]]


class PodScheduling(TypedDict, total=False):
    """PodScheduling holds the fields of a pod's spec that the scheduler reads."""

    affinity: dict[str, dict[str, Any]]
    containers: list[dict[str, Any]]
    initContainers: list[dict[str, Any]]
    nodeSelector: dict[str, str]
    overhead: dict[str, str]
    resources: dict[str, Any]
    schedulerName: str
    schedulingGates: list[dict[str, str]]
    tolerations: list[dict[str, str]]
    topologySpreadConstraints: list[dict[str, Any]]
    volumes: list[dict[str, Any]]
