"""The one rule for when a grant may be released without being asked to.

A grant stays until nothing of it is in a sandbox, and every pod that holds it has provably ended.
Doubt never releases: a witness that cannot be heard proves nothing.
"""

from collections.abc import Collection

from dra_driver.agent.kubelet import Kubelet
from dra_driver.model import Grant


def has_ended(kubelet: Kubelet, pod_uid: str, finished: Collection[str] = ()) -> bool:
    """Takes two proofs: the pod's directory is seen to be gone, or its UID is in `finished`.

    `finished` has the pods whose phase the kubelet has reported as Succeeded or Failed. A pod that
    the API server has merely forgotten is no proof, since a force-deleted one runs on.
    """
    return pod_uid in finished or kubelet.has_pod(pod_uid) is False


def may_release(grant: Grant, kubelet: Kubelet, finished: Collection[str] = ()) -> bool:
    """Judges the pods that the grant names. The caller must rule out any that it does not."""
    uids = (pod.uid for pod in grant.pods if pod.uid)
    return not grant.attached and all(has_ended(kubelet, uid, finished) for uid in uids)


def has_unnamed_holder(grant: Grant, kubelet: Kubelet) -> bool:
    """Returns whether a claim may have a pod that its grant lacks, as one of a PodGroup can.

    If the grant names no pod at all, the kubelet is the only witness, and its silence is a doubt.
    """
    listed = kubelet.containers_with(grant.claim) if grant.claim else set()
    return not grant.pods if listed is None else bool(listed)
