"""IPoIB, which no test machine has: our request beside iproute2's, and a model of the kernel."""

import contextlib
import dataclasses
import socket

import pytest
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.host.net import moved_links, netns, pod_links, rtnetlink
from dra_driver.model import Attachment, Device, GrantedDevice, Netdev, Network, Ref, Sandbox

TAG = "rdma0123456789a"
# strace saw iproute2 6.1 send this for ib0 at index 3, and the namespace at descriptor 4:
#   ip link add link ib0 name rdma0123456789a netns pod type ipoib pkey 0x8012
IPROUTE2 = bytes.fromhex(
    "60000000 10000506 d4bd2e6b 00000000 00000000 00000000 00000000 00000000"
    "08001c00 04000000 08000500 03000000 14000300 72646d61 30313233 34353637"
    "38396100 1c001200 09000100 69706f69 62000000 0c000200 06000100 12800000"
)


class SentError(Exception):
    pass


def meaning(data):
    message = ifinfmsg(data)
    message.decode()
    head = [message["header"]["type"], message["header"]["flags"], message["flags"]]
    return head, sorted(map(repr, message.dump()["attrs"]))


def test_a_child_is_asked_for_as_iproute2_asks(tmp_path, monkeypatch):
    def send(_, data, *rest):
        raise SentError(bytes(data))

    parent = dataclasses.make_dataclass("Parent", ["index"])(3)
    monkeypatch.setattr(rtnetlink.Socket, "interface", lambda *_: parent)
    monkeypatch.setattr(netns, "opened", lambda _: contextlib.nullcontext(4))
    for name in ("send", "sendto"):
        monkeypatch.setattr(socket.socket, name, send)
    with pytest.raises(SentError) as sent:
        pod_links.PodLink(tmp_path, "pod", TAG).add("ipoib", "ib0", pkey=0x12)
    assert meaning(sent.value.args[0]) == meaning(IPROUTE2)


class Kernel:
    """As in ib_core, a move of the device destroys its netdevs and makes a bare one.

    That is on the host before Linux 6.17, and in the device's namespace since.
    """

    def __init__(self, follows):
        self.device, self.netdevs, self.follows = "host", {"host": "configured"}, follows

    def move_device(self, where):
        if where != self.device:
            place = "untagged in the pod" if self.follows and where == "pod" else "host"
            self.device, self.netdevs = where, {place: "bare"}
        return True

    def bring_back(self, *_):
        if "untagged in the pod" in self.netdevs:
            self.netdevs["host"] = self.netdevs.pop("untagged in the pod")

    def restore(self, *_):
        if "host" in self.netdevs:
            self.netdevs["host"] = "configured"
        return "host" in self.netdevs

    def exists(self):
        return "pod" in self.netdevs

    def add(self, *_, **__):
        assert self.netdevs["host"] == "configured"
        self.netdevs["pod"] = "bare"

    def move_in(self, _):
        assert self.netdevs.pop("host") == "configured"
        self.netdevs["pod"] = "bare"

    def move_out(self, _):
        self.netdevs = {"host": "bare"}

    def delete(self):
        del self.netdevs["pod"]

    def configure(self, name, *_, **__):
        self.netdevs["pod"] = "configured"
        return Netdev(name=name)


@pytest.mark.parametrize(
    ("kind", "places"), [("move", ["pod"]), ("ipoib", ["host", "pod"]), (None, ["host"])]
)
@pytest.mark.parametrize("follows", [False, True], ids=["6.12", "6.17"])
def test_ipoib_survives_the_move_of_its_device(tmp_path, monkeypatch, kind, places, follows):
    kernel, ib0 = Kernel(follows), Netdev(name="ib0", kind="ipoib")
    monkeypatch.setattr(Interfaces, "namespace", lambda *_: "pod")
    monkeypatch.setattr(Interfaces, "_link", lambda *_: kernel)
    monkeypatch.setattr(Interfaces, "_move_device_in", lambda *_: kernel.move_device("pod"))
    monkeypatch.setattr(Interfaces, "_move_device_out", lambda *_: kernel.move_device("host"))
    monkeypatch.setattr(moved_links, "restore", kernel.restore)
    monkeypatch.setattr(moved_links, "bring_back", kernel.bring_back)
    monkeypatch.setattr(pod_links, "delete_strays", lambda _: None)
    device = Device(name="d", attributes={"ifName": "ib0"})
    granted = GrantedDevice(
        unit="d", device=device, network=kind and Network(type=kind), device_moved=True
    )
    sandbox = Sandbox(id="s", pod=Ref())
    attachment = Attachment(sandbox=sandbox, saved=ib0 if kind == "move" else None, ipoib=ib0)
    for _ in range(2):  # An agent that was cut off does it all again.
        Interfaces(tmp_path).enter(granted, attachment, TAG)
        assert (kernel.device, kernel.netdevs) == ("pod", dict.fromkeys(places, "configured"))
    assert Interfaces(tmp_path).leave(granted, attachment, TAG)
    assert (kernel.device, kernel.netdevs) == ("host", {"host": "configured"})
