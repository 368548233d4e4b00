"""The runtime's sandboxes, and which grants belong in each."""

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from dra_driver.agent.allocator.grants import several_pods
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network.attachments import Attachments
from dra_driver.agent.network.auto import AutoNetwork
from dra_driver.agent.network.interfaces import Interfaces, preload
from dra_driver.agent.network.ipam import Ipam
from dra_driver.model import Error, Grant, GrantedDevice, Sandbox, unit_grant_id
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)


@dataclass
class Sandboxes:
    """Sandboxes follows the runtime's list. `repair` does what a lost event left undone."""

    monitor: Monitor
    ledger: Ledger
    kubelet: Kubelet
    attachments: Attachments
    auto: AutoNetwork
    ipam: Ipam
    interfaces: Interfaces

    def __post_init__(self) -> None:
        self._audited = False
        # By pod UID. It is None until the runtime lists them.
        self._live: dict[str, Sandbox] | None = None
        self._unchecked: dict[str, Sandbox] = {}  # They may have started while NRI was away.
        self._repairing = threading.Lock()
        self._last_error = LastError(log, "every pod's network is in order again")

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
            for grant in self.ledger.grants()
            if any(each.id == sandbox.id for each in _sandboxes_of(grant))
        ]

    def grants_of(self, sandbox: Sandbox) -> list[Grant]:
        """Returns the pod's grants that have something to attach."""
        every = self.interfaces.exclusive
        grants = [g for g in self.ledger.grants() if every or any(map(_asks, g.holdings))]
        uid = sandbox.pod.uid
        claims = [g for g in grants if g.claim and any(pod.uid == uid for pod in g.pods)]
        units = {grant.id: grant for grant in grants if not grant.claim}
        if not units:
            return claims
        if (checkpoint := self.kubelet.checkpoint()) is None:
            # Failing here would stop every pod on the node. Its containers are checked again.
            return claims
        own = {(unit_grant_id(a.unit), a.resource_name) for a in checkpoint if a.pod.uid == uid}
        return claims + [g for g in units.values() if (g.id, g.resource_name) in own]

    def lacking(self, sandbox: Sandbox, grants: Iterable[Grant]) -> list[Grant]:
        """Returns those of `grants` that the sandbox does not have in full yet."""
        lacking = {
            grant.id: grant
            for grant in grants
            for granted in grant.holdings
            if self.attachments.needed(granted, sandbox) or self.auto.is_open(granted, sandbox)
            if not ((had := granted.attachment) and had.ready and had.sandbox.id == sandbox.id)
        }
        return list(lacking.values())

    def reserve(self, sandbox: Sandbox, grants: Sequence[Grant]) -> None:
        """Does the part of attaching that may wait for the API server or for another pod."""
        for grant in grants:
            if self.interfaces.on_host_network(sandbox):
                self.attachments.drop_addresses(grant)
                continue
            for other in _sandboxes_of(grant):
                if other.id != sandbox.id and self._has_ended(other):
                    self.attachments.detach(grant.id, other.id)
                elif other.id != sandbox.id and grant.claim and self._is_for_one_pod(grant):
                    raise Error(several_pods(grant, (other.pod, sandbox.pod)))
            if any(granted.required_network for granted in grant.holdings):
                self.attachments.assign_addresses(grant.id, sandbox.pod)

    def attach(self, sandbox: Sandbox, grants: Sequence[Grant]) -> None:
        live, on_host = partial(self._is_live, sandbox), self.interfaces.on_host_network(sandbox)
        for grant in grants:
            for n, granted in enumerate(grant.holdings):
                if not granted.required_network:
                    self.auto.attach(grant.id, n, sandbox, live)
                if not on_host:
                    self.attachments.attach(grant.id, n, sandbox, live)

    def detach(self, sandbox: Sandbox, grants: Sequence[Grant]) -> None:
        for grant in grants:
            self.attachments.detach(grant.id, sandbox.id)

    def reconcile(self) -> None:
        groups = self.monitor.snapshot.config.groups
        networks = [group.network for group in groups if group.network]
        networks += [g.auto_network for g in groups if g.auto_network and g.auto_network.subnet]
        networks += [each.network for each in self.ledger.holdings() if each.network]
        if not self._audited and any(network.subnet for network in networks):
            self.ipam.audit()
            self._audited = True
        if networks:
            preload()
        self.repair()

    def repair(self) -> None:
        with self._repairing:
            problems = [*self._take_back(), *self._catch_up(), *self._repair()]
            self._last_error.set(problems[0] if problems else "")

    def _take_back(self) -> Iterable[str]:
        for grant in self.ledger.grants():
            for sandbox in filter(self._has_ended, _sandboxes_of(grant)):
                try:
                    self.attachments.detach(grant.id, sandbox.id)
                except Error as error:
                    yield str(error)

    def _repair(self) -> Iterable[str]:
        for grant in self.ledger.grants():
            try:
                if grant.attached:
                    self.attachments.repair(grant.id, lambda each: not self._has_ended(each))
            except Error as error:
                yield str(error)

    def _catch_up(self) -> Iterable[str]:
        unchecked = self._unchecked
        for uid, sandbox in unchecked.copy().items():
            try:
                # A stopped sandbox is listed too, with no namespace.
                if self._is_live(sandbox) and self.interfaces.namespace(sandbox):
                    grants = self.grants_of(sandbox)
                    self.reserve(sandbox, grants)
                    self.attach(sandbox, grants)
                del unchecked[uid]
            except Error as error:
                yield f"pod {sandbox.pod} runs without its RDMA network: {error}"

    def _is_for_one_pod(self, grant: Grant) -> bool:
        return self.interfaces.exclusive or any(h.required_network for h in grant.holdings)

    def _is_live(self, sandbox: Sandbox) -> bool:
        if self._live is None:
            return True
        known = self._live.get(sandbox.pod.uid)
        return known is not None and known.id == sandbox.id

    def _has_ended(self, sandbox: Sandbox) -> bool:
        return not self._is_live(sandbox) or not self.interfaces.namespace(sandbox)


def _asks(granted: GrantedDevice) -> bool:
    return bool(granted.network or granted.auto_network or granted.parameters.interface_name)


def _sandboxes_of(grant: Grant) -> set[Sandbox]:
    return {granted.attachment.sandbox for granted in grant.holdings if granted.attachment}
