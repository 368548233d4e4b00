"""The cluster's one limit on the NICs that probes and bandwidth tests may withhold."""

from collections.abc import Iterable

from dra_driver.fabric.api import ENFORCE, ProbeFault, node_of
from dra_driver.fabric.probe.membership import Membership

DEFAULT_PERCENT = 5


def limit(nics: int, percent: int) -> int:
    """Returns how many of a cluster's compute NICs may be withheld."""
    return max(1, nics * percent // 100)


def apply(members: Membership, percent: int, kinds: Iterable[dict[str, ProbeFault]]) -> set[str]:
    """Sets `withhold` in each fault, and returns the nodes for which it has changed.

    `kinds` has the gravest first, so a dead NIC takes the place of a slow one. Within a kind, a
    new finding never displaces an older one.
    """
    most, withheld, changed = limit(members.compute_nics, percent), set[str](), set()
    for faults in kinds:
        for name, fault in sorted(faults.items(), key=lambda each: not each[1].withhold):
            if name not in members.nics or node_of(name) in members.absent:
                continue  # Such a node offers nothing, so it takes no place.
            withhold = (
                (len(withheld) < most or name in withheld)
                and members.statuses[node_of(name)].mode == ENFORCE
                and fault.reason not in members.nics[name].tolerates
            )
            if withhold:
                withheld.add(name)
            if withhold != fault.withhold:
                faults[name] = fault._replace(withhold=withhold)
                changed.add(node_of(name))
    return changed
