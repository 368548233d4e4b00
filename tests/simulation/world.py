"""A cluster on a simulated clock. A NIC that no fault or test has touched only echoes."""

import heapq
import itertools
from collections import defaultdict

from dra_driver.fabric.api import ENFORCE, Neighbour, Nic, RdmaNodeStatus, State, nic_id
from dra_driver.fabric.probe import packets, peers
from dra_driver.fabric.probe.failure_detector import FailureDetector
from dra_driver.fabric.probe.packets import Address, Packet
from dra_driver.fabric.probe.pinger import TICK_SECONDS, Pinger
from dra_driver.fabric.probe.reachability import ReachabilityState

RECEIVE_DEPTH = 64
WRITE_SECONDS = 0.01  # The controller writes one object after another.
FAILED_ARP_SECONDS = 1.25


class Card:
    """One NIC, with its cable, its prober and its ReachabilityState."""

    def __init__(self, host, device, number):
        self.host, self.world, self.device = host, host.world, device
        self.name = nic_id(host.name, device)
        self.address = Address(f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}", 2, 1, 4096)
        self.loss_out = self.loss_in = 0
        self.blamed_at = None
        self.pinger = self.reachability = self._concluded = None
        self.inbox, self.routes = [], {}

    @property
    def withheld(self):
        return bool(
            self.reachability and self.reachability.finding and self.reachability.finding.withhold
        )

    def wake(self):
        if not self.reachability:
            self.reachability = ReachabilityState(self.world.now)
            self.reachability.recall(self.host.nics[self.device].paths)
            self.start()
            self.routes = {path.target.host: 0 for path in self.pinger.paths.values()}
            self.world.later(self.world.random.uniform(0, TICK_SECONDS), self.tick)
            self.pinger.tick()

    def start(self):
        self.pinger = Pinger(self.address, self.send, lambda: self.world.now)
        self.inbox, self.routes = [], {}
        self.configure()

    def configure(self):
        spec = self.host.spec
        tests = {n: s[self.device] for n, s in spec.confirmation_tests.items() if self.device in s}
        if tests:
            self.wake()
        if self.pinger:
            self.pinger.configure(spec.peers.get(self.device, {}), tests)

    def send(self, to, header, size):
        world, other = self.world, self.world.cards[to.host]
        if to.host not in self.routes:
            dead = 1 in (self.loss_in, self.loss_out, other.loss_in, other.loss_out)
            self.routes[to.host] = world.now + (FAILED_ARP_SECONDS if dead else TICK_SECONDS)
        if (wait := self.routes[to.host] - world.now) > 0:
            if packets.parse(header).answer:
                world.later(wait + 0.001, self.send, to, header, size)
            return False
        self.carry(other, to.key, header, size)
        return True

    def carry(self, other, key, header, size):
        chance = (1 - self.loss_out) * (1 - other.loss_in)
        if key != other.address.key or (chance < 1 and self.world.random.random() >= chance):
            return
        if not other.reachability:
            packet = packets.parse(header)
            if not packet.answer:
                other.carry(self, packet.key, Packet(True, key, packet.sequence).encode(), size)
        elif other.pinger and self.world.now >= other.host.frozen_until:
            other.pinger.receive(self.address.host, 2, header, size)
        elif other.pinger and len(other.inbox) < RECEIVE_DEPTH:
            other.inbox.append((self.address.host, 2, header, size))

    def tick(self):
        world, host = self.world, self.host
        world.later(max(TICK_SECONDS, host.frozen_until - world.now), self.tick)
        if not self.pinger or world.now < host.frozen_until:
            return
        inbox, self.inbox = self.inbox, []
        for arrival in inbox:
            self.pinger.receive(*arrival)
        if len(inbox) >= RECEIVE_DEPTH:
            self.pinger.discard_evidence()
        self.pinger.tick()
        self.conclude()

    def conclude(self):
        host, result, reachability = self.host, self.pinger.result(), self.reachability
        situation = result, host.spec
        if situation == self._concluded and not reachability.finding:
            return
        self._concluded = situation
        reachability.update(result, host.spec.faults.get(self.device), self.world.now)
        if reachability.finding and self.blamed_at is None:
            self.blamed_at = self.world.now
        self.world.note(self)
        nic = host.nics[self.device]._replace(
            address=result.address,
            paths=reachability.paths(result, host.spec.peers.get(self.device, ())),
            outage_id=result.outage_id,
            confirmed_outage_id=reachability.finding.outage_id if reachability.finding else "",
        )
        if (nic, self.pinger.test_results) != (host.nics[self.device], host.results[self.device]):
            host.nics[self.device], host.results[self.device] = nic, dict(self.pinger.test_results)
            host.publish()


class Host:
    """One node, with its agent and its RdmaNode."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.cards, self.nics, self.results = {}, {}, defaultdict(dict)
        self.frozen_until = self.offline_until = 0
        self.running = True
        self.spec = self.stored_spec = self.stored_status = None
        self._publishing = False

    def wake(self):
        for card in self.cards.values():
            self.world.wake_around(card)

    def publish(self):
        if not self._publishing:
            self._publishing = True
            self.world.later(self.world.latency(), self._write)

    def _delay(self):
        return max(self.frozen_until, self.offline_until, self.world.api_until) - self.world.now

    def _write(self):
        if self._delay() > 0:
            self.world.later(self._delay() + 0.001, self._write)
            return
        self._publishing = False
        tests = defaultdict(dict)
        for device, results in self.results.items():
            for name, stats_by_peer in results.items():
                tests[name][device] = stats_by_peer
        self.stored_status = RdmaNodeStatus(ENFORCE, dict(self.nics), dict(tests))
        self.world.writes += 1
        self.world.later(self.world.latency(), self.world.news.add, self.name)

    def read(self):
        if self._delay() > 0:
            self.world.later(self._delay() + 0.001, self.read)
        elif self.running:
            self.spec = self.stored_spec
            for card in self.cards.values():
                card.configure()
                if card.pinger:
                    card.conclude()

    def kill(self):
        """Its last status stays in the API server, as a real agent's would."""
        self.running = False
        for card in self.cards.values():
            card.pinger = None

    def restart(self):
        self.running, self.spec = True, self.stored_spec
        for card in self.cards.values():
            card.address = card.address._replace(key=card.address.key + 1)
            card.reachability = ReachabilityState(self.world.now, card.reachability.finding)
            card.reachability.recall(self.stored_status.nics[card.device].paths)
            card.start()


class World:
    def __init__(self, random, nodes, rails, per_leaf, detector=FailureDetector):
        self.random, self.now = random, 0.0
        self.hosts, self.cards, self.named = {}, {}, {}
        self.news, self.withheld = set(), set()
        self.writes = self.most_withheld = self.api_until = self.controller_until = 0
        self._events, self._order = [], itertools.count()
        self._make_detector, self._detector, self._terms = detector, None, itertools.count()
        self._writer_free_at = 0
        nics = {}
        for number in range(nodes):
            host = self.hosts[f"node-{number}"] = Host(self, f"node-{number}")
            for rail in range(rails):
                card = host.cards[f"nic{rail}"] = Card(host, f"nic{rail}", len(self.cards) + 1)
                self.cards[card.address.host] = self.named[card.name] = card
                leaf = Neighbour(f"leaf-{number // per_leaf}-{rail}")
                nics[card.name] = Nic("", str(rail), leaf, False, "10.0.0.0/8", str(card.address))
        self.mesh = peers.mesh(nics)
        for name, card in self.named.items():
            paths = dict.fromkeys(self.mesh.get(name, ()), State.OK)
            card.host.nics[card.device] = nics[name]._replace(paths=paths)
        for host in self.hosts.values():
            host.stored_status = RdmaNodeStatus(ENFORCE, dict(host.nics))
        self._elect()
        self._detector.step(0)
        for name, host in self.hosts.items():
            host.spec = host.stored_spec = self._detector.spec(name)
        self.later(0.1, self._control)

    def later(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def latency(self):
        return self.random.uniform(0.02, 0.25)

    def run(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until

    def wake_around(self, card):
        for name in (card.name, *sorted(self.mesh.get(card.name, ()))):
            self.named[name].wake()

    def note(self, card):
        (self.withheld.add if card.withheld else self.withheld.discard)(card.name)
        self.most_withheld = max(self.most_withheld, len(self.withheld))

    def stop_controller(self, seconds):
        self._detector, self.controller_until = None, self.now + seconds

    def _elect(self):
        self._detector = self._make_detector(str(next(self._terms)))
        for name, host in self.hosts.items():
            self._detector.observe(name, host.stored_status)
            if host.stored_spec:
                self._detector.recall(name, host.stored_spec)

    def _control(self):
        self.later(0.1, self._control)
        if self.now < max(self.api_until, self.controller_until):
            return
        if not self._detector:
            self._elect()
        news = sorted(self.news)
        self.news.clear()
        for name in news:
            self._detector.observe(name, self.hosts[name].stored_status)
        for name in sorted(self._detector.step(self.now).union(news)):
            host, spec = self.hosts[name], self._detector.spec(name)
            if spec != host.stored_spec:
                self._writer_free_at = max(self._writer_free_at, self.now) + WRITE_SECONDS
                self.writes += 1
                host.stored_spec = spec
                self.later(self._writer_free_at - self.now + self.latency(), host.read)
