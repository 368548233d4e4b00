"""Pods that come and go, through claims and through an extended resource."""

import contextlib
import time
import uuid

import grpc

from dra_driver.kube.client import CLAIMS
from dra_driver.model import Error, Ref, device_of
from dra_driver.rpc import dra_pb2, sockets

RESOURCE = "example.com/nic"
# The stand-in kubelet raises these while it or the agent is away.
NO_ANSWER = (grpc.RpcError, Error, KeyError, ValueError)
_DRA = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]


def claims(soak, unit, dice):
    node, checker, claim = soak.node, soak.checker, soak.node.claim(unit)
    while not soak.stop.is_set():
        name = f"claim-{claim.uid}"
        with contextlib.suppress(*NO_ANSWER):
            for _ in range(dice.choice([1, 1, 2])):
                if soak.take("an abandoned call"):
                    _abandon(node, claim, dice)
                with soak.starting(unit):
                    if not (result := node.prepare(claim)).error:
                        nodes, _ = node.kubelet.container(result.devices[0].cdi_device_ids)
                        checker.granted(name, device_of(unit), nodes[0])
            time.sleep(dice.random() * 0.2)
        checker.ending(name)
        if unit == device_of(unit) and soak.take("a lost unprepare"):
            node.client.delete(CLAIMS, claim.name, claim.namespace)
            claim = node.claim(unit)
        else:
            unprepare(node, claim)
        time.sleep(dice.random() * 0.1)


def cordoned(soak, unit, dice):
    """Keeps asking for the cordoned NIC. The checker objects if it is ever granted."""
    claim = soak.node.claim(unit)
    while not soak.stop.wait(dice.random()):
        with contextlib.suppress(*NO_ANSWER):
            if not soak.node.prepare(claim).error:
                soak.checker.granted(f"claim-{claim.uid}", unit, "")


def unprepare(node, claim):
    for _ in range(2400):
        with contextlib.suppress(*NO_ANSWER):
            if not node.unprepare(claim).error:
                return
        time.sleep(0.05)
    raise AssertionError(f"{claim} could never be unprepared")


def units(soak, unit, dice):
    kubelet, name = soak.node.kubelet, f"unit-{unit}"
    while not soak.stop.wait(dice.random() * 0.2 if dice.random() < 0.98 else 16):
        pod = Ref(uid=str(uuid.uuid4()), namespace="soak", name="pod")
        with contextlib.suppress(*NO_ANSWER):
            with soak.starting(unit):
                reply = kubelet.allocate(RESOURCE, [unit])
                soak.checker.granted(name, device_of(unit), reply.devices[0].host_path)
            with soak.kubelet_files:
                kubelet.checkpointed = [a for a in kubelet.checkpointed if a.unit != unit]
                kubelet.record(RESOURCE, [unit], pod)
            soak.stop.wait(dice.random() * 0.3 if dice.random() < 0.98 else 16)
            soak.checker.ending(name)
            with soak.kubelet_files:
                kubelet.remove_pod(pod)


def _abandon(node, claim, dice):
    request = dra_pb2.NodePrepareResourcesRequest()
    request.claims.add(uid=claim.uid, namespace=claim.namespace, name=claim.name)
    with contextlib.suppress(grpc.RpcError, IndexError):
        call = sockets.stub(node.kubelet.drivers[-1], _DRA, "NodePrepareResources")
        call(request, dice.random() * 0.01)
