"""The rules for QosMismatch and LinkErrors, and the loop that feeds them."""

import errno
import logging
import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dra_driver.agent.monitor.dscp_maps import DscpMaps
from dra_driver.agent.monitor.link_audit import LinkAudit
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.state_files import StateFiles, UsualLinks
from dra_driver.fabric.api import Nic, State
from dra_driver.fabric.usual_qos import UsualQos
from dra_driver.health import checks, qos
from dra_driver.health.link_trend import LinkTrend, Sample
from dra_driver.health.observation import NodeFacts, Observation
from dra_driver.health.qos import PortQos
from dra_driver.host import link_quality
from dra_driver.host.link_quality import Quality
from dra_driver.host.net import dcb, devlink, ethtool, ethtool_netlink, netns, raw_rtnetlink
from dra_driver.host.net.dcb import Settings
from dra_driver.host.net.ethtool_netlink import Fec, Pause
from dra_driver.host.optics import Optics
from tests.support.hosts import ETHERNET, add_rails, add_vf, look

DEFAULT_MAP = tuple((dscp, dscp >> 3) for dscp in range(64))
LOSSLESS = Settings(1 << 3, DEFAULT_MAP)
USUAL = "PFC on priority 3, for DSCP 24-31"


@pytest.fixture
def states(tree):
    [physical] = add_rails(tree, 1, **ETHERNET)
    add_vf(tree, "vf", "0000:20:00.2", physical, **ETHERNET)
    return look(tree, {"name": "all"})


@pytest.mark.parametrize(
    ("traffic_class", "port", "words"),
    [
        (106, PortQos(LOSSLESS, switch_pfc=8, usual=USUAL), None),
        (None, PortQos(LOSSLESS), None),
        (106, PortQos(Settings(8, None), usual=USUAL), None),
        (106, PortQos(LOSSLESS, usual="PFC on priority 3"), None),
        (106, PortQos(Settings(16, None), usual=USUAL), "most of its fabric"),
        (106, PortQos(Settings(0)), None),
        (106, PortQos(Settings(0, DEFAULT_MAP), switch_pfc=0, usual="no PFC"), None),
        (160, PortQos(LOSSLESS), "(DSCP 40) falls in the lossy priority 5"),
        (0, PortQos(LOSSLESS), "lossy priority 0"),
        (160, PortQos(Settings(8, ((26, 3),))), None),
        (106, PortQos(Settings(8)), "does not trust DSCP"),
        (106, PortQos(Settings(8), has_vlan=True), None),
        (106, PortQos(Settings(8, other_rules=True)), None),
        (None, PortQos(LOSSLESS, switch_pfc=0), "switch port has no PFC"),
        (None, PortQos(Settings(0), switch_pfc=0x18), "switch port has PFC on priority 3-4"),
        (None, PortQos(Settings(8), usual=USUAL), f"most of its fabric has {USUAL}"),
    ],
)
def test_only_a_contradiction_is_a_mismatch(states, traffic_class, port, words):
    state = states["rail0"]
    state = replace(state, group=replace(state.group, traffic_class=traffic_class))
    found = qos.mismatch(state, port)
    assert (words in found.message and not found.withholds) if words else found is None


def test_a_vf_has_the_mismatch_of_its_pf(states):
    node = NodeFacts(qos={states["rail0"].device.name: PortQos(LOSSLESS, switch_pfc=0)})
    assert [c.reason for c in checks.run(Observation(state=states["vf"], node=node))] == [
        "QosMismatch"
    ]


class Cable:
    """A link of 400 Gb/s that is read every 5 minutes."""

    def __init__(self):
        self.trend, self.at, self.bits, self.blocks, self.drops = LinkTrend(), 0, 0, 0, 0

    def read(self, times=1, ratio=1e-8, lost=0, light=1e-3, heat=50, serial=b"a", peers=()):
        for _ in range(times):
            self.at, self.blocks = self.at + 300, self.blocks + lost
            self.bits += int(ratio * 400e9 * 300)
            module = Optics(serial, heat, (1e-3, light, 1e-7), (), 2e-4, 70)
            quality = Quality(fec=Fec(0, self.blocks, self.bits), optics=module)
            self.trend.add(Sample(self.at, quality, 400, self.drops))
        found = self.trend.condition(peers, self.at)
        return found.message if found else ""


@pytest.mark.parametrize(
    ("change", "readings", "words"),
    [
        ({"lost": 1}, 2, "failed to correct"),
        ({"ratio": 1e-5}, 3, "100 times as much"),
        ({"light": 4e-4}, 2, "lane 2 receives less than half"),
        ({"light": 1e-4}, 2, "lane 2 receives less light than its module's"),
        ({"heat": 75}, 2, "hotter"),
    ],
)
def test_a_lasting_sign_is_named_until_it_ends(change, readings, words):
    cable = Cable()
    assert not cable.read(20) and not cable.read(readings - 1, **change)
    assert words in cable.read(**change) and words in cable.read(300, **change)
    assert not cable.read(12)


def test_what_is_normal_for_a_link_raises_nothing():
    rng, cable = random.Random(1), Cable()
    for _ in range(600):
        assert not cable.read(ratio=10 ** rng.uniform(-7, -5), light=rng.uniform(7e-4, 1.2e-3))
    for _ in range(5):
        cable.drops += 1
        assert not cable.read(lost=1000)
    cable.bits = cable.blocks = 0
    assert not cable.read(5, light=3e-4, serial=b"another")
    clean, shared = Cable(), Cable()
    assert not clean.read(20, ratio=0) and not clean.read(5, ratio=1e-7)
    assert not shared.read(20) and not shared.read(5, ratio=1e-5, peers=[5e-6])


def fabric(settings, paths=State.OK):
    usual = UsualQos()
    for number, each in enumerate(settings):
        nic = Nic(rail="0", network="10.0.0.0/24", qos=each, paths={"n0/nic": paths})
        usual.observe(f"n{number}", {"nic": nic})
    return usual


@pytest.mark.parametrize(
    ("settings", "odd"),
    [("aaab", {"n3"}), ("aab", set()), ("aaaabb", set()), ([*"aaa", ""], set()), ("aaaa", set())],
)
def test_only_a_clear_majority_makes_a_node_odd(settings, odd):
    usual = fabric(settings)
    assert usual.step(0) == odd and all(usual.of(node) == {"nic": "a"} for node in odd)


def test_an_unknown_map_is_compared_by_its_pfc_alone():
    usual = fabric([*["3, x"] * 3, *["3"] * 9, "3, y", "4"])
    assert usual.step(0) == {"n12", "n13"}
    assert (usual.of("n12"), usual.of("n13")) == ({"nic": "3, x"}, {"nic": "3"})


def test_a_map_outlasts_the_move_that_empties_its_table_until_a_boot(tmp_path):
    def checked(settings, boot="one", in_pod=False):
        files = StateFiles(tmp_path)  # Each call is a new agent's.
        found = DscpMaps(files.dscp, boot).checked("nic", settings, in_pod=in_pod)
        files.sync()
        return found.dscp

    assert checked(Settings(8)) == ()
    assert checked(Settings(8), in_pod=True) is checked(Settings(8)) is None
    assert checked(LOSSLESS) == DEFAULT_MAP and checked(Settings(8)) is None
    assert checked(Settings(8), in_pod=True) == checked(Settings(8)) == DEFAULT_MAP
    assert checked(Settings(8), boot="two") == ()


def test_a_separate_fabric_is_not_odd_and_a_large_one_tells_only_the_odd_node():
    assert not fabric("aaab", State.NEVER).step(0)
    usual = fabric("a" * 14999 + "b")
    assert usual.step(0) == {"n14999"}
    usual.observe("n14999", {})
    assert not usual.step(1) and usual.step(10) == {"n14999"} and not usual.of("n14999")


@pytest.fixture
def driver(tree, states, monkeypatch, tmp_path):
    """A stand-in for mlx5, which counts each call at its estimated cost in firmware commands."""
    rig = SimpleNamespace(now=0, commands=Counter(), error=0)

    def answer(module, name, cost, result):
        def call(netdev, *arguments):
            rig.commands[netdev] += cost(*arguments)
            if rig.error:
                raise OSError(rig.error, "refused")
            return result(*arguments)

        monkeypatch.setattr(module, name, call)

    def cmis(_address, page, offset, length):
        return {(0, 0): b"\x18\0\0", (1, 0x9F): b"\3\7"}.get((page, offset), bytes(length))

    # The statistics ask for some 15 groups of counters, and for several of each priority.
    answer(ethtool, "statistics_here", lambda: 64, dict)
    # The kernel also asks for ETS (three registers for each of 8 classes), rates and buffers.
    answer(dcb, "read", lambda: 40, lambda: LOSSLESS)
    answer(ethtool_netlink, "fec", lambda: 4, Fec)
    answer(ethtool_netlink, "pause", lambda: 2, lambda: Pause({}, {}))
    # One command finds the module, and each further one reads 48 bytes.
    answer(ethtool_netlink, "module_bytes", lambda *a: 1 + math.ceil(a[-1] / 48), cmis)
    link = raw_rtnetlink.Link(2, "rail0", "", b"", True, 0, 0, None, "")
    monkeypatch.setattr(raw_rtnetlink, "links", lambda: [link])
    monkeypatch.setattr(devlink, "reporters", list)
    ledger, clock = SimpleNamespace(holders=lambda _: ()), SimpleNamespace(now=lambda: rig.now)

    def start():
        rig.files = files = StateFiles(tmp_path)
        rig.audit = LinkAudit(tree.root, ledger, DscpMaps(files.dscp, "boot"), files.links, clock)

    rig.start = start
    start()
    rig.make_real = lambda: monkeypatch.setattr(netns, "has_host", lambda _: True)

    def run(seconds, each_pass=lambda: None):
        for _ in range(seconds // 5):
            each_pass()
            rig.audit.reconcile(Snapshot(states={s.device.name: s for s in states.values()}))
            rig.now += 5

    rig.run = run
    return rig


@pytest.mark.parametrize("change", [{"ratio": 1e-5}, {"light": 4e-4}])
def test_a_sign_outlasts_a_restart_but_not_a_new_module(change):
    cable = Cable()
    cable.read(20)
    cable.trend = LinkTrend(cable.trend.usual)
    assert cable.read(30, **change)
    cable.trend = LinkTrend(cable.trend.usual)
    assert not cable.read(30, serial=b"another", **change)


def test_faded_light_is_named_after_a_restart_until_its_past_is_erased(driver, monkeypatch):
    def receive(watts):
        quality = Quality(optics=Optics(b"a", 50, (watts,)))
        monkeypatch.setattr(link_quality, "read", lambda *_: quality)

    driver.make_real()
    receive(1e-3)
    driver.run(4000)
    driver.files.sync()
    receive(4e-4)
    driver.start()
    driver.run(700)
    assert driver.audit.findings.link_errors
    StateFiles(driver.files.links.path.parent).links.update(lambda _: UsualLinks())
    driver.run(700, driver.files.sync)
    assert not driver.audit.findings.link_errors


def test_a_sample_host_asks_nothing_of_this_machine(driver):
    driver.run(600)
    assert not driver.commands and not driver.audit.readings


def test_the_audit_adds_under_a_tenth_to_an_idle_pfs_firmware_commands(driver, states):
    driver.make_real()
    driver.run(3000)
    print(rate := driver.commands["rail0"] / 3000)
    assert list(driver.commands) == ["rail0"] and 0 < rate < 6.1 / 10
    assert driver.audit.summary(states["rail0"].device.name) == USUAL


def test_a_switch_that_keeps_changing_causes_a_reading_every_30_seconds(driver, states):
    driver.make_real()
    driver.run(5)
    one, name = driver.commands["rail0"], states["rail0"].device.name
    driver.run(300, lambda: setattr(driver.audit, "switch_pfc", {name: driver.now % 256}))
    assert driver.commands["rail0"] == 11 * one


@pytest.mark.parametrize(("error", "readings"), [(errno.EOPNOTSUPP, 1), (errno.EIO, 4)])
def test_a_failure_is_logged_once_and_a_lacking_call_is_not_repeated(
    driver, states, caplog, error, readings
):
    caplog.set_level(logging.INFO)
    driver.make_real()
    driver.error = error
    driver.run(5)
    one = driver.commands["rail0"]
    driver.run(1000)
    assert driver.commands["rail0"] == readings * one and caplog.text.count("unknown") == 5
    assert not any(driver.audit.findings)
    device, driver.error = states["rail0"].device, 0
    device = replace(device, attributes={**device.attributes, "firmware": "newer"})
    states["rail0"] = replace(states["rail0"], device=device)
    driver.run(5)
    assert driver.audit.summary(device.name) == USUAL
