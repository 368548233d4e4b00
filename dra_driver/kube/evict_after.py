"""The annotation by which a running pod asks to be evicted when a NIC of its own fails."""

from kubernetes.utils.duration import parse_duration

from dra_driver.kube.objects import Pod
from dra_driver.model import DRIVER

ANNOTATION = f"{DRIVER}/evict-after"
_QUOTED = 40


def seconds(pod: Pod) -> float | None:
    """Returns None if the pod has no such annotation, or one that is not a duration."""
    try:
        return float(parse_duration(_text(pod) or "").total_seconds())
    except ValueError:
        return None


def problem(pod: Pod) -> str:
    text = _text(pod)
    if text is None or seconds(pod) is not None:
        return ""
    return (
        f"{ANNOTATION} is {text[:_QUOTED]!r}, which is not a duration, so a failed NIC will not "
        "evict this pod: write whole numbers with h, m, s or ms, such as 60s or 1m30s"
    )


def _text(pod: Pod) -> str | None:
    return pod["metadata"].get("annotations", {}).get(ANNOTATION)
