"""One seeded run of a simulated cluster, and how it is scored."""

import gc
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from dra_driver.fabric.api import PACKET_LOSS, UNREACHABLE
from dra_driver.fabric.probe import failure_detector, limit
from tests.simulation import faults
from tests.simulation.world import Design, World

MAX_NODES = 5000
DEADLINES = {UNREACHABLE: 5, PACKET_LOSS: 60}
SLICE_SECONDS = 0.3  # A finding then takes about this long to reach the ResourceSlice.
MENDED_AFTER, RETURN_SECONDS = 8, 10


@dataclass
class Score:
    runs: Counter = field(default_factory=Counter)
    largest: int = 0
    nics: int = 0
    wrongly_blamed: list = field(default_factory=list)
    over_limit: list = field(default_factory=list)
    never_returned: list = field(default_factory=list)
    stranded: int = 0  # These reach nobody cleanly, so no test can tell them from their switch.
    delays: dict = field(default_factory=lambda: {reason: [] for reason in DEADLINES})

    def found(self, reason):
        delays = self.delays[reason]
        return sum(delay <= DEADLINES[reason] for delay, _ in delays) / len(delays)

    def __str__(self):
        lines = [
            f"{self.runs.total()} runs of up to {self.largest} nodes, with {self.nics} NICs in all",
            ", ".join(f"{count} {kind}" for kind, count in sorted(self.runs.items())),
            f"good NICs blamed: {len(self.wrongly_blamed)} {self.wrongly_blamed[:9]}",
            f"NICs blamed that were the only prober behind a dead or lossy uplink: {self.stranded}",
            f"runs over the limit: {len(self.over_limit)}",
            f"mended NICs still withheld after {RETURN_SECONDS} s: {len(self.never_returned)}",
        ]
        for reason, seconds in DEADLINES.items():
            delays = sorted(delay for delay, _ in self.delays[reason])
            lines += [
                f"{reason}: {self.found(reason):.2%} of {len(delays)} in {seconds} s, median "
                f"{delays[len(delays) // 2]:.1f} s, never found {delays.count(math.inf)}"
                for _ in delays[:1]
            ]
        return "\n".join(lines)


def score(seeds, most_nodes=MAX_NODES, detector=failure_detector.FailureDetector):
    total = Score()
    gc.disable()  # Searching a large cluster for cycles would take a third of the time.
    try:
        for seed in seeds:
            Run(seed, most_nodes, detector).score(total)
            gc.collect(0)
    finally:
        gc.enable()
    return total


class Run:
    """The seed's last digit chooses the main event. The cluster and lesser events are random."""

    KINDS = ("deaths",) * 3 + ("loss",) * 2 + ("split",) * 2 + ("spines", "uplink", "storm")

    def __init__(self, seed, most_nodes, detector):
        self.seed, self.dice, self.kind = seed, random.Random(seed), self.KINDS[seed % 10]
        dice = self.dice
        nodes = round(math.exp(dice.uniform(math.log(3), math.log(most_nodes))))
        nodes, self.full = most_nodes if seed % 73 == 0 else nodes, dice.random() < 0.3
        self.design = Design(
            nodes,
            rails=dice.choice((1, 2, 4, 8)),
            per_leaf=dice.choice((8, 16, 32)),
            leaves_known=dice.random() < 0.5,
            network=dice.choice(("flat", "flat", "racks", "links", "infiniband")),
            # Held NICs are probed, unless their agent is older or their pod has no address.
            unprobed=0.9 * (self.full and nodes > 40 and dice.random() < 0.5),
        )
        self.world = World(dice, self.design, detector)
        self.cards = [card for card in self.world.named.values() if card.open]
        self.hosts = list(dict.fromkeys(card.host for card in self.cards))
        self.rail = [card for card in self.cards if card.device == "nic0"]
        self.bad = {}  # When each NIC went bad, and for which reasons it may then be blamed.
        self.sought = {}  # The reason for which each of those must be found.
        self.mended, self.behind = [], []

    def score(self, total):
        world = self.world
        if self.cards:
            self._lesser_events()
            world.run(getattr(self, f"_{self.kind}")())
        total.runs[self.kind] += 1
        total.largest = max(total.largest, self.design.nodes)
        total.nics += len(world.named)
        for card in self.cards:
            since, reasons = self.bad.get(card, (math.inf, ()))
            if any(at < since or reason not in reasons for reason, at in card.blamed.items()):
                if self._company(card) or self.kind not in ("split", "spines", "uplink"):
                    total.wrongly_blamed.append((self.seed, card.name))
                else:
                    total.stranded += 1
        if world.most_withheld > limit.limit(len(world.named), 5):
            total.over_limit.append(self.seed)
        for card, reason in self.sought.items():
            if self._company(card) >= 2 and not card.host.upset:  # Blame needs two witnesses.
                delay = card.blamed.get(reason, math.inf) + SLICE_SECONDS - self.bad[card][0]
                total.delays[reason].append((delay, (self.seed, card.name)))
        stuck = (card for card in self.mended if card.finding and not card.host.upset)
        total.never_returned += [(self.seed, card.name) for card in stuck if self._company(card)]

    def _company(self, card):
        """Counts the good NICs, with a prober that runs, that the fabric connects it to."""
        return sum(
            each.leaf == card.leaf or self._side(each) == self._side(card)
            for each in self.cards
            if each.device == card.device and each is not card and each not in self.bad
            if not each.host.upset
        )

    def _side(self, card):
        return card.side, card in self.behind

    def _lesser_events(self):
        dice, world, hosts = self.dice, self.world, self.hosts
        for host in dice.sample(hosts, min(round(len(hosts) * dice.uniform(0, 0.02) + 0.2), 2)):
            faults.upset(world, host)
        if dice.random() < 0.3:
            for host in dice.sample(hosts, min(len(hosts) // 5, 3)):
                faults.power_off(world, host, 0, noticed_after=dice.choice((0, 40)))
        if self.full:
            at = dice.uniform(0, 10)
            for host in dice.sample(hosts, min(len(hosts) // 4, 4)):
                faults.start_or_end_pod(world, host, at + dice.random())
        for card in dice.sample(self.cards, min(len(self.cards) // 10, 2)):
            world.later(0, faults.set_loss, card, 0.002, 0.002)

    def _spoil(self, card, at, loss, reasons, sought=None):
        if card not in self.bad:
            self.bad[card] = at, reasons
            self.sought |= {card: sought} if sought else {}
            self.world.later(at, faults.set_loss, card, *loss)

    def _victims(self, most):
        count = min(1 + len(self.hosts) // 20, self.dice.randint(1, most))
        return self.dice.sample(self.cards, count)

    def _kill(self, card, at, *, sought=True):
        self._spoil(card, at, self.dice.choice(faults.DEAD), [UNREACHABLE], sought and UNREACHABLE)

    def _leaf(self):
        leaf = self.dice.choice(self.rail).leaf
        return [card for card in self.rail if card.leaf == leaf]

    def _deaths(self):
        """NICs die, and some are mended. The NICs of a dead leaf cannot be told from it."""
        dice = self.dice
        if self.design.nodes >= 2 * self.design.per_leaf and dice.random() < 0.3:
            for card in self._leaf():
                self._kill(card, 14, sought=False)
        for card in (each for each in self._victims(8) if each not in self.bad):
            self._kill(card, at := dice.uniform(2, 22))
            if at < 12 and dice.random() < 0.8:
                self.world.later(at + MENDED_AFTER, faults.set_loss, card, 0, 0)
                self.mended.append(card)
        return 12 + MENDED_AFTER + RETURN_SECONDS

    def _loss(self):
        dice = self.dice
        for card in self._victims(4):
            loss = dice.choice(((0.2, 0.2), (0.2, 0), (0, 0.2)))
            self._spoil(card, dice.uniform(1, 3), loss, [PACKET_LOSS], PACKET_LOSS)
        for card in dice.sample(self.cards, min(len(self.cards) // 20, 1)):
            loss = dice.choice((0.05, 0.1, 0.3, 0.5, 0.7))
            self._spoil(card, 1, (loss, loss), [PACKET_LOSS, *[UNREACHABLE] * (loss > 0.5)])
        return 63

    def _split(self):
        """One leaf, a quarter or a half of a rail's leaves lose the others."""
        leaves = sorted({card.leaf for card in self.rail})
        count = self.dice.choice((1, 1, len(leaves) // 4, len(leaves) // 2))
        away = set(self.dice.sample(leaves, count))
        return self._divide({card: int(card.leaf in away) for card in self.rail})

    def _spines(self):
        """Every spine of a rail dies, or in a small cluster perhaps one of them."""
        if len(self.rail) <= 100 and self.dice.random() < 0.5:
            self.world.later(1, faults.kill_spine, self.world, self.rail)
            return 45
        return self._divide({card: card.leaf for card in self.rail})

    def _divide(self, sides):
        self.world.later(2, faults.split, self.world, sides)
        if len(self.rail) > 500:
            return 9
        # With no known leaves, a NIC that dies in a split may not be told from its switch.
        self._kill(self.dice.choice(self.rail), 10, sought=self.design.leaves_known)
        return 16

    def _uplink(self):
        loss = self.dice.choice((0.1, 0.3, 0.5))
        self.behind = self._leaf()
        self.world.later(1, faults.spoil_uplink, self.world, self.behind, loss)
        return 45

    def _storm(self):
        """A finding may rightly wait, so only harm is scored."""
        faults.storm(self.world, self.hosts)
        for card in self._victims(4):
            self._kill(card, self.dice.uniform(2, 6), sought=False)
        return 26
