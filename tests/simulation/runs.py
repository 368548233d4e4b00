"""What befalls a simulated cluster in one run, and how the run is scored."""

import gc
import math
import random
from dataclasses import dataclass, field

from dra_driver.fabric.probe import failure_detector
from tests.simulation.world import World

MAX_NODES = 5000
DEADLINE_SECONDS = 10
SLICE_SECONDS = 0.3  # A finding then takes about this long to reach the ResourceSlice.
HEALS_AT, ENDS_AT = 18, 28


@dataclass
class Score:
    runs: int = 0
    storms: int = 0
    largest: int = 0
    nics: int = 0
    wrongly_blamed: list = field(default_factory=list)
    over_limit: list = field(default_factory=list)
    never_returned: list = field(default_factory=list)
    dead: int = 0
    delays: list = field(default_factory=list)

    @property
    def found(self):
        return sum(delay <= DEADLINE_SECONDS for delay in self.delays) / self.dead

    def __str__(self):
        delays = sorted(self.delays)
        return (
            f"{self.runs} runs ({self.storms} storms) of up to {self.largest} nodes, with "
            f"{self.nics} NICs in all\n"
            f"good NICs blamed: {len(self.wrongly_blamed)}\n"
            f"runs over the limit: {len(self.over_limit)}\n"
            f"repaired NICs still withheld after 10 s: {len(self.never_returned)}\n"
            f"dead NICs outside storms: {self.dead}, found in {DEADLINE_SECONDS} s: "
            f"{self.found:.2%}, median {delays[len(delays) // 2]:.1f} s, 99th percentile "
            f"{delays[len(delays) * 99 // 100]:.1f} s"
        )


def score(seeds, most_nodes=MAX_NODES, detector=failure_detector.FailureDetector):
    total = Score()
    gc.disable()  # Searching a large cluster for cycles would take a third of the time.
    try:
        for seed in seeds:
            _run(seed, most_nodes, detector, total)
            gc.collect(0)
    finally:
        gc.enable()
    return total


def _run(seed, most_nodes, detector, total):
    """Every fifth run is a storm, in which a finding may rightly wait, and only harm is scored."""
    dice, storm = random.Random(seed), seed % 5 == 4
    nodes = round(math.exp(dice.uniform(math.log(3), math.log(most_nodes))))
    nodes = most_nodes if seed % 50 == 0 else nodes
    per_leaf = dice.choice((8, 16, 32))
    world = World(dice, nodes, dice.choice((1, 2, 4, 8)), per_leaf, detector)
    cards, hosts = list(world.named.values()), list(world.hosts.values())

    victims = dice.sample(cards, min(1 + nodes // 20, dice.randint(1, 8)))
    deaths = {card: dice.uniform(2, 6) for card in victims}
    if nodes >= 2 * per_leaf and dice.random() < 0.3:
        leaf, at = _leaf(dice.choice(cards)), dice.uniform(2, 6)
        deaths |= {card: at for card in cards if _leaf(card) == leaf}
    repaired = [card for card in deaths if dice.random() < 0.5]
    for card, at in deaths.items():
        world.wake_around(card)
        world.later(at, _set_loss, card, *dice.choice(((1, 1), (1, 1), (1, 0), (0, 1))))
    for card in repaired:
        world.later(HEALS_AT, _set_loss, card, 0, 0)
    for card in dice.sample(cards, min(len(cards) // 10, 6)):
        if card not in deaths:
            world.wake_around(card)
            loss = dice.choice((0.01, 0.05, 0.1, 0.2, 0.3))
            world.later(dice.uniform(0, 6), _set_loss, card, loss, loss)
    for host in dice.sample(hosts, min(round(nodes * dice.uniform(0, 0.02) + 0.2), 6)):
        _upset(world, host)
    if storm:
        _storm(world, hosts)
    world.run(ENDS_AT)

    total.runs, total.storms = total.runs + 1, total.storms + storm
    total.largest, total.nics = max(total.largest, nodes), total.nics + len(cards)
    for card in cards:
        if card.blamed_at is not None and card.blamed_at < deaths.get(card, math.inf):
            total.wrongly_blamed.append((seed, card.name))
    if world.most_withheld > failure_detector.limit(len(cards), failure_detector.DEFAULT_PERCENT):
        total.over_limit.append(seed)
    if not storm:
        total.dead += len(deaths)
        blamed = (card for card in deaths if card.blamed_at is not None)
        total.delays += [card.blamed_at + SLICE_SECONDS - deaths[card] for card in blamed]
        stuck = (card for card in repaired if card.withheld and card.host.running)
        total.never_returned += [(seed, card.name) for card in stuck]


def _leaf(card):
    return card.host.nics[card.device].neighbour


def _set_loss(card, outwards, inwards):
    card.loss_out, card.loss_in = outwards, inwards


def _upset(world, host, at=None):
    """Restarts its agent, kills it for good, freezes it, or starves it again and again."""
    dice, at = world.random, world.random.uniform(0, 12) if at is None else at
    host.wake()

    def freeze(seconds):
        host.frozen_until = max(host.frozen_until, world.now + seconds)

    match dice.choice(("restart", "restart", "kill", "freeze", "starve")):
        case "restart":
            world.later(at, host.kill)
            world.later(at + dice.uniform(0.5, 8), host.restart)
        case "kill":
            world.later(at, host.kill)
        case "freeze":
            world.later(at, freeze, dice.uniform(2, 12))
        case "starve":
            for _ in range(12):
                world.later(at, freeze, pause := dice.expovariate(1 / 0.7))
                at += pause + dice.uniform(0.01, 0.6)


def _storm(world, hosts):
    """Upsets every peer of some good node at once, or up to 40 nodes, and the control plane too."""
    dice = world.random
    lonely = next(iter(dice.choice(hosts).cards.values()))
    around = [world.named[name].host for name in sorted(world.mesh[lonely.name])]
    at = dice.uniform(0, 6)
    upset = dict.fromkeys([*around, *dice.sample(hosts, dice.randint(0, min(len(hosts), 40)))])
    for host in upset:
        _upset(world, host, at if dice.random() < 0.7 else None)
    for host in dice.sample(hosts, min(len(hosts) // 2, 5)):
        world.later(dice.uniform(0, 12), setattr, host, "offline_until", dice.uniform(12, 25))
    if dice.random() < 0.5:
        world.later(dice.uniform(0, 16), world.stop_controller, dice.uniform(0.1, 10))
    if dice.random() < 0.5:
        at = dice.uniform(0, 16)
        world.later(at, setattr, world, "api_until", at + dice.uniform(1, 10))
