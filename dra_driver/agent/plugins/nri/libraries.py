"""The variables that keep each library to a container's NICs, address, partition and class.

Every sharer's address and the host's are in one GID table, and each library takes the first that
suits it. A variable applies to all of a container's NICs, so it is set only if it is right for all.
"""

from collections.abc import Collection, Iterator, Sequence

from dra_driver.host.libraries import LIBRARIES, Library, Nic


def variables(
    nics: Sequence[Nic], own: Collection[str], libraries: Sequence[Library] = LIBRARIES
) -> dict[str, str]:
    """Returns what to add for a container that has these NICs, and the variables in `own`."""
    found: dict[str, str] = {}
    for library in libraries:
        # A mix of the pod's address settings and ours could select nothing.
        if library.address_variables.isdisjoint(own):
            found |= library.address_settings(nics)
        found.update(_class_and_partition(library, nics))
    return {name: value for name, value in found.items() if name and name not in own}


def device_lists(
    nics: Sequence[Nic],
    own: Collection[str],
    libraries: Sequence[Library] = LIBRARIES,
    *,
    privileged: bool,
    netdevs: Sequence[str] = (),
) -> dict[str, str]:
    """Only a privileged container can open other NICs. Elsewhere a list could only do harm."""
    return {
        library.devices: value
        for library in libraries
        if (privileged or library.always_listed)
        and library.devices not in own
        and not (library.device_mapping and library.device_mapping in own)
        and (value := library.device_list(nics, netdevs))
    }


def misled(
    nics: Sequence[Nic], own: Collection[str], libraries: Sequence[Library] = LIBRARIES
) -> list[str]:
    """Returns the libraries that no variable can keep from taking another's address."""
    addressed = [nic for nic in nics if nic.address]
    found = variables(nics, own, libraries)

    def can_stray(library: Library, nic: Nic) -> bool:
        gid = library.chosen_gid(nic.gids, found)
        # A later sharer's address can land in a free slot before the pod's.
        return nic.shared or bool(gid and not gid.automatic and gid.address != nic.address)

    return [
        library.name
        for library in libraries
        if not library.uses_rdma_cm
        and library.address_variables.isdisjoint(own)
        and found.keys().isdisjoint(library.address_variables - {library.address_family})
        and any(can_stray(library, nic) for nic in addressed)
    ]


def _class_and_partition(library: Library, nics: Sequence[Nic]) -> Iterator[tuple[str, str]]:
    classes = {nic.traffic_class for nic in nics}
    if len(classes) == 1 and (value := classes.pop()) is not None:
        yield library.traffic_class, str(value)
    slots = {nic.pkey_slot for nic in nics}
    if len(slots) == 1 and (slot := slots.pop()):
        yield library.pkey_index, str(slot)
    pkeys = {nic.pkey for nic in nics if nic.transport == "ib"}
    if len(pkeys) == 1 and (pkey := pkeys.pop()):
        yield library.pkey, f"{pkey:#x}"
