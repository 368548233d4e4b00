"""The runtime's sandboxes, and which grants belong in each."""

import logging
import threading
from collections.abc import Iterable, Sequence

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network import interfaces
from dra_driver.agent.network.attachments import Attachments, several_pods
from dra_driver.agent.network.ipam import Ipam
from dra_driver.model import Error, Grant, Sandbox, unit_grant_id
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_PASS_SECONDS = 2.0


class Sandboxes:
    """Sandboxes follows the runtime's sandboxes. `run` mends whatever a lost event left undone."""

    def __init__(
        self,
        *,
        monitor: Monitor,
        ledger: Ledger,
        kubelet: Kubelet,
        attachments: Attachments,
        addresses: Ipam,
        kernel: interfaces.Interfaces,
    ) -> None:
        self._monitor = monitor
        self._ledger = ledger
        self._kubelet = kubelet
        self._attachments = attachments
        self._addresses = addresses
        self._kernel = kernel
        self._live: dict[str, Sandbox] | None = None  # by pod UID; None until the runtime has said
        self._unchecked: dict[str, Sandbox] = {}  # those that may have started while we were away
        self._repairing = threading.Lock()
        self._condition = LastError(log, "every pod's network is in order again")

    def synchronized(self, sandboxes: Iterable[Sandbox]) -> None:
        """Takes the runtime's list. Of a pod's several sandboxes, the one in use must come last."""
        self._live = {sandbox.pod.uid: sandbox for sandbox in sandboxes}
        self._unchecked = self._live.copy()

    def started(self, sandbox: Sandbox) -> None:
        if self._live is not None:
            self._live[sandbox.pod.uid] = sandbox

    def stopped(self, sandbox: Sandbox) -> list[Grant]:
        """Returns the grants to detach from it."""
        if self._live and self._is_live(sandbox):
            del self._live[sandbox.pod.uid]
        return [
            grant
            for grant in self._ledger.grants()
            if any(each.id == sandbox.id for each in _sandboxes_of(grant))
        ]

    def grants_of(self, sandbox: Sandbox) -> list[Grant]:
        """Returns the pod's grants that have something to attach."""
        every = self._kernel.exclusive
        grants = [g for g in self._ledger.grants() if every or any(h.network for h in g.holdings)]
        uid = sandbox.pod.uid
        claims = [g for g in grants if g.claim and any(pod.uid == uid for pod in g.pods)]
        units = {grant.id: grant for grant in grants if not grant.claim}
        if not units:
            return claims
        if (checkpoint := self._kubelet.checkpoint()) is None:
            # Failing here would stop every pod on the node. Its containers are checked again.
            return claims
        own = {(unit_grant_id(a.unit), a.resource_name) for a in checkpoint if a.pod.uid == uid}
        return claims + [g for g in units.values() if (g.id, g.resource_name) in own]

    def lacking(self, sandbox: Sandbox, grants: Iterable[Grant]) -> list[Grant]:
        """Returns those of `grants` that the sandbox does not have in full yet."""
        lacking = {
            grant.id: grant
            for grant in grants
            for granted in filter(self._attachments.needed, grant.holdings)
            if not ((had := granted.attachment) and had.ready and had.sandbox.id == sandbox.id)
        }
        return list(lacking.values())

    def reserve(self, sandbox: Sandbox, grants: Sequence[Grant]) -> None:
        """Does the part of attaching that may wait for the API server or for another pod."""
        for grant in grants:
            if self._kernel.on_host_network(sandbox):
                self._attachments.drop_addresses(grant)
                continue
            for other in _sandboxes_of(grant):
                if other.id != sandbox.id and self._has_ended(other):
                    self._attachments.detach(grant.id, other.id)
                elif other.id != sandbox.id and grant.claim:
                    raise Error(several_pods(grant, (other.pod, sandbox.pod)))
            self._attachments.reserve(grant.id, sandbox.pod)

    def attach(self, sandbox: Sandbox, grants: Sequence[Grant]) -> None:
        if not self._kernel.on_host_network(sandbox):
            for grant in grants:
                self._attachments.attach(grant.id, sandbox, lambda: self._is_live(sandbox))

    def detach(self, sandbox: Sandbox, grants: Sequence[Grant]) -> None:
        for grant in grants:
            self._attachments.detach(grant.id, sandbox.id)

    def run(self, stop: threading.Event) -> None:
        loaded = audited = False
        while not stop.is_set():
            groups = self._monitor.snapshot.config.groups
            networks = [group.network for group in groups if group.network]
            networks += [h.network for g in self._ledger.grants() for h in g.holdings if h.network]
            if not audited and (audited := any(network.subnet for network in networks)):
                self._addresses.audit()
            if not loaded and (loaded := bool(networks)):
                interfaces.preload()
            self.repair()
            stop.wait(_PASS_SECONDS)

    def repair(self) -> None:
        with self._repairing:
            problems = [*self._take_back(), *self._catch_up(), *self._repair()]
            if problems:
                self._condition.set(problems[0])
            else:
                self._condition.clear()

    def _take_back(self) -> Iterable[str]:
        for grant in self._ledger.grants():
            for sandbox in filter(self._has_ended, _sandboxes_of(grant)):
                try:
                    self._attachments.detach(grant.id, sandbox.id)
                except Error as error:
                    yield str(error)

    def _repair(self) -> Iterable[str]:
        for grant in self._ledger.grants():
            try:
                if grant.attached:
                    self._attachments.repair(grant.id, lambda each: not self._has_ended(each))
            except Error as error:
                yield str(error)

    def _catch_up(self) -> Iterable[str]:
        unchecked = self._unchecked
        for uid, sandbox in unchecked.copy().items():
            try:
                # A stopped sandbox is listed too, with no namespace.
                if self._is_live(sandbox) and self._kernel.namespace(sandbox):
                    grants = self.grants_of(sandbox)
                    self.reserve(sandbox, grants)
                    self.attach(sandbox, grants)
                del unchecked[uid]
            except Error as error:
                yield f"pod {sandbox.pod} runs without its RDMA network: {error}"

    def _is_live(self, sandbox: Sandbox) -> bool:
        if self._live is None:
            return True
        known = self._live.get(sandbox.pod.uid)
        return known is not None and known.id == sandbox.id

    def _has_ended(self, sandbox: Sandbox) -> bool:
        return not self._is_live(sandbox) or not self._kernel.namespace(sandbox)


def _sandboxes_of(grant: Grant) -> set[Sandbox]:
    return {granted.attachment.sandbox for granted in grant.holdings if granted.attachment}
