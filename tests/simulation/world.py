"""A cluster on a simulated clock: its wires, its API server and its controller."""

import heapq
import itertools
from collections import defaultdict
from typing import NamedTuple

from dra_driver.fabric.api import ENFORCE, Neighbour, Nic, RdmaNodeStatus, State, nic_id
from dra_driver.fabric.probe.failure_detector import FailureDetector
from dra_driver.fabric.probe.packets import Address
from tests.simulation.nodes import Card, Host

WRITE_SECONDS = 0.01  # The controller writes one object after another.
SPINES = 4


class Design(NamedTuple):
    nodes: int
    rails: int = 1
    per_leaf: int = 8
    leaves_known: bool = True
    network: str = "flat"  # or "racks" with a subnet for each, "links" with a /31, or "infiniband"
    unprobed: float = 0  # The share of the nodes whose NICs have no prober.


class World:
    def __init__(self, random, design, detector=FailureDetector):
        self.random, self.now, self.infiniband = random, 0.0, design.network == "infiniband"
        self.hosts, self.cards, self.named = {}, {}, {}
        self.news, self.withheld, self.probers = set(), set(), defaultdict(set)
        self.dead_spines, self.uplink_loss = set(), {}
        self.writes = self.most_withheld = self.api_until = self.controller_until = 0
        self.steps = self._writer_free_at = 0
        self._events, self._order = [], itertools.count()
        self._make_detector, self.detector, self._terms = detector, None, itertools.count()
        for number in range(design.nodes):
            self._add_host(number, design)
        self._elect()
        self.detector.step(0)
        for name, host in self.hosts.items():
            host.spec = self._store_spec(host, self.detector.spec(name))
            for device, peers in host.spec.peers.items():
                live = host.nics[device].address
                paths = {n: State.OK if live and a else State.IDLE for n, a in peers.items()}
                host.nics[device] = host.nics[device]._replace(paths=paths)
            host.stored_status = RdmaNodeStatus(ENFORCE, dict(host.nics))
            self.detector.observe(name, host.stored_status)
        self.later(0.1, self._control)

    def _add_host(self, number, design):
        host = self.hosts[f"node-{number}"] = Host(self, f"node-{number}")
        probed, rack = self.random.random() >= design.unprobed, number // design.per_leaf
        for rail in range(design.rails):
            n = len(self.cards) + 1
            ip = f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}"
            card = Card(host, f"nic{rail}", Address(ip, 2, 1, 4096), (rail, rack))
            host.cards[card.device] = self.cards[ip] = self.named[card.name] = card
            leaf = Neighbour(f"leaf-{rack}-{rail}") if design.leaves_known else None
            network = {"racks": f"rack-{rack}-{rail}", "links": f"{ip}/31", "infiniband": "ib:a"}
            card.open, address = probed, str(card.address) * probed
            own = network.get(design.network, "10.0.0.0/8")
            host.nics[card.device] = Nic("", str(rail), leaf, False, own, address)
        host.stored_status = RdmaNodeStatus(ENFORCE, dict(host.nics))

    def chance(self, one, other, label=0):
        """Returns the chance that a datagram gets from one card to the other."""
        own = (1 - one.loss_out) * (1 - other.loss_in)
        if one.leaf == other.leaf:
            return own
        if one.side != other.side:
            return 0
        if self.dead_spines and label:
            spine = hash((one.leaf, other.leaf, label)) % SPINES
            own *= (one.leaf[0], spine) not in self.dead_spines
        if self.uplink_loss:
            own *= 1 - max(self.uplink_loss.get(card.leaf, 0) for card in (one, other))
        return own

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def latency(self):
        return self.random.uniform(0.02, 0.25)

    def run(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until

    def note(self, card):
        (self.withheld.add if card.finding and card.finding.withhold else self.withheld.discard)(
            card
        )
        if len(self.withheld) > self.most_withheld:
            offering = sum(each.host.present for each in self.withheld)
            self.most_withheld = max(self.most_withheld, offering)

    def stop_controller(self, seconds):
        self.detector, self.controller_until = None, self.now + seconds

    def _elect(self):
        self.detector = self._make_detector(str(next(self._terms)))
        for name, host in self.hosts.items():
            self.detector.observe(name, host.stored_status, present=host.present)
            if host.stored_spec:
                self.detector.recall(name, host.stored_spec)

    def _control(self):
        self.later(0.1, self._control)
        if self.now < max(self.api_until, self.controller_until):
            return
        if not self.detector:
            self._elect()
        elif not self.news and self.now < self.detector.due:
            return
        news, self.steps = sorted(self.news), self.steps + 1
        self.news.clear()
        for host in map(self.hosts.get, news):
            self.detector.observe(host.name, host.stored_status, present=host.present)
        for name in sorted(self.detector.step(self.now).union(news)):
            host, spec = self.hosts[name], self.detector.spec(name)
            if spec != (old := host.stored_spec):
                # As in the controller, a new test or finding goes before other writes.
                new_tests = spec.confirmation_tests.keys() - old.confirmation_tests
                queue = 0 if new_tests or spec.faults != old.faults else self._writer_free_at
                self._writer_free_at = max(self._writer_free_at, self.now) + WRITE_SECONDS
                self.writes += 1
                self._store_spec(host, spec)
                self.later(max(0, queue - self.now) + WRITE_SECONDS + self.latency(), host.read)

    def _store_spec(self, host, spec):
        host.stored_spec = spec
        for device, peers in spec.peers.items():
            for peer in peers:
                self.probers[peer].add(nic_id(host.name, device))
        return spec
