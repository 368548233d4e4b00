"""Evicts the other ranks of an Indexed Job after one of them, so that the Job restarts as a whole.

The Job controller replaces only the pod that ended, and the other ranks would wait for it for ever.
"""

from dataclasses import dataclass

from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.controller.evictor import Evictor
from dra_driver.controller.reconcilers.recovery.share import Share
from dra_driver.kube import evict_after, fields
from dra_driver.kube.client import PODS, ApiError, Client
from dra_driver.kube.objects import Pod
from dra_driver.model import Ref

JOB_RESTART, REFUSED = "JobRestart", "RdmaEvictionRefused"
RETRY_SECONDS = 10.0
_INDEX, _JOB_UID = "batch.kubernetes.io/job-completion-index", "batch.kubernetes.io/controller-uid"


def job_of(pod: Pod) -> Ref | None:
    """Returns the pod's Indexed Job. The pods of any other Job have no ranks, and work alone."""
    owner = fields.controller_of(pod)
    if not owner or (owner["apiVersion"], owner["kind"]) != ("batch/v1", "Job") or not _index(pod):
        return None
    return Ref(uid=owner["uid"], namespace=fields.ref(pod).namespace, name=owner["name"])


def _index(pod: Pod) -> str:
    return pod["metadata"].get("labels", {}).get(_INDEX, "")


def refusal(error: ApiError) -> str:
    return f"the eviction was refused, and is tried again every {RETRY_SECONDS:.0f} s: {error}"


@dataclass
class _Restart:
    cause: Pod
    left: set[str] | None = None  # The UIDs are fixed at the first look, to spare the replacements.


@dataclass
class Restarts:
    """Restarts remembers which pods of each Job have still to go. One thread uses it."""

    client: Client
    events: EventWriter
    evictor: Evictor
    share: Share

    def __post_init__(self) -> None:
        self._jobs: dict[Ref, _Restart] = {}

    def begin(self, job: Ref, cause: Pod) -> None:
        self._jobs[job] = _Restart(cause)

    def advance(self, job: Ref) -> float:
        """Returns the seconds until the next attempt, or 0 when no pod is left."""
        if not (restart := self._jobs.get(job)):
            return 0
        left, waits, refused = set[str](), list[float](), list[DesiredEvent]()
        why = f"its Job restarts, because a NIC of pod {fields.ref(restart.cause).name} has failed"
        pods = self._ranks(job, restart)
        for pod in pods:
            try:
                wait = self.evictor.evict(pod, JOB_RESTART, why, follows=True)
            except ApiError as error:
                wait, message = RETRY_SECONDS, refusal(error)
                event = DesiredEvent("Job", job, "restart", REFUSED, message, True, "batch/v1")
                refused = refused or [event]
            if wait:
                left.add(pod["metadata"]["uid"])
                waits.append(wait)
            else:
                self.share.record(pod["spec"].get("nodeName", ""), own_fault=False)
        self.events.set((JOB_RESTART, job), refused)
        restart.left = left
        if not left:
            del self._jobs[job]
        return min(waits, default=0)

    def _ranks(self, job: Ref, restart: _Restart) -> list[Pod]:
        cause = restart.cause
        # A Job with a manual selector does not label its pods with its UID.
        labelled = cause["metadata"].get("labels", {}).get(_JOB_UID) == job.uid
        selector = f"{_JOB_UID}={job.uid}" if labelled else _INDEX
        pods = self.client.list(PODS, job.namespace, labelSelector=selector)
        running = [pod for pod in pods if job_of(pod) == job and fields.running(pod)]
        if fields.ref(cause) in map(fields.ref, running):
            return []  # Its eviction got no answer, and did not happen.
        return [
            pod
            for pod in running
            if evict_after.seconds(pod) is not None
            and _index(pod) != _index(cause)
            and (restart.left is None or pod["metadata"]["uid"] in restart.left)
        ]
