"""Which units are best together, for the kubelet's GetPreferredAllocation."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dra_driver.host import pci
from dra_driver.model import FRONTEND, NUMA_NODE, DeviceState, Value, device_of

_MAX_SEEDS = 64


class _Spot(NamedTuple):
    """_Spot is a place in the PCIe tree. The functions of one card have the same."""

    bridges: tuple[str, ...] = ()
    numa_node: Value | None = None


class _Turn(NamedTuple):
    """_Turn is a unit, after the keys by which it waits behind the others of its spot."""

    frontend: bool
    repeats: int  # How many units of the same port come before it, as shares or as VFs.
    load: int  # How many units of its port are taken.
    from_end: int  # Its NIC's place in the slices, counted from the last one.
    unit: str


def choose(
    states: Mapping[str, DeviceState], available: Sequence[str], required: Sequence[str], size: int
) -> list[str]:
    """Works on spots and not on NICs, so that a thousand VFs cost as much as their few cards."""
    queues = _queues(states, available, required)
    closeness = functools.cache(_closeness)
    given = [(_spot(states.get(device_of(unit))), _Turn(False, 0, 0, 0, unit)) for unit in required]
    # A greedy choice depends on where it starts, so the best NIC of each spot gets a turn.
    seeds = sorted(queues, key=lambda spot: queues[spot][0])[:_MAX_SEEDS]
    seeds = [spot for spot in seeds if queues[spot][0].frontend == queues[seeds[0]][0].frontend]
    starts = [None] if required or not seeds else seeds
    choices = [_extend(given, start, queues, size, closeness) for start in starts]
    return min(choices, key=lambda choice: choice[0])[1]


def _queues(
    states: Mapping[str, DeviceState], available: Sequence[str], required: Sequence[str]
) -> dict[_Spot, list[_Turn]]:
    def port_of(unit: str) -> str:
        state = states.get(device_of(unit))
        return state.device.function if state else device_of(unit)

    spare: dict[str, list[str]] = defaultdict(list)
    # A port's VFs come in turn, before any of them is shared a second time.
    for unit in sorted(
        set(available) - set(required), key=lambda unit: (len(unit), _share(unit), unit)
    ):
        spare[port_of(unit)].append(unit)
    # The scheduler gives a claim the first NIC that fits, so the kubelet starts at the other end.
    from_end = {port_of(name): n for n, name in enumerate(reversed(list(states)))}
    used, sizes = Counter(map(port_of, required)), Counter[str]()
    for state in (each for each in states.values() if each.offered):
        sizes[state.device.function] += state.shares
    queues: dict[_Spot, list[_Turn]] = defaultdict(list)
    for port, units in spare.items():
        first = states.get(device_of(units[0]))
        frontend = first is not None and first.role == FRONTEND
        load = max(0, sizes[port] - len(units))
        if first and first.device.virtual and first.shares == 1:
            units.reverse()
        queues[_spot(first)] += [
            _Turn(frontend, used[port] + n, load, from_end.get(port, 0), unit)
            for n, unit in enumerate(units)
        ]
    return {spot: sorted(turns) for spot, turns in queues.items()}


def _share(unit: str) -> str:
    return unit.removeprefix(device_of(unit))


def _extend(
    given: Sequence[tuple[_Spot, _Turn]],
    start: _Spot | None,
    queues: Mapping[_Spot, Sequence[_Turn]],
    size: int,
    closeness: Callable[[_Spot, _Spot], int],
) -> tuple[tuple[int, int], list[str]]:
    """Returns the cost of a greedy choice, as its load and its distance, and then the choice."""
    taken = dict.fromkeys(queues, 0)
    pull = dict.fromkeys(queues, 0)  # How close each spot is to the units chosen so far.
    chosen, load, distance = [], 0, 0

    def add(spot: _Spot, turn: _Turn) -> None:
        chosen.append(turn.unit)
        for other in pull:
            pull[other] += closeness(spot, other)

    def rank(spot: _Spot) -> tuple[bool, int, int, int, int, str]:
        turn = queues[spot][taken[spot]]
        return turn.frontend, turn.repeats, turn.load, -pull[spot], turn.from_end, turn.unit

    for each in given:
        add(*each)
    while len(chosen) < size and (left := [s for s in queues if taken[s] < len(queues[s])]):
        spot = start if start and not chosen else min(left, key=rank)
        turn = queues[spot][taken[spot]]
        taken[spot] += 1
        load, distance = load + turn.load, distance - pull[spot]
        add(spot, turn)
    return (load, distance), chosen


def _spot(state: DeviceState | None) -> _Spot:
    if not state:
        return _Spot()
    return _Spot(state.device.pci_path[:-1], state.device.attributes.get(NUMA_NODE))


def _closeness(one: _Spot, other: _Spot) -> int:
    same_node = one.numa_node is not None and one.numa_node == other.numa_node
    return pci.shared_hops(one.bridges, other.bridges) + same_node
