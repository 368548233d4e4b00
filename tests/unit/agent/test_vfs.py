"""Pools of VFs on the agent's own wiring. The kernel's SR-IOV is a stand-in."""

import errno
import random
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from dra_driver.agent.allocator import preference
from dra_driver.agent.plugins.device_plugin.service import Resource
from dra_driver.agent.publish.device_order import DeviceOrder, Place
from dra_driver.agent.watches import Pod
from dra_driver.demo.hosts import write
from dra_driver.host import sriov
from dra_driver.host.net import host_use, vf_settings
from dra_driver.model import Error, Ref, UsageError, unit_grant_id
from dra_driver.rpc import device_plugin_pb2 as pb
from tests.support import hosts
from tests.support.agent import Rig
from tests.support.sriov import Kernel, Killed

PF, RESOURCE = "pci-0000-20-00-0", "example.com/vf"
VFS = [f"pci-0000-21-00-{n}" for n in range(8)]


def group(**vfs):
    return {"name": "rails", "match": {"ifName": "pf"}, "resourceName": RESOURCE} | (
        {"vfs": vfs} if vfs else {}
    )


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        made.kernel = Kernel(made)
        yield made


def settle(rig, *groups):
    """Runs the loop of the pools, with its threads' work done in this one."""

    def submit(work, *arguments):
        (done := Future()).set_result(work(*arguments))
        return done

    if groups:
        rig.start(*groups)
    rig.parts.vfs._workers.submit = submit
    rig.after(11)
    rig.parts.vfs.reconcile()
    rig.after(11, 11)
    return {n: s for n, s in rig.parts.monitor.snapshot.states.items() if s.offered}


def usable(states):
    return [name for name, state in states.items() if not state.conditions]


def hold(rig, *units, name="claim"):
    rig.api.add_claim(ref := Ref(uid=name, namespace="n", name=name), units)
    return rig.parts.dra.claims.prepare(ref)


def test_only_an_unfinished_pool_asks_for_an_early_pass(rig):
    settle(rig, group())
    assert rig.parts.vfs.reconcile() is None
    settle(rig, group(count=3))
    assert rig.parts.vfs.reconcile() is None
    hold(rig, VFS[0])
    settle(rig, group(count=4))
    assert rig.parts.vfs.reconcile() == 5


def test_a_pool_is_offered_in_its_pfs_place_with_identities_that_outlast_a_reboot(rig):
    assert rig.start(group(count=3))["pf"].conditions.blocking.reason == "Reconfiguring"
    states = settle(rig)
    assert list(states) == usable(states) == VFS[:3]
    assert {(s.group.name, s.device.attributes["mtu"]) for s in states.values()} == {
        ("rails", 9000)
    }
    first = dict(rig.kernel.bound_with)
    macs = {each[0].value[4:10] for each in first.values()}
    assert len(macs) == 3 and {mac[0] & 3 for mac in macs} == {2}

    rig.kernel.steps.clear()
    settle(rig, group(count=3))
    assert not rig.kernel.steps

    hold(rig, VFS[1])
    rig.kernel.set_count(0)
    write(rig.tree.root, {"proc/sys/kernel/random/boot_id": "second"})
    assert usable(settle(rig, group(count=3))) == VFS[:3]
    assert rig.kernel.bound_with == first


def test_vfs_are_made_again_after_a_driver_reload(rig):
    settle(rig, group(count=2))
    rig.kernel.set_count(0)
    assert usable(settle(rig)) == VFS[:2] and all(rig.kernel.bound_with.values())


def test_a_kill_after_any_step_ends_in_the_right_pool(tmp_path):
    for step in range(1, 11):
        with Rig(tmp_path / str(step)) as rig:
            kernel = rig.kernel = Kernel(rig)
            settle(rig, group(count=1))
            kernel.steps, kernel.kill_at = [], step
            with pytest.raises(Killed):
                settle(rig, group(count=2))
            unready = [n for n in range(kernel.count) if not kernel.bound_with[n]]
            offered = usable({s.device.name: s for s in rig.start().values()})
            assert not {VFS[n] for n in unready}.intersection(offered)
            kernel.kill_at = None
            assert usable(settle(rig)) == VFS[:2], kernel.steps
            assert kernel.bound_with == kernel.settings


def test_a_resize_waits_for_a_holder_and_says_so_while_the_others_stay_on_offer(rig):
    settle(rig, group(count=2))
    hold(rig, VFS[0], name="job")
    states = settle(rig, group(count=4))
    assert usable(states) == VFS[:2] and rig.kernel.count == 2
    assert "its pool of 4 VFs waits for claim n/job" in states[PF].conditions.blocking.message
    rig.parts.dra.claims.unprepare("job")
    assert list(settle(rig)) == VFS[:4]
    assert list(settle(rig, group(count=1))) == VFS[:1]


def test_another_programs_vfs_are_left_alone_unless_the_config_asks_for_their_pf(rig):
    rig.kernel.set_count(2)
    settle(rig, group())
    assert not rig.kernel.steps
    netdevs = rig.kernel.nic(1).parent / "net"
    (netdevs / "v1").rename(netdevs.with_name("away"))
    message = settle(rig, group(count=3))[PF].conditions.blocking.message
    assert "waits for another network namespace" in message and rig.kernel.count == 2
    netdevs.with_name("away").rename(netdevs / "v1")
    assert usable(settle(rig)) == VFS[:3]
    assert usable(settle(rig, group())) == [PF] and rig.kernel.count == 2


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (lambda k: write(k.pf.parent, {"sriov_totalvfs": 0}), "SRIOV_EN=1"),
        (lambda k: write(k.pf.parent, {"sriov_totalvfs": 2}), "allows 2 VFs"),
        (lambda k: write(k.pf.parent, {"net/pf/bonding/slaves": "a b"}), "in a bond"),
        (lambda k: (k.pf.parent / "sriov_numvfs").unlink(), "node.writableSysfs"),
        (lambda k: setattr(k, "makes_at_most", 0), "made 0 of 4 VFs"),
    ],
)
def test_a_pf_that_cannot_have_its_vfs_gives_one_message(rig, spoil, cure):
    spoil(rig.kernel)
    [state] = settle(rig, group(count=4)).values()
    found = state.conditions.find("Misconfigured")
    assert state.device.name == PF and found.withholds and cure in found.message
    steps = len(rig.kernel.steps)
    settle(rig)
    assert len(rig.kernel.steps) == steps


def test_a_vf_whose_netdev_was_in_a_pod_is_reset_before_its_next_holder_gets_it(rig):
    before = settle(rig, group(count=2))[VFS[0]].device
    hold(rig, VFS[0])
    rig.parts.vfs.note_use(before)
    assert settle(rig)[VFS[0]].device == before
    rig.parts.dra.claims.unprepare("claim")
    [granted] = hold(rig, VFS[0], name="next").holdings
    assert before.kernel_name != granted.device.kernel_name == rig.kernel.nic(0).directory.name

    [old] = rig.parts.allocator.allocate_units(RESOURCE, [VFS[1]])
    assert rig.parts.allocator.allocate_units(RESOURCE, [VFS[1]])[0].holdings == old.holdings
    rig.parts.vfs.note_use(old.holdings[0].device)
    [new] = rig.parts.allocator.allocate_units(RESOURCE, [VFS[1]])
    assert new.holdings[0].device.kernel_name != old.holdings[0].device.kernel_name

    rig.parts.vfs.note_use(new.holdings[0].device)
    rig.parts.allocator.release(unit_grant_id(VFS[1]), new)
    seen = []
    rig.patch(sriov, "bind", lambda *a, bind=sriov.bind: (seen.append(rig.after(1)), bind(*a)))
    assert usable(settle(rig)) == VFS[:2]
    assert [bool(state.conditions) for state in seen[0].values() if state.offered] == [False] * 2


def test_a_vf_that_was_reset_as_its_pf_went_down_is_withheld_until_it_has_its_mac(rig):
    used = settle(rig, group(count=2))[VFS[0]].device
    rig.parts.vfs.note_use(used)
    rig.kernel.pf_answers = False
    states = settle(rig)
    assert usable(states) == [VFS[1]]
    assert "VF 0 did not take its MAC" in states[PF].conditions.blocking.message
    rig.kernel.pf.set_state("DOWN")
    settle(rig)
    rig.kernel.pf.set_state("ACTIVE")
    rig.kernel.pf_answers = True
    assert usable(settle(rig)) == VFS[:2]


def test_a_vf_that_was_never_moved_is_reset_after_its_holder_too(rig):
    before = settle(rig, group(count=1))[VFS[0]].device
    hold(rig, VFS[0])
    rig.parts.dra.claims.unprepare("claim")
    assert settle(rig)[VFS[0]].device.kernel_name != before.kernel_name


def allocate(rig, unit):
    """Returns the name of the RDMA device that the kubelet's Allocate gives a container."""
    service = Resource(RESOURCE, rig.parts.device_plugin._backend, is_pool=False)
    request = pb.AllocateRequest(container_requests=[{"devices_ids": [unit]}])
    [name] = service.Allocate(request, None).container_responses[0].envs.values()
    return name.partition(":")[0]


def run_pod(rig, unit):
    pod, other = (Ref(uid=name, namespace="n", name=name) for name in ("first", "other"))
    rig.api_pods = {each.uid: Pod(each, False, {}) for each in (pod, other)}
    name = allocate(rig, unit)
    rig.kubelet.record(RESOURCE, [unit], pod)
    rig.parts.unit_gc.reconcile()
    return pod, name


@pytest.mark.parametrize("end", ["finished", "force-deleted", "gone, with no API server"])
def test_a_vf_that_goes_straight_to_the_next_pod_is_reset_once(rig, end):
    settle(rig, group(count=1))
    pod, before = run_pod(rig, VFS[0])
    if end == "finished":
        rig.api_pods[pod.uid] = Pod(pod, True, {})
    elif end == "force-deleted":
        del rig.api_pods[pod.uid]
    else:
        rig.api_pods = None
        rig.kubelet.remove_pod(pod)
    assert before != (after := allocate(rig, VFS[0])) == rig.kernel.nic(0).directory.name
    assert allocate(rig, VFS[0]) == after


@pytest.mark.parametrize("api", [True, False])
def test_a_vf_is_not_reset_under_a_live_pod_that_the_kubelet_has_forgotten(rig, api):
    settle(rig, group(count=1))
    _, before = run_pod(rig, VFS[0])
    rig.api_pods = rig.api_pods if api else None
    rig.kernel.steps.clear()
    assert allocate(rig, VFS[0]) == before and not rig.kernel.steps


def test_a_vf_that_is_slow_to_come_back_fails_no_pod_and_outdates_no_reply(rig, caplog):
    settle(rig, group(count=1))
    pod, before = run_pod(rig, VFS[0])
    del rig.api_pods[pod.uid]
    rig.patch(rig.parts.attachments, "detach", Mock(side_effect=Error("waiting for the kernel")))
    assert allocate(rig, VFS[0]) == before
    assert "without a reset: waiting for the kernel" in caplog.text
    rig.parts.attachments.detach.side_effect = None
    assert allocate(rig, VFS[0]) == before


def test_a_shared_vf_is_not_reset_under_its_other_holders(rig):
    first, second = settle(rig, group(count=1) | {"shares": 2})[VFS[0]].units
    allocator = rig.parts.allocator
    allocator.allocate_units(RESOURCE, [first])
    [grant] = allocator.allocate_units(RESOURCE, [second])
    allocator.release(grant.id, grant)
    rig.kernel.steps.clear()
    allocator.allocate_units(RESOURCE, [second])
    assert not rig.kernel.steps


def test_free_vfs_follow_their_pfs_mtu(rig):
    settle(rig, group(count=2))
    hold(rig, VFS[0])
    write(rig.kernel.pf.parent, {"net/pf/mtu": 4200})
    rig.parts.monitor.scanner.rescan_soon()
    assert [each.device.attributes["mtu"] for each in settle(rig).values()] == [9000, 4200]


def test_one_bad_vf_leaves_the_others_in_service_and_the_first_of_them_stands_for_the_port(rig):
    def bring_up(netdev, mtu):
        if netdev == "v0":
            raise OSError(errno.EIO, "Input/output error")
        return rig.kernel._bring_up(netdev, mtu)

    rig.patch(vf_settings, "bring_up", bring_up)
    states = settle(rig, group(count=3))
    assert usable(states) == VFS[1:3] and states[VFS[1]].vf_index == 0


def test_a_refused_resize_never_leads_to_a_reset_of_a_held_vf(rig):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    settle(rig, group(count=2))
    rig.patch(sriov, "set_count", refuse)
    assert usable(settle(rig, group(count=3))) == VFS[:2]
    hold(rig, VFS[0])
    rig.kernel.steps.clear()
    assert usable(settle(rig, group(count=2))) == VFS[:2] and not rig.kernel.steps


def test_dropping_vfs_from_the_config_keeps_those_that_an_operator_has_made_since(rig):
    settle(rig, group(count=17))
    rig.kernel.set_count(2)
    settle(rig, group())
    assert rig.kernel.count == 2 and not rig.parts.vfs.records.all()


def test_a_vf_that_the_host_uses_is_neither_reset_nor_destroyed(rig):
    rig.kernel.set_count(1)
    rig.kernel._bring_up("v0", 1500)
    rig.patch(host_use, "why_in_use", lambda *_: "carries RDMA for nvme_rdma")
    rig.kernel.steps.clear()
    message = settle(rig, group(count=2))[PF].conditions.blocking.message
    assert "the host, where v0 carries RDMA" in message and not rig.kernel.steps


def test_a_vf_of_the_pool_is_also_left_alone_once_the_host_uses_it(rig):
    settle(rig, group(count=1))
    rig.patch(host_use, "why_in_use", lambda *_: "carries RDMA for nvme_rdma")
    rig.kernel.steps.clear()
    write(rig.kernel.pf.parent, {"net/pf/mtu": 4200})
    message = settle(rig, group(count=2, vlan=7))[PF].conditions.blocking.message
    assert "the host, where v0 carries RDMA" in message and not rig.kernel.steps


def test_a_pf_and_its_vfs_are_never_on_offer_together(rig):
    every = {"name": "all"}
    rig.kernel.set_count(2)
    assert usable(settle(rig, every)) == [PF]
    hold(rig, PF)
    rig.kernel._bring_up("v0", 1500)
    rig.parts.monitor.scanner.rescan_soon()
    assert not settle(rig)
    rig.parts.dra.claims.unprepare("claim")
    assert usable(settle(rig)) == [VFS[0]]
    hold(rig, VFS[0])
    only_pfs = every | {"exclude": {"isVF": [True]}}
    assert not settle(rig, only_pfs)
    rig.parts.dra.claims.unprepare("claim")
    assert usable(settle(rig)) == [PF]


def test_a_pfs_dead_link_withholds_vfs_that_still_show_one(rig):
    settle(rig, group(count=2))
    rig.kernel.pf.set_state("DOWN")
    found = rig.after(1)
    assert [s.conditions.blocking.reason for s in found.values() if s.offered] == ["LinkDown"] * 2


def test_vfs_needs_pfs():
    with pytest.raises(UsageError, match="leaves `vfs` no PF"):
        hosts.config({"name": "g", "match": {"isVF": [True]}, "vfs": {"count": 2}})


def test_the_kubelet_is_offered_one_function_of_each_port(tmp_path):
    with Rig(tmp_path) as rig:
        hosts.add_virtual_functions(rig.tree, 8, 8)
        states = {s.device.name: s for s in rig.start().values()}
    free = [name for name, state in states.items() if state.offered]
    for size in (3, 8, 8, 2, 8, 8):
        chosen = preference.choose(states, free, [], size)
        assert len({states[name].device.function for name in chosen}) == size
        free = [name for name in free if name not in chosen]


def test_the_first_free_devices_are_on_distinct_ports_and_seldom_move():
    chance, order, held, moves = random.Random(3), DeviceOrder(), [], 0
    ports = {f"p{port}v{vf}": f"p{port}" for port in range(8) for vf in range(8)}

    def free():
        taken = {name for each in held for name in each}
        names = order.arrange([Place(n, port, False, n not in taken) for n, port in ports.items()])
        return names, [name for name in names if name not in taken]

    first = free()[0]
    for _ in range(8):
        held.append(free()[1][:8])
    held.pop(3), held.pop(0)
    assert free()[0] == first
    for _ in range(500):
        before, available = free()
        size = min(chance.randint(1, 8), len({ports[name] for name in available}))
        assert len({ports[name] for name in available[:size]}) == size
        if size and (not held or chance.random() < 0.5):
            held.append(available[:size])
        else:
            held.pop(chance.randrange(len(held)))
        moves += free()[0] != before
    assert 0 < moves < 250


def test_two_claims_that_are_scheduled_together_each_get_different_ports():
    order, names = DeviceOrder(), [f"{port}{vf}" for port in "ab" for vf in range(3)]
    order.arrange([Place(name, name[0], False, True) for name in names])
    arranged = order.arrange([Place(name, name[0], False, name != "b1") for name in names])
    assert [name[0] for name in arranged if name != "b1"][:4] == ["a", "b", "a", "b"]
