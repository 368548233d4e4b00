"""The self-test from start to end: for each API, two pods go through every stage together."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from dra_driver import __version__, phrases
from dra_driver.controller import overview
from dra_driver.fabric.bandwidth import rates
from dra_driver.kube.client import ApiError, Client
from dra_driver.selftest import manifests, nodes, plan, pods
from dra_driver.selftest.messages import Order, Peer, Stage, State
from dra_driver.selftest.nodes import Node
from dra_driver.selftest.pods import Pods
from dra_driver.selftest.report import LABELS, Redactor, Report, Result, StepError

CLAIM, RESOURCE = "claim", "extended resource"
NEEDS = (
    "selftest needs to list pods in all namespaces, to read what `status` reads and the agents' "
    "ConfigMap, and in the pods' namespace to create, get, patch and delete pods and "
    "resourceclaims, get pods/log and list events"
)
_LEFT_OVER = f"run `kubectl delete pods -A -l {manifests.LABEL}`, and check both nodes' kubelets"
_NO_API = {
    CLAIM: "no DeviceClass offers these NICs to claims on both nodes",
    RESOURCE: "no extended resource offers these NICs on both nodes",
}
_RBAC_REFUSAL = re.compile(r'cannot (\w+) resource "([\w/]+)"')


@dataclass
class SelfTest:
    """SelfTest runs once. The default namespace is the agent's, which has its pull secrets."""

    client: Client
    names: Sequence[str]
    namespace: str
    seconds: int
    progress: Callable[[str], None]
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        self._redact = Redactor(self.names)
        self._redact.hide(self.namespace)
        self._nodes: list[Node] = []

    def run(self) -> Report:
        self.report.versions["rdma-dra"] = __version__
        pairs: plan.Pairs = {}
        with self._step("nodes"):
            self.report.versions["Kubernetes"] = self.client.version()
            for name, label in zip(self.names, LABELS, strict=True):
                self._nodes.append(nodes.read(self.client, name, label, self._redact))
                self.report.nodes[label] = self._nodes[-1].versions
            pairs = plan.pair(self._nodes, self.report)
        offered = {
            CLAIM: {r: nics for r, nics in pairs.items() if all(n.class_name for n in nics)},
            RESOURCE: {r: nics for r, nics in pairs.items() if all(n.resource_name for n in nics)},
        }
        if pairs and not any(offered.values()):
            cure = "give their group a `resourceName`, or set the chart value deviceClasses.create"
            self.report.add("nodes", Result.FAIL, "neither API offers these NICs", cure)
        for api, own in offered.items() if any(offered.values()) else ():
            if not own:
                self.report.add(api, Result.SKIP, _NO_API[api])
            elif not self._test(api, own):
                break
        return self.report

    def _test(self, api: str, pairs: plan.Pairs) -> bool:
        """Returns whether the next API's test can follow."""
        namespace = self.namespace or self._nodes[0].agent["metadata"]["namespace"]
        both, created = Pods(self.client, namespace, self.seconds, self._redact), False
        try:
            with self._step(api):
                self.progress(f"Starting a pod on each node, by {api}")
                for end, node in enumerate(self._nodes):
                    nics = [each[end] for each in pairs.values()]
                    if api == CLAIM:
                        both.create(node, nics, {})
                    else:
                        both.create(node, (), plan.limits(node, nics))
                created = True
                self._move_traffic(api, both, list(pairs))
        finally:
            deleted = both.delete()
            if not deleted:  # After Ctrl-C there is no report to say this.
                self.progress(f"The test's pods could not be deleted: {_LEFT_OVER}")
        with self._step(f"{api}, clean-up"):
            if not deleted:
                raise StepError("the API server did not let the pods be deleted", _LEFT_OVER)
            self._await_release(both)
            if created:
                message = "the pods are gone, and their NICs are free"
                self.report.add(f"{api}, clean-up", Result.PASS, message)
            return created
        return False

    def _move_traffic(self, api: str, both: Pods, rails: Sequence[str]) -> None:
        states = both.reach(Stage.OPEN)
        ends = self._held_rails(api, states, rails)
        self.progress(f"Writing between the pods on {phrases.count(len(ends), 'rail')}")
        sound = [rail for rail, names in ends.items() if not self._faults(states, names)]
        for stage in list(Stage)[1:]:
            if stage is Stage.MEASURE:  # Writes at full rate would slow a job that shares the port.
                sound = [rail for rail in sound if self._is_idle(rail)]
            if not sound:
                break
            chosen = [ends[rail] for rail in sound]
            both.order([_order(stage, end, chosen, states[1 - end]) for end in (0, 1)])
            states = both.reach(stage)
            sound = [rail for rail in sound if not self._faults(states, ends[rail])]
        for rail, names in ends.items():
            self._judge(f"{api}, rail {rail}", states, names)

    def _held_rails(
        self, api: str, states: Sequence[State], rails: Sequence[str]
    ) -> dict[str, list[str]]:
        """Returns the kernel names of the two pods' NICs, for each rail that both pods are on."""
        ends = {}
        for rail in rails:
            names = []
            for node, state in zip(self._nodes, states, strict=True):
                if name := next((n.name for n in node.rails[rail] if n.name in state.nics), ""):
                    self.report.nics[node.label, rail] |= state.nics[name].facts
                    names.append(name)
            if len(names) == len(states):
                ends[rail] = names
            else:
                result = Result.FAIL if api == CLAIM else Result.SKIP
                cure = "check the agents' logs" if api == CLAIM else ""
                self.report.add(f"{api}, rail {rail}", result, "a pod got no NIC on it", cure)
        if not ends:
            raise StepError("the two pods got no NICs on one rail", "name two idle nodes")
        return ends

    def _is_idle(self, rail: str) -> bool:
        return not any(nic.holders for node in self._nodes for nic in node.rails[rail])

    def _faults(self, states: Sequence[State], names: Sequence[str]) -> list[tuple[str, str, str]]:
        """Returns the node's label, the problem and the cure, for each end that has failed."""
        nics = (state.nics[name] for state, name in zip(states, names, strict=True))
        return [(at, n.problem, n.cure) for at, n in zip(LABELS, nics, strict=True) if n.problem]

    def _judge(self, step: str, states: Sequence[State], names: Sequence[str]) -> None:
        if faults := self._faults(states, names):
            _, problem, cure = faults[0]
            where = " and ".join(label for label, other, _ in faults if other == problem)
            self.report.add(step, Result.FAIL, f"the NIC of {where}: {self._redact(problem)}", cure)
            return
        sent = [state.nics[name].rate for state, name in zip(states, names, strict=True)]
        rate = f". A sent {rates.text(sent[0])}, and B {rates.text(sent[1])}" if all(sent) else ""
        self.report.add(step, Result.PASS, f"RDMA writes arrived intact both ways{rate}")

    def _await_release(self, both: Pods) -> None:
        def are_free() -> bool:
            seen = (node for name in self.names for node in overview.fetch(self.client, name))
            holders = (h for node in seen for device in node["devices"] for h in device["holders"])
            return not any(both.names.intersection(holder["pods"]) for holder in holders)

        self.progress("Waiting for the pods to go")
        if not pods.wait_until(both.are_gone, self.seconds):
            raise StepError(f"the pods are still terminating after {self.seconds} s", _LEFT_OVER)
        if not pods.wait_until(are_free, self.seconds):
            cause = f"the pods are gone, but their NICs are still held after {self.seconds} s"
            raise StepError(cause, "check the agents' logs")

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Turns a failure into a line of the report."""
        try:
            yield
        except StepError as error:
            self.report.add(name, Result.FAIL, error.cause, error.cure)
        except ApiError as error:
            self.report.add(name, Result.FAIL, *self._explain(error))

    def _explain(self, error: ApiError) -> tuple[str, str]:
        if refused := _RBAC_REFUSAL.search(str(error)):
            return f"you may not {refused[1]} {refused[2]}", NEEDS
        if not error.status:
            return "the API server does not answer", "check `kubectl get nodes`"
        cures: dict[int, str] = {
            HTTPStatus.UNAUTHORIZED: "log in to the cluster again",
            HTTPStatus.FORBIDDEN: "give --namespace one whose quota and policies allow the pods",
            HTTPStatus.NOT_FOUND: "check --namespace, and that the chart is installed",
        }
        detail = self._redact(str(error).partition(": ")[2])
        cure = cures.get(error.status, "check that `kubectl logs` works for pods on both nodes")
        return f"the API server answered {error.status}: {detail}", cure


def _order(stage: Stage, end: int, rails: Sequence[Sequence[str]], other: State) -> Order:
    peers = {}
    for names in rails:
        nic = other.nics[names[1 - end]]
        assert nic.address and nic.offer  # A NIC that did not open has a problem.
        peers[names[end]] = Peer(nic.address, nic.offer)
    return Order(stage, not end, peers)
