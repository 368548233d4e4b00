"""Pure functions that build a grant. The allocator decides whether to write it."""

import dataclasses
from collections.abc import Mapping

from dra_driver.model import (
    DeviceState,
    Error,
    Grant,
    GrantedDevice,
    Group,
    Network,
    Parameters,
    Ref,
)

# The reserved addresses, by a device's place in its grant and the network that each came from.
Addresses = Mapping[tuple[int, Network | None], str]


def granted_device(
    state: DeviceState, unit: str, parameters: Parameters = Parameters(), *, admin: bool = False
) -> GrantedDevice:
    """Copies the group's terms into the grant, so that a later config edit does not change them."""
    group = state.group or Group(name="")
    attach = parameters.attach_network and not admin
    auto = attach and not (group.network or state.device.simulated)
    return GrantedDevice(
        unit=unit,
        device=state.device,
        exclusive=group.shares == 1,
        management=group.management,
        admin=admin,
        parameters=parameters,
        network=group.network if attach else None,
        auto_network=group.auto_network if auto else None,
        traffic_class=group.traffic_class,
    )


def on_its_terms(granted: GrantedDevice) -> DeviceState:
    """Returns the device in a group that asks for only what this grant asks for."""
    group = Group(
        name="",
        shares=1 if granted.exclusive else 2,
        network=granted.required_network,
        traffic_class=granted.traffic_class,
    )
    return DeviceState(device=granted.device, group=group)


def with_addresses(grant: Grant, owner: Ref, addresses: Addresses) -> Grant:
    holdings = list(grant.holdings)
    for n, granted in enumerate(holdings):
        if granted.lacks_address(owner):
            if not (address := addresses.get((n, granted.network))):
                raise Error("its group's `network` changed meanwhile. The kubelet will try again")
            holdings[n] = dataclasses.replace(granted, address=address, address_holder=owner)
    return dataclasses.replace(grant, holdings=tuple(holdings))


def renewed(old: Grant, new: Grant) -> Grant:
    """Returns a unit's grant after another Allocate of that unit.

    The last pod's process may outlive the hand-over, so that pod stays in the grant until it ends.
    """
    (granted,), (fresh,) = old.holdings, new.holdings
    if not old.attached and fresh != granted:
        granted = dataclasses.replace(fresh, later_fields=granted.later_fields)
    granted = dataclasses.replace(granted, device=fresh.device)
    return dataclasses.replace(old, holdings=(granted,), granted_at=new.granted_at, boot=new.boot)


def several_pods(grant: Grant, pods: tuple[Ref, ...]) -> str:
    return (
        f"claim {grant.claim} is used by several pods ({', '.join(map(str, pods))}), but its "
        "interface can be in only one: give each pod its own claim through a "
        "ResourceClaimTemplate, or set `attachNetwork: false`"
    )


def labels(*grants: Grant) -> str:
    return ", ".join(granted.device.label for grant in grants for granted in grant.holdings)
