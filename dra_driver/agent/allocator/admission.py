"""Decides what a prepare or an Allocate gets, from one snapshot. It changes nothing."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from dra_driver.agent.allocator import grants
from dra_driver.agent.allocator.availability import CLAIMS, availability, describe_holders
from dra_driver.agent.allocator.claim_request import ClaimRequest, Result
from dra_driver.agent.allocator.reservations import Reserved
from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.health import checks, holder_health
from dra_driver.health.observation import AgentStatus, NodeFacts, Observation
from dra_driver.model import (
    Condition,
    DeviceState,
    Error,
    Grant,
    GrantedDevice,
    Reason,
    Ref,
    Scope,
    claim_grant_id,
    device_of,
    unit_grant_id,
)


class HeldError(Error):
    """A device has no room for the claim. `grants` are the ones that are in the way."""

    def __init__(self, state: DeviceState, holders: Sequence[Holder]) -> None:
        super().__init__(
            f"{describe_holders(state, holders)}. The pod starts when that ends; "
            "or delete this pod, so that it is scheduled again"
        )
        self.grants = {each.grant.id: each.grant for each in holders}.values()


@dataclass(frozen=True, kw_only=True)
class Admission:
    """Admission is built for one call, under the ledger's lock. It raises Error to refuse."""

    node_name: str
    snapshot: Snapshot
    ledger: Ledger
    agent: AgentStatus  # Read under the lock, because the snapshot's copy can be a moment old.
    now: float

    def claim(self, ref: Ref, request: ClaimRequest | None) -> Grant:
        """Returns the grant that the claim is to have. With no `request`, it must have one."""
        old = self.ledger.get(claim_grant_id(ref.uid))
        if old and (request is None or request.is_granted_by(old)):
            grant = dataclasses.replace(old, pods=request.pods) if request and request.pods else old
            self._admit_again(grant)
            grant = holder_health.in_boot(grant, self.snapshot.boot, self.snapshot.devices())
        elif request:
            grant = self.build(request)
            self._admit(grant, request.results)
            if old and old.attached:
                cure = "The pod starts once it ends"
                raise Error(f"{old.holder} still has its earlier devices. {cure}")
        else:
            raise Error(f"claim {ref} was unprepared meanwhile. The kubelet will try again")
        if len(grant.pods) > 1 and any(granted.required_network for granted in grant.holdings):
            raise Error(grants.several_pods(grant, grant.pods))
        return grant

    def unit(self, resource_name: str, unit: str, reserved: Reserved) -> Grant:
        """Returns the grant that a device-plugin unit is to have."""
        state = self.snapshot.states.get(device_of(unit))
        if not (state and state.is_offered_as(resource_name) and unit in state.units):
            raise Error(f"{unit[:64]} is not a unit of {resource_name} on this node")
        granted, old = grants.granted_device(state, unit), self.ledger.get(unit_grant_id(unit))
        new = Grant(
            holdings=(granted,),
            resource_name=resource_name,
            granted_at=self.now,
            boot=self.snapshot.boot,
        )
        holders, snapshot = self.ledger.holders(state.device.name), self.snapshot
        if old and old.resource_name == resource_name:
            # A pod asks again for each of its containers, and a refusal would fail it for good.
            # So only a device node that is gone or may be another NIC's stops it now.
            holders = tuple(each for each in holders if each.grant is not old)
            unsafe = state.conditions.find(Reason.GONE, Reason.MISSING, Reason.EXPOSED)
            state = state.with_conditions([unsafe] if unsafe else [])
            snapshot, new, old = Snapshot(), grants.renewed(old, new), None
        else:
            state = self._checked_again(state, granted, new.id)
            holders = reserved.holders(self.ledger, state.device.name)
        available = availability(snapshot, state, holders, resource_name)
        if available.unavailable_reason:
            raise Error(available.unavailable_reason)
        if old or not available.room:
            raise Error(f"{describe_holders(state, holders)}. Create the pod again")
        return new

    def build(self, request: ClaimRequest) -> Grant:
        """Returns the claim's grant, whether or not its devices are available."""
        holdings = []
        for result in request.results:
            parameters = request.parameters[result.request]
            granted = grants.granted_device(
                self._state(result), result.unit, parameters, admin=result.admin
            )
            tolerates = tuple(filter(result.tolerates, Reason)) if result.tolerations else ()
            if not request.pods:  # A PodGroup's claim names no pod, and all of its pods share it.
                granted = dataclasses.replace(granted, auto_network=None)
            holdings.append(
                dataclasses.replace(
                    granted, request=result.request, share_id=result.share_id, tolerates=tolerates
                )
            )
        return Grant(
            claim=request.claim,
            holdings=tuple(holdings),
            pods=request.pods,
            pod_claim_name=request.pod_claim_name,
            granted_at=self.now,
            boot=self.snapshot.boot,
        )

    def _admit(self, grant: Grant, results: Sequence[Result]) -> None:
        taken: list[Holder] = []  # The claim's earlier results count against its later ones.
        for granted, result in zip(grant.holdings, results, strict=True):
            state, name = self._state(result), granted.device.name
            holders = [each for each in self.ledger.holders(name) if each.grant.id != grant.id]
            holders += [each for each in taken if each.granted.device.name == name]
            if granted.admin:  # adminAccess is for looking at a sick or held device.
                state, holders = state.with_conditions(self._pod_conditions(granted)), []
            else:
                state = self._checked_again(state, granted, grant.id)
                taken.append(Holder(grant, granted))
            available = availability(self.snapshot, state, holders, CLAIMS, result.tolerates)
            if available.unavailable_reason:
                raise Error(
                    f"{available.unavailable_reason}. The pod starts when it is available again; "
                    "or delete the pod to get another device"
                )
            if not available.room:
                raise HeldError(state, holders)
            # Shares of consumable capacity all have the device's name. A replica has its own.
            rivals = [
                h for h in holders if h.grant.claim and h.granted.unit == granted.unit != name
            ]
            if rivals:
                raise HeldError(state, rivals)

    def _admit_again(self, grant: Grant) -> None:
        """A granted device is never taken back, but its pod must not start without its network."""
        for granted in grant.holdings:
            for condition in self._pod_conditions(granted):
                raise Error(f"{granted.device.label}: {condition.message}")

    def _checked_again(
        self, state: DeviceState, granted: GrantedDevice, grant_id: str
    ) -> DeviceState:
        """Replaces the agent's conditions with those that hold now, for this one request."""
        damaged = {
            name: devices for name, devices in self.agent.damaged.items() if name != grant_id
        }
        current = _agent_conditions(granted, dataclasses.replace(self.agent, damaged=damaged))
        others = (each for each in state.conditions if each.rule.scope is not Scope.AGENT)
        return state.with_conditions([*others, *current])

    def _pod_conditions(self, granted: GrantedDevice) -> list[Condition]:
        """Leaves out the ledger's conditions, which matter only to a new holder."""
        exclusive = self.agent.exclusive_netns and not granted.admin
        status = AgentStatus(nri_problem=self.agent.nri_problem, exclusive_netns=exclusive)
        return _agent_conditions(granted, status)

    def _state(self, result: Result) -> DeviceState:
        if result.node != self.node_name:
            raise Error(
                f"{result.unit} was allocated on {result.node}, not {self.node_name}: "
                "pods that share a claim must run on one node. Give each its own"
            )
        state = self.snapshot.states.get(device_of(result.unit))
        if not state:
            raise Error(
                f"{result.unit} is not on this node any more: delete the pod to get another "
                "device, and run `rdma-dra doctor` on the node"
            )
        return state


def _agent_conditions(granted: GrantedDevice, status: AgentStatus) -> list[Condition]:
    seen = Observation(state=grants.on_its_terms(granted), node=NodeFacts(agent=status))
    return [each for each in checks.run(seen) if each.rule.scope is Scope.AGENT]
