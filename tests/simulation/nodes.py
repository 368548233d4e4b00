"""A simulated node and its NICs. A NIC that is far from every fault sleeps, and only echoes."""

from collections import defaultdict

from dra_driver.fabric.api import ENFORCE, WORKING, RdmaNodeStatus, State, nic_id
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.paths import CLEAN_ANSWERS
from dra_driver.fabric.probe.pinger import TICK_SECONDS, Pinger, Sent
from dra_driver.fabric.probe.reachability import ReachabilityState
from dra_driver.fabric.probe.write_budget import WriteBudget

RECEIVE_DEPTH = 64
FAILED_ARP_SECONDS, ARP_RETRY_SECONDS = 1.2, 1.5
WRITE_PAUSE_SECONDS = 0.05
_QUIET_TICKS = 8


class Card:
    """One NIC, with its cable, its prober and its ReachabilityState."""

    def __init__(self, host, device, address, leaf):
        self.host, self.world, self.device = host, host.world, device
        self.name, self.address, self.leaf = nic_id(host.name, device), address, leaf
        self.loss_out = self.loss_in = self.side = self._quiet = 0
        self.open, self.awake, self.troubled = True, False, False
        self.blamed = {}  # When it was first blamed, by reason.
        self.pinger = self.reachability = self._concluded = None
        self.inbox, self.routes = [], {}

    @property
    def finding(self):
        return self.reachability and self.reachability.finding

    def disturb(self):
        """Keeps it awake for good, and all that probe it."""
        self.troubled = True
        for name in (self.name, *sorted(self.world.probers[self.name])):
            self.world.named[name].wake()

    def wake(self):
        if not self.reachability:
            self._start_with_a_past()
        if not self.awake:
            self.awake = True
            self.world.later(self.world.random.uniform(0, TICK_SECONDS), self.tick)
        self._quiet = 0

    def _start_with_a_past(self):
        states = self.host.nics[self.device].paths
        self.reachability = ReachabilityState(self.world.now)
        self.reachability.recall(states)
        if self.open:
            self.start()
            for name, path in self.pinger.paths.items():
                if states.get(name) is State.OK:
                    path.state, path.streak = State.OK, CLEAN_ANSWERS
                    path.sent[0] = self.world.random.randrange(14)
                    self.routes[path.target.host] = 0, True

    def start(self):
        self.pinger = Pinger(self.address, self.send, lambda: self.world.now)
        self.inbox, self.routes = [], {}
        self.configure()

    def close(self):
        """The prober lets go of the NIC, as it does while a netdev moves."""
        self.disturb()
        self.open, self.pinger = False, None
        self.host.report(
            self.device, self.host.nics[self.device]._replace(address="", outage_id="")
        )

    def reopen(self):
        self.open, self.address = True, self.address._replace(key=self.address.key + 1)
        if self.host.running:
            self.start()

    def configure(self):
        spec = self.host.spec
        tests = {n: s[self.device] for n, s in spec.confirmation_tests.items() if self.device in s}
        if self.pinger:
            self.pinger.configure(spec.peers.get(self.device, {}), tests)
            self.pinger.start_tests()

    def send(self, to, header, size, label):
        world = self.world
        other, (at, found) = world.cards[to.host], self.routes.get(to.host, (None, False))
        if at is None or (not found and world.now >= at + ARP_RETRY_SECONDS):
            chance = world.chance(self, other) * world.chance(other, self)
            found = world.infiniband or world.random.random() < chance
            first, at = (
                at is None,
                world.now + (TICK_SECONDS - 0.01 if found else FAILED_ARP_SECONDS),
            )
            self.routes[to.host] = at if first or not found else 0, found
            self.routes[to.host, "failed"] = not first
        if world.now < at and not self.routes[to.host, "failed"]:
            if found and packets.parse(header).answer:
                world.later(at - world.now + 0.001, self.send, to, header, size, label)
            return Sent.WAIT
        if found:
            self.carry(other, to.key, header, size, label)
        return Sent.YES if found else Sent.NO_NEIGHBOUR

    def carry(self, other, key, header, size, label):
        world = self.world
        chance = world.chance(self, other, label)
        if key != other.address.key or not other.open or not chance:
            return
        if chance < 1 and world.random.random() >= chance:
            return
        if not other.awake:
            packet = packets.parse(header)
            if not packet.answer:
                answer = packets.Packet(True, key, packet.sequence, label).encode()
                other.carry(self, packet.key, answer, size, label)
        elif other.pinger and world.now >= other.host.frozen_until:
            if other.routes.get(self.address.host, (0, True))[1] is False:
                other.routes[self.address.host] = 0, True  # A datagram makes its sender known.
            world.later(0, other.take, self.address, header, size)
        elif other.pinger and len(other.inbox) < RECEIVE_DEPTH:
            other.inbox.append((self.address, header, size))

    def take(self, *arrival):
        if self.pinger:
            self.pinger.receive(*arrival)

    def tick(self):
        world, host = self.world, self.host
        self._quiet = self._quiet + 1 if self._is_quiet() else 0
        if self._quiet >= _QUIET_TICKS:
            self.awake = False
            return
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

    def _is_quiet(self):
        if not self.pinger:
            return not self.troubled
        named, tests = self.world.named, self.host.spec.confirmation_tests.values()
        return not (
            self.troubled
            or any(
                named[n].troubled or p.state not in WORKING for n, p in self.pinger.paths.items()
            )
            or any(self.device in each for each in tests)
        )

    def conclude(self):
        host, result, reachability = self.host, self.pinger.result(), self.reachability
        situation = result, host.spec
        if situation == self._concluded and not self.finding:
            return
        self._concluded = situation
        reachability.update(result, host.spec.faults.get(self.device), self.world.now)
        if self.finding:
            self.blamed.setdefault(self.finding.reason, self.world.now)
        self.world.note(self)
        nic = host.nics[self.device]._replace(
            address=result.address,
            paths=reachability.paths(result, host.spec.peers.get(self.device, {})),
            outage_id=result.outage_id,
            loss_id=result.loss_id,
            lost_flows=result.lost_flows,
            confirmed_outage_id=self.finding.outage_id if self.finding else "",
        )
        host.report(self.device, nic, result.test_results)


class Host:
    """One node, with its agent and its RdmaNode."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.cards, self.nics, self.results = {}, {}, {}
        self.frozen_until = self.offline_until = self.writes = self._paused_until = 0
        self.running = self.present = True
        self.upset = False
        self.spec = self.stored_spec = self.stored_status = self._budget = self._write_at = None

    def disturb(self):
        self.upset = True
        for card in self.cards.values():
            card.disturb()

    def report(self, device, nic, results=None):
        if (nic, results or {}) != (self.nics[device], self.results.get(device, {})):
            self.nics[device], self.results[device] = nic, results or {}
            self._write_later(max(self.world.latency(), self._paused_until - self.world.now))

    def _write_later(self, seconds):
        if self._write_at is None or self.world.now + seconds < self._write_at:
            self._write_at = self.world.now + seconds
            self.world.later(seconds, self._write, self._write_at)

    def _delay(self):
        return max(self.frozen_until, self.offline_until, self.world.api_until) - self.world.now

    def _write(self, at):
        if at != self._write_at:
            return
        self._write_at, self._budget, now = None, self._budget or WriteBudget(), self.world.now
        tests = defaultdict(dict)
        for device, results in self.results.items():
            for name, stats_by_peer in results.items():
                tests[name][device] = stats_by_peer
        status = RdmaNodeStatus(ENFORCE, dict(self.nics), dict(tests))
        if status == self.stored_status or not self.running:
            return
        if (wait := max(self._delay(), self._budget.wait(self.stored_status, status, now))) > 0:
            self._write_later(wait + 0.001)
            return
        self._budget.spend(self.stored_status, status, now)
        self.stored_status, self.writes = status, self.writes + 1
        self._paused_until = now + WRITE_PAUSE_SECONDS
        self.world.later(self.world.latency(), self.world.news.add, self.name)

    def read(self):
        if self._delay() > 0:
            self.world.later(self._delay() + 0.001, self.read)
        elif self.running:
            before, tested = (
                self.spec,
                {d for t in self.stored_spec.confirmation_tests.values() for d in t},
            )
            for device, card in self.cards.items():
                if device in tested or before.peers.get(device) != self.stored_spec.peers.get(
                    device
                ):
                    card.wake()
            self.spec = self.stored_spec
            for card in self.cards.values():
                card.configure()
                if card.pinger and card.awake:
                    card.conclude()

    def kill(self):
        """Its last status stays in the API server, as a real agent's would."""
        self.disturb()
        self.running = False
        for card in self.cards.values():
            card.pinger = None

    def restart(self):
        self.running, self.spec, self._budget = True, self.stored_spec, None
        for card in self.cards.values():
            card.reachability = ReachabilityState(self.world.now, card.finding)
            card.reachability.recall(self.stored_status.nics[card.device].paths)
            if card.open:
                card.reopen()

    def mark_absent(self):
        """The Node turns Unknown."""
        self.present = False
        self.world.news.add(self.name)
