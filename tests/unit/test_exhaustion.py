"""A moment without descriptors, memory or threads must leave nothing wrong for good."""

import builtins
import errno
import io
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import pyudev

from dra_driver.agent.fabric.lldp_listener import LldpListener
from dra_driver.agent.fabric.prober import Prober
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.state_files import FabricCache, StateFiles
from dra_driver.demo.hosts import write
from dra_driver.host import lldp_socket, uevents
from dra_driver.host.discovery import Host
from dra_driver.host.net import links
from dra_driver.kube.client import RDMA_NODES
from dra_driver.kube.informer import OptionalInformer
from dra_driver.model import Pool
from dra_driver.runtime import files
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.runner import Runner

LACK = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
NETNS_MODE = "sys/module/ib_core/parameters/netns_mode"

# The limit is real, so this needs a process of its own.
STARVED_IMPORT = """
import json, resource, sys
import dra_driver.agent.main
from dra_driver.agent.network import interfaces
from dra_driver.runtime.runner import Runner

limits, starved = resource.getrlimit(resource.RLIMIT_NOFILE), []

def starve(event, arguments):
    if event == "import" and arguments[1] and arguments[0] not in starved:
        starved.append(arguments[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))

def load():
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    interfaces.preload()

sys.addaudithook(starve)
runner = Runner()
runner.spawn("sandboxes", load).join()
print(json.dumps([starved, "dra_driver.host.net.host_links" in sys.modules]))
"""


def failing_once(error, then=lambda *_, **__: None):
    failures = [error]

    def call(*arguments, **options):
        if failures:
            raise failures.pop()
        return then(*arguments, **options)

    return call


@contextmanager
def unopenable(name):
    """Stands in for the limit, which would starve the other threads of the test run too."""
    real = builtins.open

    def refuse(path, *arguments, **options):
        if str(path).endswith(name):
            raise LACK
        return real(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for module in (builtins, io):
            patch.setattr(module, "open", refuse)
        yield


@pytest.mark.parametrize(
    "lack",
    [
        LACK,
        MemoryError(),
        RuntimeError("can't start new thread"),
        OSError("libudev.so.1: cannot open shared object file: Too many open files"),
        ImportError("grp.so: cannot open shared object file: Too many open files in system"),
        ImportError("libsqlite3.so.0: failed to map segment from shared object"),
    ],
    ids=repr,
)
def test_a_resource_limit_is_named_and_is_no_bug(lack, caplog):
    Runner().spawn("monitor", failing_once(lack)).join()
    assert "raise this process's limits" in caplog.text
    assert "Traceback" not in caplog.text


def test_a_library_that_is_missing_is_no_resource_limit(caplog):
    missing = "libsqlite3.so.0: cannot open shared object file: No such file or directory"
    Runner().spawn("monitor", failing_once(ImportError(missing))).join()
    assert "Traceback" in caplog.text


def test_a_loop_outlasts_a_late_import_whose_shared_object_cannot_be_opened():
    output = subprocess.check_output([sys.executable, "-c", STARVED_IMPORT])
    starved, loaded = json.loads(output)
    assert starved
    assert loaded


def test_uevents_are_tried_again_since_pyudev_hides_why_it_failed(tmp_path, monkeypatch):
    def poll():
        raise StopIteration  # Nothing else ends a listener.

    monitor = SimpleNamespace(filter_by=lambda _: None, start=lambda: None, poll=poll)
    opening = failing_once(OSError("Could not create udev monitor"), lambda *_, **__: monitor)
    monkeypatch.setattr(pyudev, "Context", object)
    monkeypatch.setattr(pyudev.Monitor, "from_netlink", opening)
    with pytest.raises(StopIteration):
        uevents.follow(tmp_path, lambda: None, threading.Event())


def test_a_netdev_is_listened_to_for_lldp_once_there_is_a_descriptor(tmp_path, monkeypatch):
    write(tmp_path, {"sys/class/net/eth1/ifindex": 7})
    runner, opened, passes = Runner(), [], iter([False, False, True])
    monkeypatch.setattr(lldp_socket, "listen", failing_once(LACK, lambda _, n: opened.append(n)))
    nic = SimpleNamespace(cabled_netdev="eth1")
    listener = LldpListener(tmp_path, lambda: {"nic": nic}, None, Clock())
    stop = SimpleNamespace(is_set=lambda: bool(opened) or next(passes))
    runner.spawn("lldp", lambda: listener.run(stop)).join()
    assert opened == ["eth1"]


def test_a_pools_netdev_is_set_up_once_there_is_a_descriptor(tmp_path, monkeypatch):
    runner, raised = Runner(), []
    monkeypatch.setattr(links, "set_up", failing_once(LACK, lambda _, name: raised.append(name)))
    monkeypatch.setattr(shared_pools, "members", lambda *_: [SimpleNamespace(netdevs=["ib0"])])
    snapshot = SimpleNamespace(config=SimpleNamespace(pools=[Pool(resource_name="rdma/a")]))
    host = Host(tmp_path)
    runner.spawn("start", lambda: shared_pools.set_links_up(snapshot, host, tmp_path)).join()
    assert raised == ["ib0"]


def test_exclusive_mode_is_not_taken_for_shared(tmp_path):
    write(tmp_path, {NETNS_MODE: "N"})
    kernel = Interfaces(tmp_path)
    with unopenable(NETNS_MODE):
        assert kernel.exclusive


def test_a_nic_in_a_pods_namespace_is_not_taken_for_gone(tmp_path):
    nic = SimpleNamespace(function="0000:20:00.0")
    verbs = f"sys/bus/pci/devices/{nic.function}/infiniband_verbs/uverbs0/dev"
    write(tmp_path, {NETNS_MODE: "N", verbs: "231:192"})
    assert Host(tmp_path).is_away(nic)
    with unopenable(NETNS_MODE), pytest.raises(OSError, match=LACK.strerror):
        Host(tmp_path).is_away(nic)


@pytest.mark.parametrize("name", ["labels.json", "fabric.json", "cordons.json", "nics.json"])
def test_a_saved_file_is_not_taken_for_absent(tmp_path, name):
    (tmp_path / name).touch()
    with unopenable(name), pytest.raises(OSError, match=LACK.strerror):
        StateFiles(tmp_path)


def test_a_watch_that_starts_again_keeps_its_objects_meanwhile():
    item, stop, seen = {"metadata": {"name": "n"}}, threading.Event(), []

    def pages(*_):
        seen.append(informer.served)
        return [{"items": [item], "metadata": {"resourceVersion": "1"}}]

    client = SimpleNamespace(
        first_served=lambda _, required: RDMA_NODES,
        pages=pages,
        watch=failing_once(MemoryError(), lambda *_: stop.set() or ()),
    )
    informer = OptionalInformer(client, [RDMA_NODES], dict, lambda: None, look_every=1)
    Runner().spawn("rdma-node-watch", lambda: informer.run(stop)).join()
    assert stop.is_set()
    assert all(seen[1:])
    assert informer.get(("", "n")) == item


def test_the_fabric_loop_does_not_go_back_to_what_is_saved(rig, monkeypatch):
    rig.start()
    fabric = rig.parts.files.fabric
    rig.parts.fabric.reconcile()
    fabric.sync()
    fabric.set(newer := FabricCache(off="probes are off"))
    monkeypatch.setattr(files, "replace", failing_once(LACK))
    with pytest.raises(OSError, match=LACK.strerror):
        fabric.sync()
    assert fabric.load() == newer


def test_a_pids_limit_does_not_end_the_prober(tmp_path, monkeypatch):
    runner, prober = Runner(), Prober(tmp_path, None)

    def second_try(*_, **__):
        runner.stopping.set()
        return Mock()

    pids_limit = BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    monkeypatch.setattr(subprocess, "Popen", failing_once(pids_limit, second_try))
    prober._needed.set()
    runner.spawn("prober", lambda: prober.run(runner.stopping)).join()
    assert runner.stopping.is_set()
