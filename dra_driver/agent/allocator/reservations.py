"""The devices that the scheduler has given to claims of bound pods, before they are prepared.

The kubelet knows nothing of claims, so it would give the same NIC to an extended resource. A
reservation counts as a holder for the device-plugin API, unless that would take the last NIC from
a pod that was scheduled earlier. Reservations live in memory: the scheduler's record is the truth.
"""

import math
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.agent.allocator import claim_request, grants
from dra_driver.agent.allocator.availability import availability
from dra_driver.agent.allocator.claim_request import ClaimRequest
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.watches import Pod, Watches
from dra_driver.kube.client import CLAIMS, Client
from dra_driver.model import Grant, Ref, claim_grant_id, device_of
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

# The kubelet admits no other pod while it waits for an answer, so the wait has to be short.
_CATCH_UP_SECONDS = 2.0
# A prepare usually comes within a second of the binding. A later one reads its claim again.
_FRESH_SECONDS = 10.0


class Reserved(NamedTuple):
    """Reserved has the reservations of one moment, by device name."""

    by_device: Mapping[str, list[Holder]] = {}

    def holders(self, ledger: Ledger, device: str) -> tuple[Holder, ...]:
        """Returns the device's real holders, and then the claims that are about to be."""
        granted = ledger.holders(device)
        waiting = (each for each in self.by_device.get(device, ()) if not ledger.get(each.grant.id))
        return (*granted, *waiting)


@dataclass
class Reservations:
    """Reservations reads the claims of each pod that is bound to this node and still Pending.

    `client` and `watches` are None unless both APIs are served. Nothing is reserved then.
    """

    client: Client | None
    watches: Watches | None
    monitor: Monitor
    ledger: Ledger
    kubelet: Kubelet
    clock: Clock

    def __post_init__(self) -> None:
        self.changed = Signal()
        # What each pod's claim was given, by the pod's UID and the claim's name.
        self._claims: Mapping[tuple[str, str], ClaimRequest | None] = {}
        self._read_at: dict[tuple[str, str], float] = {}

    def reconcile(self) -> None:
        """Reads each claim once. An allocation cannot change while a pod uses the claim."""
        wanted = {(p.ref.uid, name): p.ref for p in self._pods() for name in p.claim_names}
        self._claims = {key: each for key, each in self._claims.items() if key in wanted}
        self._read_at = {key: at for key, at in self._read_at.items() if key in wanted}
        try:
            for (uid, name), pod in wanted.items():
                if self.client and (uid, name) not in self._claims:
                    self._read_at[uid, name] = self.clock.now()
                    claim = self.client.find(CLAIMS, name, pod.namespace)
                    self._claims = {
                        **self._claims,
                        (uid, name): claim_request.read(claim) if claim else None,
                    }
        finally:
            self.changed.send()

    def recently_read(self, ref: Ref) -> ClaimRequest | None:
        """Returns the claim as it was when its pod was bound, if a prepare can rely on that.

        The claim must come from a template, and be reserved for that pod alone. It then keeps its
        allocation while the pod lasts, and is deleted with it. A claim that pods name themselves
        can gain a pod or be allocated anew before our watch shows it.
        """
        pods = self.watches.pods() if self.watches and self._claims else None
        users = [
            pod.ref
            for pod in (pods or {}).values()
            if ref.name in pod.claim_names and pod.ref.namespace == ref.namespace
        ]
        if len(users) != 1:
            return None
        key = users[0].uid, ref.name
        request, age = self._claims.get(key), self.clock.now() - self._read_at.get(key, -math.inf)
        if not (request and request.results and request.pod_claim_name and age < _FRESH_SECONDS):
            return None
        return request if (request.claim, request.pods) == (ref, tuple(users)) else None

    def catch_up(self, resource_name: str) -> None:
        """Waits briefly until the pod being admitted is known, and so every earlier one is too."""
        wake, deadline = threading.Event(), self.clock.now() + _CATCH_UP_SECONDS
        with self.changed.connected(wake):
            while not self._is_current(resource_name) and (left := deadline - self.clock.now()) > 0:
                self.clock.wait(wake, left)
                wake.clear()

    def look(self) -> Reserved:
        snapshot, pods, claims = self.monitor.snapshot, self._pods(), self._claims
        if not any(claims.values()):
            return Reserved()
        free: Counter[str] = Counter()
        for name, state in snapshot.states.items():
            if state.group and (resource := state.group.resource_name):
                free[resource] += availability(
                    snapshot, state, self.ledger.holders(name), resource
                ).room
        allocated = {each.pod.uid for each in self.kubelet.checkpoint() or ()}
        found: dict[str, list[Holder]] = {}
        seen: set[str] = set()  # Several pods can share one claim.
        for pod in sorted(pods, key=lambda each: each.scheduled_at):
            if not pod.admitted and pod.ref.uid not in allocated:
                free.subtract({name: n for name, n in pod.resources.items() if n <= free[name]})
            for request in filter(None, (claims.get((pod.ref.uid, n)) for n in pod.claim_names)):
                grant_id = claim_grant_id(request.claim.uid)
                if grant_id not in seen and not self.ledger.get(grant_id):
                    seen.add(grant_id)
                    self._reserve(request, snapshot, free, found)
        return Reserved(found)

    def _reserve(
        self,
        request: ClaimRequest,
        snapshot: Snapshot,
        free: Counter[str],
        found: dict[str, list[Holder]],
    ) -> None:
        for result in request.results:
            state = snapshot.states.get(name := device_of(result.unit))
            if not (state and state.group) or result.admin or result.node != self._node_name:
                continue
            resource = state.group.resource_name
            holders = Reserved(found).holders(self.ledger, name)
            if availability(snapshot, state, holders, resource).room:
                if not free[resource]:
                    continue  # An earlier pod that the kubelet has yet to admit needs it.
                free[resource] -= 1
            granted = grants.granted_device(state, result.unit)
            grant = Grant(claim=request.claim, holdings=(granted,), pods=request.pods)
            found.setdefault(name, []).append(Holder(grant, granted))

    @property
    def _node_name(self) -> str:
        return self.watches.node_name if self.watches else ""

    def _pods(self) -> list[Pod]:
        """Watches no pods on a node where no device is offered through both APIs."""
        states = self.monitor.snapshot.states.values()
        in_both = any(
            each.for_claims and each.group and each.group.resource_name for each in states
        )
        pods = self.watches.pods() if self.watches and in_both else None
        return [pod for pod in (pods or {}).values() if not pod.finished]

    def _is_current(self, resource_name: str) -> bool:
        if not (self.watches and self.watches.pods_are_current):
            return True  # Waiting cannot help.
        pods = self._pods()
        admitting = any(resource_name in pod.resources and not pod.admitted for pod in pods)
        return admitting and all(
            (p.ref.uid, n) in self._claims for p in pods for n in p.claim_names
        )
