"""The drivers under measurement, each a process on a Node of its own behind a stand-in kubelet."""

import itertools
import os
import time

from dra_driver.demo import hosts, objects
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.demo.process import Process
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, PODS, SLICES
from dra_driver.model import DRIVER
from dra_driver.rpc import dra_pb2, sockets
from tests.benchmarks.usage import AS_IN_THE_IMAGE
from tests.support.node import Service
from tests.support.waiting import eventually

_SERVICE = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
_numbers = itertools.count()


def add_functions(host, count):
    for n in range(count):
        host.add_nic(
            f"mlx5_{n}", f"0000:{0x40 + n // 256:02x}:{n // 8 % 32:02x}.{n % 8}", netdev=f"ib{n}"
        )
    return host


class Contender:
    driver = DRIVER

    def __init__(self, bench, devices):
        self.node = f"n{next(_numbers)}"
        self.directory = bench.directory / self.node
        self.client, self.kubeconfig = bench.client, bench.plane.kubeconfig
        self.size = devices
        self.kubelet = StandInKubelet(self.directory / "k", bench.tmpfs / self.node)
        self.process = None
        objects.add_node(self.client, self.node)

    def __enter__(self):
        self.kubelet.cdi_directory.mkdir()
        self.kubelet.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.kubelet.stop()
        self.wipe()

    def start(self):
        """Returns the seconds until its first slice is stored."""
        registered = self.kubelet.registrations.count(self.driver)
        seconds = self.time_slices(self.spawn, lambda event: event["type"] == "ADDED")
        eventually(lambda: self.kubelet.registrations.count(self.driver) > registered)
        eventually(lambda: len(self.devices()) >= self.size)
        return seconds

    def time_slices(self, action, happened):
        """The seconds from `action` to the first event on this node's slices that `happened`."""
        query = {"fieldSelector": f"spec.nodeName={self.node}"}
        version = next(self.client.pages(SLICES, **query))["metadata"]["resourceVersion"]
        started = time.perf_counter()
        action()
        next(filter(happened, self.client.watch(SLICES, "", version, 60, **query)))
        return time.perf_counter() - started

    def wipe(self):
        query = {"fieldSelector": f"spec.nodeName={self.node}"}
        self.client.request("DELETE", SLICES, SLICES.path(), query=query)

    def devices(self):
        slices = self.client.list(SLICES, fieldSelector=f"spec.nodeName={self.node}")
        return [device["name"] for item in slices for device in item["spec"]["devices"] or ()]

    def claims(self, count):
        """One allocated claim for each of the first `count` devices."""
        claims = []
        for device in self.devices()[:count]:
            metadata = {"namespace": "default", "name": f"c{next(_numbers)}"}
            metadata["annotations"] = {"resource.kubernetes.io/pod-claim-name": "rdma"}
            claim = self.client.create(CLAIMS, {"metadata": metadata, "spec": objects.devices()})
            result = {"request": "nic", "driver": self.driver, "pool": self.node, "device": device}
            claim["status"] = {"allocation": {"devices": {"results": [result]}}}
            ref = fields.ref(self.client.replace(CLAIMS, claim, "status"))
            claims.append(dra_pb2.Claim(namespace=ref.namespace, name=ref.name, uid=ref.uid))
        return claims

    def bind(self, *claims):
        """Gives each claim a new pod, with the writes of the claim controller and the scheduler."""
        for claim in claims:
            metadata = {"namespace": claim.namespace, "name": claim.name}
            pod = self.client.create(PODS, objects.pod(claim.namespace, claim.name, template="t"))
            made = {"resourceClaimStatuses": [{"name": "rdma", "resourceClaimName": claim.name}]}
            self.client.merge(PODS, {"metadata": metadata, "status": made}, "status")
            user = {"resource": "pods", "name": claim.name, "uid": pod["metadata"]["uid"]}
            reserved = {"metadata": metadata, "status": {"reservedFor": [user]}}
            self.client.merge(CLAIMS, reserved, "status")
            binding = {"metadata": metadata, "target": {"kind": "Node", "name": self.node}}
            path = PODS.path(claim.namespace, claim.name, "binding")
            self.client.request("POST", PODS, path, body=binding)

    def delete_pods(self, *claims):
        for claim in claims:
            path = PODS.path(claim.namespace, claim.name)
            self.client.request("DELETE", PODS, path, query={"gracePeriodSeconds": "0"})

    def prepare(self, *claims):
        """One call a claim, all at once. Returns the seconds until the last reply."""
        return self._call("NodePrepareResources", dra_pb2.NodePrepareResourcesRequest, claims)

    def unprepare(self, *claims):
        self._call("NodeUnprepareResources", dra_pb2.NodeUnprepareResourcesRequest, claims)

    def _call(self, method, request_type, claims):
        call = sockets.stub(self.kubelet.drivers[-1], _SERVICE, method)
        requests = [request_type(claims=[claim]) for claim in claims]
        started = time.perf_counter()
        if len(requests) == 1:
            replies = [call(requests[0])]
        else:
            replies = [future.result() for future in [call.future(each) for each in requests]]
        seconds = time.perf_counter() - started
        errors = [result.error for reply in replies for result in reply.claims.values()]
        assert errors == [""] * len(claims), errors
        return seconds


class Ours(Contender):
    def __init__(self, bench, devices, populate=None):
        super().__init__(bench, devices)
        self.host = hosts.HostTree(self.directory / "host")
        if populate:
            populate(self.host)
        elif devices == 8:
            self.host = hosts.gpu_server(self.host.root)
        else:
            add_functions(self.host, devices)

    def spawn(self):
        flags = {
            "node-name": self.node,
            "host-root": self.host.root,
            "kubeconfig": self.kubeconfig,
            "kubelet-dir": self.kubelet.paths.root,
            "cdi-dir": self.kubelet.cdi_directory,
            "nri-socket": self.directory / "nri.sock",
        }
        arguments = ["node", *(f"--{flag}={value}" for flag, value in flags.items())]
        self.process = Service(arguments, self.directory / "log", env=AS_IN_THE_IMAGE)


class Peer(Contender):
    """kubernetes-sigs/dra-example-driver, with its API rate limit lifted."""

    driver = "gpu.example.com"

    def __init__(self, bench, devices):
        super().__init__(bench, devices)
        self._binary = bench.peer

    def spawn(self):
        flags = {
            "node-name": self.node,
            "kubeconfig": self.kubeconfig,
            "num-devices": self.size,
            "cdi-root": self.kubelet.cdi_directory,
            "kubelet-registrar-directory-path": self.kubelet.paths.registry,
            "kubelet-plugins-directory-path": self.kubelet.paths.root / "plugins",
            "kube-api-qps": 100_000,
            "kube-api-burst": 100_000,
        }
        command = [self._binary, *(f"--{flag}={value}" for flag, value in flags.items())]
        self.process = Process(command, self.directory / "log")


class Floor(Contender):
    """The least that a durable prepare can do: one GET of the claim and one synced file."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def devices(self):
        return [f"d{n}" for n in range(self.size)]

    def prepare(self, *claims):
        started = time.perf_counter()
        for claim in claims:
            found = self.client.get(CLAIMS, claim.name, claim.namespace)
            with (self.directory / claim.uid).open("w") as file:
                print(found, file=file, flush=True)
                os.fsync(file.fileno())
        return time.perf_counter() - started

    def unprepare(self, *claims):
        for claim in claims:
            (self.directory / claim.uid).unlink()
