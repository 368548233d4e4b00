"""Each kind of fault, with its weight. A fault ends by itself before the next begins."""

import contextlib
import resource
import shutil
import socket
import time

from dra_driver.demo.hosts import write
from dra_driver.kube import cordons, reservations
from dra_driver.kube.client import CLAIMS, IP_ADDRESSES, RDMA_NODES, SLICES, ApiError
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


@fault(7)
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
            soak.checker.damaged(name)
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


def _lose(soak, resource, **selector):
    """Deletes the objects, and at times brings back those of the time before, as a restore would.

    They get new UIDs and versions, where a real restore of etcd gives them their old ones.
    """
    client, backup = soak.node.client, soak.backups.get(resource, ())
    soak.backups[resource] = list(client.list(resource, **selector))
    client.request("DELETE", resource, resource.path(), query=selector)
    for item in backup if soak.dice.random() < 0.5 else ():
        kept = ("name", "labels", "annotations", "ownerReferences")
        metadata = {key: value for key, value in item["metadata"].items() if key in kept}
        head = {"apiVersion": resource.api_version, "metadata": metadata}
        with _unless_overtaken():
            client.create(resource, item | head)
    if soak.dice.random() < 0.5:
        soak.node.proxy.break_watches(expired=True)


@contextlib.contextmanager
def _unless_overtaken():
    """The agent, the load or the garbage collector can come first."""
    try:
        yield
    except ApiError as error:
        if error.status not in (404, 409):
            raise


@fault(15)
def restored_slices(soak):
    _lose(soak, SLICES, fieldSelector=f"spec.nodeName={soak.node.name}")


@fault(25)
def restored_addresses(soak):
    _lose(soak, IP_ADDRESSES, labelSelector=reservations.of_node(soak.node.name))


@fault(20)
def a_restored_rdma_node(soak):
    _lose(soak, RDMA_NODES, fieldSelector=f"metadata.name={soak.node.name}")
    if soak.dice.random() < 0.3:  # The operator records the cordon again.
        with _unless_overtaken():
            cordons.add(soak.node.client, soak.node.name, soak.CORDONED, "again")


@fault(5)
def a_lost_node(soak):
    soak.node.register_again()


@fault(15)
def lost_claim_status(soak):
    """An allocation cannot be rolled back through the API, so only the agent's part is lost."""
    for claim in soak.node.client.list(CLAIMS, soak.node.namespace):
        if claim["status"].get("devices"):
            metadata = {key: claim["metadata"][key] for key in ("namespace", "name")}
            body = {"metadata": metadata, "status": {"devices": None}}
            with _unless_overtaken():
                soak.node.client.merge(CLAIMS, body, "status")


def _forbid(kind):
    return lambda request: 403 if f"/{kind}" in request.path else None


@fault(50)
def a_forbidden_kind(soak):
    kinds = ["rdmanodes", "nodes", "pods", "ipaddresses", "resourceslices", "resourceclaims"]
    soak.node.proxy.fault = refuse = _forbid(soak.dice.choice(kinds))
    soak.node.proxy.break_watches(expired=True)
    _with_api(soak, refuse)


@fault(1)
def a_start_with_rdma_nodes_forbidden(soak):
    soak.node.proxy.fault = refuse = _forbid("rdmanodes")
    a_kill(soak)
    _with_api(soak, refuse)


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
