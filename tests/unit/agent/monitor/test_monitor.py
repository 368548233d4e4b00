"""The monitor on a real ledger directory, across restarts and on a stepped clock."""

import os
import threading
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest

from dra_driver.agent.fabric import ports
from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.state_files import UsualLinks
from dra_driver.cli.main import main
from dra_driver.demo.hosts import write
from dra_driver.health import holder_health
from dra_driver.health.link_trend import Usual
from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.scan import Scan
from dra_driver.model import Grant, GrantedDevice, Ref
from tests.support import hosts
from tests.support.hosts import ETHERNET, add_card, add_rails, add_vf, frontend, reasons
from tests.support.waiting import becomes


def forget(rig, name):
    return main(["forget", name, f"--kubelet-dir={rig.kubelet.paths.root}"])


def test_a_nic_that_is_absent_after_a_reboot_is_missing_until_it_is_forgotten(rig, tree, capsys):
    nics = add_rails(tree, 4)
    rig.start()
    nics[1].remove()
    states = rig.start()
    assert reasons(states) == {"rail1": "Missing"}
    assert states["rail2"].device.attributes["rail"] == 2
    assert forget(rig, "rail9") == 2
    assert "give one of pci-0000-20-00-0" in capsys.readouterr().err
    links, kept, gone = rig.parts.files.links, "pci-0000-20-00-0", "pci-0000-21-00-0"
    links.update(lambda _: UsualLinks({kept: Usual(), gone: Usual()}))
    assert forget(rig, "rail1") == 0
    states = rig.after(1)
    assert list(links.value.ports) == [kept]
    assert not reasons(states)
    assert states["rail2"].device.attributes["rail"] == 1
    assert "rail1" not in rig.start()


def test_a_vanished_pf_turns_missing_and_a_vanished_vf_is_forgotten(rig, tree):
    first, second = add_rails(tree, 2)
    virtual = add_vf(tree, "vf", "0000:21:00.2", second)
    rig.start()
    first.remove()
    virtual.remove()
    assert reasons(rig.after(1)) == {"rail0": "DeviceGone", "vf": "DeviceGone"}
    assert reasons(rig.after(601)) == {"rail0": "Missing"}


def test_nothing_is_missing_while_the_host_is_still_loading_its_drivers(rig, tree):
    (nic,) = add_rails(tree, 1)
    rig.start()
    nic.remove()
    write(tree.root, {"proc/uptime": "40.2 100.0"})
    assert not rig.start()
    write(tree.root, {"proc/uptime": "400.2 100.0"})
    assert reasons(rig.after(11)) == {"rail0": "Missing"}


def test_a_card_at_a_new_address_takes_the_place_of_the_old_one(rig, tree):
    (nic,) = add_rails(tree, 1)
    rig.start()
    nic.remove()
    tree.add_nic("moved", "0000:80:00.0")
    assert list(rig.start()) == ["moved"]


def test_roles_outlast_a_slow_rail_a_dead_uplink_and_a_restart(rig, tree):
    rails = add_rails(tree, 2, **ETHERNET)
    uplink = tree.add_nic("uplink", "0000:1b:00.0", netdev="eth0", **ETHERNET)
    tree.set_default_route("eth0")
    rig.start()
    rails[0].set_rate(100)
    uplink.set_state("DOWN")
    tree.set_default_route("rail1")
    for states in (rig.after(11), rig.start()):
        assert frontend(states) == {"uplink"}
        assert reasons(states) == {"rail0": "SlowLink", "uplink": "LinkDown"}


@pytest.mark.parametrize(
    ("rate", "first_to_go"),
    [
        (2.5, ""),
        (400, ""),
        (400, "dev/infiniband/uverbs0"),
        (400, "sys/class/infiniband/*/ports/1/*"),
    ],
)
def test_a_device_that_moves_into_its_pod_is_neither_gone_nor_slow(rig, tree, rate, first_to_go):
    [nic] = add_rails(tree, 1, rate=rate)
    device = rig.start()["rail0"].device
    granted = GrantedDevice(unit=device.name, device=device, device_moved=True)
    with rig.parts.ledger.transaction():
        rig.parts.ledger.put(Grant(holdings=(granted,), resource_name="nvidia.com/ib0"))
    if first_to_go:
        for path in filter(Path.is_file, tree.root.glob(first_to_go)):
            path.unlink()
    else:
        nic.remove()
    for states in (rig.after(1, 10), rig.start()):
        assert not reasons(states) and states["rail0"].device.uverbs == device.uverbs
        assert states["rail0"].device.attributes == device.attributes


def test_a_spare_that_is_cabled_comes_on_offer_and_is_then_no_spare(rig, tree):
    add_rails(tree, 4)
    _, spare = add_card(tree, "fe", "40", ("ACTIVE", "DOWN"))
    assert reasons(rig.start()) == {"fe1": "Spare"}
    spare.set_state("ACTIVE")
    assert not reasons(rig.after(1, 6))
    spare.set_state("DOWN")
    assert reasons(rig.start()) == {"fe1": "LinkDown"}


def test_a_port_that_dies_never_moves_its_card_to_another_group(rig, tree):
    nic = tree.add_nic("mlx4_0", "0000:82:00.0", ports=2, files={"ports/2/link_layer": "Ethernet"})
    rig.start()
    nic.set_state("DOWN")
    for states in (rig.after(1, 11), rig.start()):
        assert (states["mlx4_0"].group.name, reasons(states)) == ("ib", {"mlx4_0": "LinkDown"})


def test_link_errors_withhold_a_nic_and_its_vfs_across_a_restart(rig, tree):
    first, second = add_rails(tree, 2)
    add_vf(tree, "vf", "0000:20:00.2", first)
    first.set_counter("symbol_error", 9000)
    assert not reasons(rig.start())
    first.set_counter("symbol_error", 9200)
    for counter in ("port_rcv_errors", "port_xmit_discards", "../hw_counters/rnr_nak_retry_err"):
        second.set_counter(counter, 10**6)
    expected = {"rail0": "ErrorRate", "vf": "ErrorRate"}
    assert reasons(rig.after(11)) == reasons(rig.start()) == expected
    seen = scan_once(
        Host(tree.root), rig.parts.monitor.snapshot.config, rig.kubelet.paths.plugin_directory
    )
    assert reasons({state.device.kernel_name: state for state in seen}) == expected
    assert not reasons(rig.start({"name": "all", "errorsPerHour": {"symbol_error": 200}}))
    assert reasons(rig.start({"name": "all"})) == expected
    assert not reasons(rig.after(3600))


def test_the_errors_of_a_link_that_is_training_do_not_count(rig, tree):
    (nic,) = add_rails(tree, 1)
    rig.start()
    nic.set_state("DOWN")
    rig.after(1)
    nic.set_counter("symbol_error", 60000)
    nic.set_state("ACTIVE")
    assert not reasons(rig.after(1, 11, 11))


def test_hourly_drops_add_up_across_restarts(rig, tree):
    (nic,) = add_rails(tree, 1)
    seen = []
    for drops in (1, 2, 3):
        rig.start()
        nic.set_counter("link_downed", drops)
        seen.append(reasons(rig.after(1, 60, 3540)))
    assert seen == [{}, {}, {"rail0": "Flapping"}]
    forget(rig, "rail0")
    assert not reasons(rig.after(1))


@pytest.mark.parametrize(("moved", "expected"), [(True, {}), (False, {"rail0": "Flapping"})])
def test_the_drops_of_moving_into_a_pod_and_back_do_not_add_up(rig, tree, moved, expected):
    (nic,) = add_rails(tree, 1, **ETHERNET)
    device = rig.start()["rail0"].device
    granted = GrantedDevice(unit=device.name, device=device, netdev_moved=moved)
    grant = Grant(holdings=(granted,), resource_name="nvidia.com/rdma0")
    for pod in range(3):
        with rig.parts.ledger.transaction():
            rig.parts.ledger.put(grant)
        nic.set_counter("link_downed", 2 * pod + 1)
        rig.after(11, 11, 900, 1)
        with rig.parts.ledger.transaction():
            rig.parts.ledger.remove(grant.id)
        rig.after(1)
        nic.set_counter("link_downed", 2 * pod + 2)
        rig.after(11, 11, 900)
    assert reasons(rig.after(1)) == expected


def test_a_cable_follows_its_link_although_only_vfs_are_offered(rig, tree):
    (physical,) = add_rails(tree, 1)
    both = physical, add_vf(tree, "vf", "0000:20:00.2", physical)
    rig.start({"name": "vfs", "match": {"isVF": True}})
    for state in ("DOWN", "ACTIVE"):
        for nic in both:
            nic.set_state(state)
        rig.after(1, 1, 6)
        (cable,) = ports.of(rig.parts.monitor.snapshot, rig.tree.root).values()
        assert (cable.device.kernel_name, cable.down) == ("rail0", state == "DOWN")


def test_a_vf_that_is_removed_stays_gone_for_a_claim_with_admin_access(rig, tree):
    virtual = add_vf(tree, "vf", "0000:20:00.2", *add_rails(tree, 1))
    device = rig.start()["vf"].device
    granted = GrantedDevice(unit=device.name, device=device, admin=True)
    grant = Grant(claim=Ref(namespace="default", name="claim", uid="1"), holdings=(granted,))
    with rig.parts.ledger.transaction():
        rig.parts.ledger.put(grant)
    virtual.remove()
    state = rig.after(1, 601, 11).get("vf")
    assert holder_health.failure(grant, granted, state, "").reason == "DeviceGone"


def test_a_nic_is_healthy_again_only_once_it_has_its_uverbs_node(rig, tree, caplog):
    caplog.set_level("INFO")
    nic = tree.add_nic("a", "0000:20:00.0")
    rig.start()

    def recoveries():
        rig.parts.monitor.scanner.rescan_soon()
        rig.after(1, 1, 6, 1)
        rig.parts.events.reconcile()
        return caplog.text.count("healthy again")

    nic.remove()
    assert recoveries() == 0
    tree.add_nic("a", "0000:20:00.0", uverbs=0)
    node = tree.root / "dev/infiniband/uverbs0"
    aside = node.rename(tree.root / "aside")
    assert recoveries() == 0
    aside.rename(node)
    assert recoveries() == 1


def test_a_device_that_is_not_offered_is_left_alone(rig, tree, monkeypatch):
    add_rails(tree, 2)
    write(tree.add_nic("bridge", "0000:05:00.0").parent, {"vpd": "SMDL=SW_MNG"})
    read = []
    monkeypatch.setattr(
        sysfs, "_read", lambda path, real=sysfs._read: read.append(path) or real(path)
    )
    rig.start({"name": "ib", "exclude": {"ifName": "rail1"}})
    assert not [p for p in read if "/counters/" in p and "/rail0/" not in p]
    read.clear()
    rig.after(1, 11, 61)
    assert {path.split("/")[-4] for path in read if path.endswith("/1/state")} == {"rail0"}
    assert not [p for p in read if p.endswith("/vpd") or ("/ports/" in p and "/rail0/" not in p)]


def test_an_idle_node_does_not_rewrite_its_memory_and_a_damaged_one_is_learned_anew(rig, tree):
    add_rails(tree, 2)
    rig.start()
    (path,) = rig.directory.rglob("nics.json")
    before, content = path.stat(), path.read_bytes()
    rig.after(1, 11, 700)
    rig.start()
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    path.write_text('{"version": 1, "records": {"x": {"drops": 5}}}')
    assert not reasons(rig.start())
    assert path.read_bytes() == content


def test_an_idle_pf_asks_about_6_firmware_commands_a_second_and_a_vf_few(rig, tree, monkeypatch):
    hosts.add_virtual_functions(tree, cards=1, each=2)
    for nic in tree.nics.values():
        write(nic.directory / "ports/1/pkeys", dict.fromkeys(map(str, range(1, 128)), "0x0000"))
    rig.start()
    commands = Counter()

    def counted(path, real=sysfs._read):
        commands[path.partition("/infiniband/")[2].split("/")[0]] += hosts.firmware_commands(path)
        return real(path)

    monkeypatch.setattr(sysfs, "_read", counted)
    rig.after(*[1] * 600)
    print({name: count / 600 for name, count in commands.items() if count})
    assert 5 <= commands["pf0"] / 600 < 6.5
    assert 0 < commands["pf0v0"] / 600 < 0.4


def test_a_vf_follows_its_pf_at_once_and_is_otherwise_read_at_an_event_or_in_turn(rig, tree):
    hosts.add_virtual_functions(tree, cards=1, each=3)
    rig.start()
    tree.nics["pf0v0"].set_state("DOWN")
    rig.parts.monitor.scanner.poll_soon("pf0v0")
    assert reasons(rig.after(0)) == {"pf0v0": "LinkDown"}
    tree.nics["pf0v1"].set_state("DOWN")
    assert set(reasons(rig.after(*[10] * 6))) == {"pf0v0", "pf0v1"}
    for nic in tree.nics.values():
        nic.set_state("DOWN")
    assert set(reasons(rig.after(1))) == set(tree.nics)


def test_a_port_whose_state_lags_behind_its_event_is_read_once_more(rig, tree):
    hosts.add_virtual_functions(tree, cards=1, each=2)
    rig.start()
    monitor = rig.parts.monitor
    monitor.scanner.poll_soon("pf0v1")
    assert monitor.reconcile() < 1
    tree.nics["pf0v1"].set_state("DOWN")
    assert reasons(rig.after(0.1)) == {"pf0v1": "LinkDown"}
    assert monitor.reconcile() is None


def test_a_vf_that_is_read_in_turn_shows_its_new_settings_and_keeps_the_rest(rig, tree):
    hosts.add_virtual_functions(tree, cards=1, each=1)
    before = rig.start()["pf0v0"].device
    write(tree.nics["pf0v0"].directory, {"ports/1/pkeys/1": "0x8001"})
    after = rig.after(*[10] * 6)["pf0v0"].device
    assert after.attributes == {**before.attributes, "pkeys": "0xffff,0x8001"}
    assert after == rig.start()["pf0v0"].device


def test_a_rate_or_a_partition_that_changes_under_a_steady_link_is_found(rig, tree):
    nic, _ = add_rails(tree, 2)
    rig.start()
    nic.set_rate(100)
    assert reasons(rig.after(10)) == {"rail0": "SlowLink"}
    write(nic.directory, {"ports/1/pkeys/1": "0x8001"})
    assert rig.after(*[10] * 6)["rail0"].device.attributes["pkeys"] == "0xffff,0x8001"


def hold_up_reads(monkeypatch, slow):
    """Makes each full reading of one device wait for the event that is returned."""
    release = threading.Event()

    def read(scan, name, real=Scan.read, **options):
        assert name != slow or release.wait(60)
        return real(scan, name, **options)

    monkeypatch.setattr(Scan, "read", read)
    return release


def test_a_reading_that_began_before_the_uverbs_node_came_is_made_again(rig, tree, monkeypatch):
    add_rails(tree, 1)
    rig.start()
    release = hold_up_reads(monkeypatch, "new")
    tree.add_nic("new", "0000:80:00.0", uverbs=7)
    node = tree.root / "dev/infiniband/uverbs7"
    node.unlink()
    rig.after(0, linger=0)
    node.touch()
    rig.after(0, linger=0)
    release.set()
    # The clock stands still, so no periodic rescan can hide a missed reading.
    becomes(lambda: {name for name, state in rig.after(0).items() if state.offered}, set(tree.nics))


def test_a_new_device_is_unresponsive_only_once_its_first_reading_is_overdue(
    rig, tree, monkeypatch
):
    add_rails(tree, 1)
    rig.start()
    release = hold_up_reads(monkeypatch, "new")
    tree.add_nic("new", "0000:80:00.0")
    assert list(rig.after(0, linger=0)) == ["rail0"]
    assert reasons(rig.after(11, linger=0)) == {"new": "Unresponsive"}
    release.set()
    becomes(lambda: rig.after(0)["new"].conditions, ())


def test_a_reload_between_two_polls_is_seen_without_a_uevent(rig, tree):
    add_rails(tree, 2)
    os.utime(tree.root / "dev/infiniband", (0, 0))  # A file's clock may not tick during this test.
    rig.start()
    hosts.reload_driver(tree, {"rail0": 1, "rail1": 0})
    nodes = {name: state.device.uverbs.path for name, state in rig.after(1).items()}
    assert nodes == {"rail0": "/dev/infiniband/uverbs1", "rail1": "/dev/infiniband/uverbs0"}


def test_a_pass_that_is_cut_short_before_it_publishes_is_made_again(rig, tree, monkeypatch):
    nics = add_rails(tree, 2)
    rig.start()
    nics[0].set_state("DOWN")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(rig.parts.monitor, "_publish", Mock(side_effect=MemoryError))
        rig.after(1)
    assert reasons(rig.after(1)) == {"rail0": "LinkDown"}
