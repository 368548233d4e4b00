"""The one rule for when a grant may be released although the kubelet has not asked for that.

A grant stays until nothing of it is in a sandbox, and every pod that holds it has provably exited.
If the agent cannot prove that a pod has exited, it keeps the pod's device allocated.
"""

from collections.abc import Collection

from dra_driver.agent.kubelet import Kubelet
from dra_driver.model import Grant


def has_exited(kubelet: Kubelet, pod_uid: str, finished: Collection[str] = ()) -> bool:
    """Accepts two proofs: the pod's directory is seen to be gone, or its UID is in `finished`.

    `finished` has the pods whose phase the kubelet has reported as Succeeded or Failed. A pod that
    the API server has merely forgotten is no proof, since a force-deleted pod runs on.
    """
    return pod_uid in finished or kubelet.has_pod(pod_uid) is False


def may_release(grant: Grant, kubelet: Kubelet, finished: Collection[str] = ()) -> bool:
    """Checks the pods that the grant names. The caller must rule out any that it does not name."""
    uids = (pod.uid for pod in grant.pods if pod.uid)
    return not grant.attached and all(has_exited(kubelet, uid, finished) for uid in uids)


def has_unnamed_holder(grant: Grant, kubelet: Kubelet) -> bool:
    """Returns whether a claim may have a pod that its grant lacks, as a PodGroup's claim can.

    If the grant names no pod and the kubelet does not answer, the claim counts as in use.
    """
    listed = kubelet.containers_with(grant.claim) if grant.claim else set()
    return not grant.pods if listed is None else bool(listed)
