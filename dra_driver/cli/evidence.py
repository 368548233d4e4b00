"""Gathers what `diagnose` needs about some pods, from only their namespace and their nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import TypeVar

from dra_driver.cli import node_requests, targets
from dra_driver.cli.node_requests import Answers, on_each
from dra_driver.cli.workloads import Workload
from dra_driver.controller.cache import nodes, rdma_nodes, shapes
from dra_driver.controller.cache.informers import OUR_SLICES
from dra_driver.diagnosis import paths
from dra_driver.diagnosis.evidence import Evidence, Failure, Held, Rank
from dra_driver.fabric import findings
from dra_driver.fabric.api import Nic, nic_id
from dra_driver.fabric.inspections import MAX_PODS, Inspection, InspectionRequest
from dra_driver.fabric.probe import path_tests
from dra_driver.kube import agent_report, device_status, fields
from dra_driver.kube.client import CLAIMS, NODES, RDMA_NODES, ApiError, Client
from dra_driver.kube.dra_objects import ResourceClaim
from dra_driver.kube.objects import Pod, RdmaNode
from dra_driver.model import DRIVER, Error, device_of

T = TypeVar("T")

_FEW_CLAIMS = 32  # For more, one list of the namespace is quicker than a request each.
_SILENT = (
    "its node did not answer in time: check that the agent there is Ready and of version "
    "0.2.0 or later, or raise --timeout"
)
_UNREPORTED = "its node has no RdmaNode: check the agent there"


def gather(client: Client, workload: Workload, seconds: float) -> Evidence:
    return _Gatherer(client, workload).gather(seconds)


class _Gatherer:
    def __init__(self, client: Client, workload: Workload) -> None:
        self._client = client
        self._namespace = workload.namespace
        self._pods = _current(workload.pods)
        self._live = [p for p in self._pods if p["spec"].get("nodeName") and not fields.finished(p)]
        self._gaps: list[str] = []

    def gather(self, seconds: float) -> Evidence:
        client = self._client
        names = {pod["spec"].get("nodeName", "") for pod in self._pods} - {""}
        items = self._if_allowed(
            f"get rdmanodes.{DRIVER}",
            lambda: _found(on_each(lambda name: client.find(RDMA_NODES, name), names)),
        )
        may_ask = not self._gaps
        reports = {name: rdma_nodes.read(item) for name, item in items.items()}
        nics = findings.endpoints({name: each.status for name, each in reports.items()})
        held = self._devices(items, nics)
        ranks = [_rank(pod, held.get(pod["metadata"]["uid"], ())) for pod in self._pods]
        evidence = Evidence(ranks, nics, rdma_nodes.faults(reports))
        asked = [p for p in self._live if p["spec"]["nodeName"] in items and _may_hold_nic(p)]
        if may_ask and (answers := self._ask(evidence, asked, seconds)):
            silent = {pod["spec"]["nodeName"] for pod in asked} - answers.inspections.keys()
            why = on_each(self._why_silent, silent) | dict.fromkeys(
                names - items.keys(), _UNREPORTED
            )
            live = {pod["metadata"]["uid"] for pod in self._live if _may_hold_nic(pod)}
            for n, (pod, rank) in enumerate(zip(self._pods, ranks, strict=True)):
                if (uid := pod["metadata"]["uid"]) not in live:
                    continue
                if answer := answers.inspections.get(rank.node):
                    ranks[n] = _inspected(rank, uid, answer)
                else:
                    ranks[n] = rank._replace(unseen=why[rank.node])
            evidence = evidence._replace(outcomes=path_tests.outcomes(answers.stats))
        return evidence._replace(gaps=self._gaps)

    def _if_allowed(self, right: str, read: Callable[[], dict[str, T]]) -> dict[str, T]:
        try:
            return read()
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self._gaps.append(f"you may not {right}: ask an administrator for that right")
            return {}

    def _ask(self, evidence: Evidence, pods: Sequence[Pod], seconds: float) -> Answers | None:
        uids = defaultdict(list)
        for pod in pods:
            uids[pod["spec"]["nodeName"]].append(pod["metadata"]["uid"])
        requests = {n: InspectionRequest(pods=tuple(own[:MAX_PODS])) for n, own in uids.items()}
        try:
            return node_requests.ask(self._client, paths.plan(evidence), requests, seconds)
        except Error as error:
            why = str(error)
            if isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN:
                why = f"you may not patch rdmanodes.{DRIVER}: ask an administrator for that right"
            self._gaps.append(f"no queue pair was read and no probe was sent, as {why}")
            return None

    def _why_silent(self, name: str) -> str:
        try:
            item = self._client.find(NODES, name)
        except ApiError:
            return _SILENT
        absence = nodes.absence(name, nodes.read_node(item) if item else None, published=True)
        return absence[1] if absence else _SILENT

    def _devices(
        self, items: Mapping[str, RdmaNode], nics: Mapping[str, Nic]
    ) -> dict[str, tuple[Held, ...]]:
        """Returns the devices of each pod, by UID."""
        right = f"get and list resourceclaims in namespace {self._namespace}"
        claims = self._if_allowed(right, self._claims)
        claimed = {pod["metadata"]["uid"]: dict(_claimed(pod, claims)) for pod in self._live}
        # A claim's status has its device's health. Slices add the PFs of VFs, and other holders.
        wanted = {
            pod["spec"]["nodeName"]
            for pod in self._live
            if fields.extended_resources(pod)
            or any(
                nic_id(pod["spec"]["nodeName"], name) not in nics
                for name in claimed[pod["metadata"]["uid"]]
            )
        }
        published = self._if_allowed(
            "list resourceslices",
            lambda: on_each(lambda name: self._published(name, items.get(name)), wanted),
        )
        found = {}
        for pod in self._live:
            uid, node = pod["metadata"]["uid"], pod["spec"]["nodeName"]
            known = published.get(node, {})
            failures = dict(_through_resources(pod, known.values())) | claimed[uid]
            found[uid] = tuple(
                _held(node, known.get(name, nodes.Nic(name)), failure, nics)
                for name, failure in sorted(failures.items())
            )
        return found

    def _claims(self) -> dict[str, ResourceClaim]:
        client, namespace = self._client, self._namespace
        names = {name for pod in self._live for name in fields.claim_names(pod)}
        if len(names) <= _FEW_CLAIMS:
            return _found(on_each(lambda name: client.find(CLAIMS, name, namespace), names))
        return {item["metadata"]["name"]: item for item in client.list(CLAIMS, namespace)}

    def _published(self, node: str, item: RdmaNode | None) -> dict[str, nodes.Nic]:
        if item and (entries := agent_report.read_devices(item)) is not None:
            return nodes.nics_of([nodes.from_entries(node, entries)])
        # Version 0 is answered from the API server's cache, and never by a scan of etcd.
        query = {"fieldSelector": f"{OUR_SLICES},spec.nodeName={node}", "resourceVersion": "0"}
        try:
            slices = self._client.list(shapes.SLICE_NICS, **query)
            return nodes.nics_of(map(nodes.read_nics, slices))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # Kubernetes before 1.34 has no slices.
                raise
            return {}


def _found(items: Mapping[str, T | None]) -> dict[str, T]:
    return {name: item for name, item in items.items() if item}


def _may_hold_nic(pod: Pod) -> bool:
    return bool(fields.claim_names(pod) or fields.extended_resources(pod))


def _endings(pod: Pod) -> list[Mapping[str, object]]:
    status: Mapping[str, object] = pod.get("status", {})
    containers = status.get("containerStatuses")
    found: list[Mapping[str, object]] = []
    for each in containers if isinstance(containers, list) else ():
        state = each.get("state", {})
        last = each.get("lastState", {}) if "waiting" in state else state
        if "terminated" in last:
            found.append({**last["terminated"], "name": each["name"]})
    return found


def _current(pods: Sequence[Pod]) -> list[Pod]:
    """Leaves out a pod that ended before a live one was made, which is an earlier attempt."""

    def created(pod: Pod) -> str:
        return str(pod["metadata"].get("creationTimestamp", ""))

    def ended(pod: Pod) -> str:
        return max([created(pod), *(str(each.get("finishedAt") or "") for each in _endings(pod))])

    newest = max((created(pod) for pod in pods if not fields.finished(pod)), default="")
    own = (pod for pod in pods if not fields.finished(pod) or ended(pod) >= newest)
    return sorted(own, key=lambda pod: pod["metadata"]["name"])


def _rank(pod: Pod, devices: tuple[Held, ...]) -> Rank:
    phase = pod.get("status", {}).get("phase", "Pending")
    ended = phase if fields.finished(pod) else ""
    for each in _endings(pod):
        if each.get("exitCode"):  # A helper container may end well while the rank goes on.
            ended = f"container {each['name']} exited with {each['exitCode']}"
    return Rank(pod["metadata"]["name"], pod["spec"].get("nodeName", ""), phase, ended, devices)


def _claimed(pod: Pod, claims: Mapping[str, ResourceClaim]) -> Iterator[tuple[str, Failure | None]]:
    for claim in filter(None, map(claims.get, fields.claim_names(pod))):
        entries = device_status.entries(claim)
        for result in fields.results(claim):
            entry, failure = entries.get(device_status.key(result)), None
            for kind in (device_status.HEALTHY, device_status.READY):
                if (each := device_status.find_condition(entry, kind)) and each["status"] != "True":
                    # The message begins with the device's label, which a finding has already.
                    label, _, rest = each.get("message", "").partition(": ")
                    named = label.startswith(device_of(result["device"]))
                    message = rest if named else each.get("message", "")
                    failure = Failure(each["reason"], message, each["lastTransitionTime"])
            if not result.get("adminAccess"):
                yield device_of(result["device"]), failure


def _through_resources(pod: Pod, nics: Iterable[nodes.Nic]) -> Iterator[tuple[str, Failure | None]]:
    ref = fields.ref(pod)
    for nic in nics:
        for holder in nic.holders:
            if any(str(each) == str(ref) or each.uid == ref.uid for each in holder.pods):
                found = nic.failure_of(holder)
                yield nic.name, Failure(str(found.reason), found.message) if found else None


def _held(node: str, device: nodes.Nic, failure: Failure | None, nics: Mapping[str, Nic]) -> Held:
    own = nics.get(nic_id(node, device.name))
    if own:
        return Held(node, device.name, device.name, own.rdma_device, failure)
    function = targets.function_of({"name": device.name, "pfAddress": device.pf_address})
    return Held(node, device.name, function, device.rdma_device, failure)


def _inspected(rank: Rank, uid: str, answer: Inspection) -> Rank:
    if (pod := answer.pods.get(uid)) is None:
        return rank._replace(unseen=answer.problem or "its node's answer does not list this pod")
    devices = {each.device: each for each in rank.devices}
    for name, use in pod.nics.items():
        known = devices.get(name) or Held(rank.node, name, use.nic or name, use.rdma_device)
        devices[name] = known._replace(function=use.nic or known.function, use=use)
    return rank._replace(devices=tuple(devices.values()), unseen=pod.problem)
