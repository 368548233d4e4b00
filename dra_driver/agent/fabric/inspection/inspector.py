"""The loop that answers each request in the RdmaNode's `spec.inspections`, once."""

import logging
from collections.abc import Sequence

from dra_driver.agent.fabric.inspection import answers, holdings
from dra_driver.agent.fabric.inspection.readings import Reader
from dra_driver.agent.fabric.reconciler import FabricReconciler
from dra_driver.fabric import documents
from dra_driver.fabric.inspections import MAX_NICS, VERSION, InspectedPod, Inspection
from dra_driver.kube.client import Object

log = logging.getLogger(__name__)

_OTHER_RELEASE = "its agent is of another release; use the kubectl plugin of that release"
_TOO_MANY = f"the pods on its node hold over {MAX_NICS} devices; ask about fewer pods"
_DAMAGED = "a file of its node's ledger is damaged; run `rdma-dra doctor` there"
_NO_PODS = "its agent has no current list of the node's pods; try again"


class Inspector:
    """Inspector runs in the active agent, and reads nothing from the kernel until it is asked."""

    def __init__(self, fabric: FabricReconciler) -> None:
        self._fabric = fabric
        self._reader = Reader(fabric.root, fabric.clock)
        self._answers: dict[str, Object] = {}

    def reconcile(self) -> None:
        item = self._fabric.watches.rdma_node
        requests = documents.read_inspection_requests(item.get("spec", {}) if item else {})
        stored = item.get("status", {}).get("inspections", {}) if item else {}
        self._answers = {name: each for name, each in self._answers.items() if name in requests}
        for name, request in requests.items():
            if name in self._answers or name in stored:
                continue
            known = request.version == VERSION
            answer = self._inspect(request.pods) if known else Inspection(problem=_OTHER_RELEASE)
            log.info("inspected %d pods for the request %r", len(answer.pods), name)
            self._answers[name] = dict(documents.write_inspection(answer))
            self._fabric.publisher.answer(self._answers)

    def _inspect(self, uids: Sequence[str]) -> Inspection:
        fabric = self._fabric
        snapshot, ledger = fabric.monitor.snapshot, fabric.sources.ledger
        pods = fabric.watches.pods() if snapshot.config.pools else {}
        held = holdings.by_pod(snapshot, ledger, pods or {})
        doubt = _NO_PODS if pods is None else _DAMAGED if ledger.damaged() else ""
        found, fitting, room = {}, {}, MAX_NICS
        for uid in dict.fromkeys(uids):
            if uid not in held:
                found[uid] = InspectedPod(problem=doubt)
            elif len(held[uid]) > room:
                found[uid] = InspectedPod(problem=_TOO_MANY)
            else:
                fitting[uid], room = held[uid], room - len(held[uid])
        if fitting:
            read = self._reader.read({n: h for each in fitting.values() for n, h in each.items()})
            for uid, each in fitting.items():
                found[uid] = answers.describe(fabric.root, uid, each, read, fabric.status.nics)
        return Inspection(pods=answers.bounded(found))
