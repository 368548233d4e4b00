"""Each kind of fault, with its weight. A fault ends by itself before the next begins."""

import contextlib
import resource
import shutil
import socket
import time

from dra_driver.demo.hosts import write
from tests.support import hosts
from tests.support.networking import rdma_config
from tests.support.waiting import eventually

FAULTS = {}


def fault(weight):
    def register(function):
        FAULTS[function.__name__.replace("_", " ")] = function, weight
        return function

    return register


def _pause(soak, longest=0.04):
    time.sleep(soak.dice.random() * longest)


def _with_api(soak, answer):
    soak.node.proxy.fault = answer
    _pause(soak)
    soak.node.proxy.fault = lambda request: None


def _with_limit(soak, kind, value):
    pid = soak.node.agent.pid
    limits = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (value, limits[1]))
    _pause(soak)
    resource.prlimit(pid, kind, limits)


@fault(8)
def a_kill(soak):
    soak.node.agent.kill()
    soak.start_agent()


@fault(2)
def a_reboot(soak):
    """The pods' containers are taken to start again, with the nodes that they had."""

    def reboot():
        with soak.starting(*soak.SHAKY):
            # A holder may need this lock once more before it ends, so the wait is outside it.
            if soak.checker.holders_of(soak.SHAKY):
                return False
            soak.node.agent.kill()
            shutil.rmtree(soak.node.kubelet.cdi_directory, ignore_errors=True)
            write(soak.node.host.root, {"proc/sys/kernel/random/boot_id": soak.dice.random()})
            soak.start_agent()
            return True

    eventually(reboot, "a moment when no one holds a shaky device", timeout=300)


@fault(2)
def two_agents(soak):
    old = soak.node.agent
    soak.start_agent()
    _pause(soak, 0.5)
    old.stop()
    soak.runtime.accept()


@fault(3)
def a_damaged_grant(soak):
    soak.node.agent.kill()
    for name in soak.checker.holders_of(soak.STEADY)[:1]:
        if (path := soak.node.ledger / f"{name}.json").exists():
            path.write_text("{")
    soak.start_agent()


@fault(4)
def a_kubelet_restart(soak):
    with soak.kubelet_files:
        soak.node.restart_kubelet()
    eventually(lambda: soak.node.kubelet.drivers)


@fault(4)
def a_driver_reload(soak):
    """A container that starts before the agent has noticed is the runtime's race, and not ours."""
    with soak.starting(*soak.SHAKY):
        soak.node.agent.kill()
        numbers = soak.dice.sample(range(len(soak.STEADY), len(soak.STEADY) + 2), 2)
        hosts.reload_driver(soak.node.host, dict(zip(("shaky0", "shaky1"), numbers, strict=True)))
        soak.start_agent()


@fault(3)
def a_link_drop(soak):
    nic = soak.node.host.nics[soak.dice.choice(["shaky0", "shaky1"])]
    nic.set_state("DOWN")
    _pause(soak, 1.2)
    nic.set_state("ACTIVE")


@fault(150)
def an_api_refusal(soak):
    status = soak.dice.choice([401, 403, 429, 500, 503])
    _with_api(soak, lambda request: status)


@fault(100)
def an_api_outage(soak):
    _with_api(soak, lambda request: "drop")


@fault(100)
def a_stalled_request(soak):
    seconds, ending = soak.dice.random() * 0.3, soak.dice.choice([None, "drop"])
    _with_api(soak, lambda request: time.sleep(seconds) or ending)


@fault(50)
def a_broken_watch(soak):
    soak.node.proxy.break_watches(expired=soak.dice.random() < 0.5)


@fault(50)
def wiped_slices(soak):
    soak.node.wipe_slices()


@fault(30)
def a_full_disk(soak):
    _with_limit(soak, resource.RLIMIT_FSIZE, 0)


@fault(60)
def no_descriptors(soak):
    _with_limit(soak, resource.RLIMIT_NOFILE, 3)


@fault(60)
def an_unreadable_pods_folder(soak):
    pods = soak.node.kubelet.paths.root / "pods"
    with soak.kubelet_files:
        hidden = pods.rename(pods.with_name("hidden"))
        _pause(soak)
        hidden.rename(pods)


@fault(50)
def a_bad_config(soak):
    soak.node.configure("groups: [")
    _pause(soak)
    soak.node.configure(soak.config)


@fault(5)
def a_runtime_restart(soak):
    soak.runtime.accept()


@fault(50)
def a_flood_on_the_probe_port(soak):
    host, _, port = soak.node.agent.address.partition(":")
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        for _ in range(40):
            stack.enter_context(socket.create_connection((host, int(port)))).send(b"GET /")


@fault(20)
def a_hostile_claim(soak):
    config = rdma_config(**{f"\x1b{n}": 1 for n in range(400)}) * 4
    with contextlib.suppress(*soak.NO_ANSWER):
        assert soak.node.prepare(soak.node.claim(soak.STEADY[0], config=config)).error


@fault(200)
def an_abandoned_call(soak):
    soak.give("an abandoned call")


@fault(50)
def a_lost_unprepare(soak):
    soak.give("a lost unprepare")
