"""Repeats each RDMA library's choice of NICs and GIDs, and objects to any that is not the pod's."""

from collections.abc import Collection, Iterator, Sequence

from dra_driver.doctor.findings import Finding, ok, problem, warning
from dra_driver.host.gids import ROCE_V2, Address, Gid
from dra_driver.host.libraries import LIBRARIES, Environment, Library, Nic

_NO_SETTING = (
    "no one setting suits all these NICs. Ask for VFs or for NICs that nothing else uses, or give "
    "each NIC a container of its own"
)


def check(
    nics: Sequence[Nic], local: Collection[Address], environment: Environment
) -> Iterator[Finding]:
    """Says nothing of a NIC on which the pod has no address, as the `gid` check covers that."""
    addressed = [
        nic._replace(address=own[0].address) for nic in nics if (own := _own(nic.gids, local))
    ]
    for nic in addressed:
        for library in LIBRARIES:
            gid = library.chosen_gid(nic.gids, environment)
            if gid and gid in _own(nic.gids, local):
                finding = ok(f"{library.name}: GID index {gid.slot}, this pod's {gid.address}")
            else:
                cure = _cure(library, addressed, local, environment)
                # A job that does not use a library must not fail over what no setting can mend.
                is_stuck = not (library.address_range or library.address_settings(addressed))
                is_minor = is_stuck and not library.index_variable(environment)
                report = warning if library.uses_rdma_cm or is_minor else problem
                finding = report(f"{library.name}: {_wrong(gid, local)}", cure)
            yield finding.about(nic.name)


def check_confinement(others: Sequence[str], environment: Environment) -> Iterator[Finding]:
    """`others` are the devices that a container can open, and was not granted."""
    for library in LIBRARIES:
        value = environment.get(library.devices) or environment.get(library.device_mapping, "")
        strays = [name for name in others if library.selects(value, name)]
        if strays and not library.uses_rdma_cm:
            yield warning(
                f"{library.name} also opens {', '.join(strays)}, which this container "
                "does not hold",
                f"name only its own NICs in {library.devices}, or remove `privileged`",
            )


def _own(table: Sequence[Gid], local: Collection[Address]) -> list[Gid]:
    return [g for g in table if g.address in local and g.kind == ROCE_V2 and not g.automatic]


def _cure(
    library: Library, nics: Sequence[Nic], local: Collection[Address], environment: Environment
) -> str:
    """A variable applies to every NIC, so a cure is offered only if it is right for all."""

    def suits(settings: Environment) -> bool:
        return all(library.chosen_gid(n.gids, settings) in _own(n.gids, local) for n in nics)

    index = library.index_variable(environment)
    without = {name: value for name, value in environment.items() if name != index}
    removal = f"remove {index} from the pod and its image"
    if index and suits(without):
        return removal
    slots = set.intersection(*({gid.slot for gid in _own(nic.gids, local)} for nic in nics))
    if slots and not (library.subnets and library.subnets in environment):
        return f"set {library.gid_index}={min(slots)}"
    settings = library.address_settings([nic._replace(steady=False) for nic in nics])
    if settings and suits(without | settings):
        setting = "set " + " and ".join(f"{name}={value}" for name, value in settings.items())
        return f"{removal}, and {setting}" if index else setting
    return _NO_SETTING


def _wrong(gid: Gid | None, local: Collection[Address]) -> str:
    if not gid:
        return "its settings select no GID of this NIC"
    if gid.address not in local:
        return f"GID index {gid.slot} is {gid.address}, the address of the host or of another pod"
    return f"GID index {gid.slot} is {gid.address} ({gid.kind}), which no router forwards"
