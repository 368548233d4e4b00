"""Finds the pods that POD, TYPE/NAME or a label selector names, with the user's own rights."""

import argparse
import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import NamedTuple

from dra_driver.config.schema import did_you_mean
from dra_driver.kube.client import PODS, ApiError, Client
from dra_driver.kube.objects import Pod
from dra_driver.model import UsageError

FORMS = "NAME, NAMESPACE/NAME, job/NAME or jobset/NAME"
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}"  # A near miss passes, and gets a suggestion.
_TARGET = re.compile(rf"(?:{_NAME}/)?{_NAME}")
_JOB = "Job", "batch.kubernetes.io/job-name"
_JOB_SET = "JobSet", "jobset.sigs.k8s.io/jobset-name"
# Each type has a kind, and the label that its controller puts on its pods.
_TYPES = {
    **dict.fromkeys(("job", "jobs", "job.batch", "jobs.batch"), _JOB),
    **dict.fromkeys(("jobset", "jobsets"), _JOB_SET),
    **dict.fromkeys(("jobset.jobset.x-k8s.io", "jobsets.jobset.x-k8s.io"), _JOB_SET),
}


class Workload(NamedTuple):
    """Workload is one or more pods of one namespace."""

    namespace: str
    pods: list[Pod]


def check_names(target: str | None, options: argparse.Namespace) -> None:
    if target is not None and not _TARGET.fullmatch(target):
        raise UsageError(f"{target!a} is not a pod's name: give {FORMS}")
    if options.namespace and not re.fullmatch(_NAME, options.namespace):
        raise UsageError(f"{options.namespace!a} is not a namespace: see `kubectl get namespaces`")


def named(client: Client, target: str, namespace: str) -> Workload:
    prefix, _, name = target.rpartition("/")
    # A namespace can be called job too, and a pod of that name in it comes first.
    if prefix in _TYPES and not _has_pod(client, prefix, name):
        return _owned(client, namespace, name, *_TYPES[prefix])
    if prefix not in ("", "pod", "pods"):  # `kubectl get -o name` writes pod/NAME.
        namespace = prefix
    if pod := client.find(PODS, name, namespace):
        return Workload(namespace, [pod])
    hint = did_you_mean(name, (item["metadata"]["name"] for item in client.list(PODS, namespace)))
    raise UsageError(f"namespace {namespace} has no pod {name}{hint or ': check the name and -n'}")


def selected(client: Client, selector: str, namespace: str) -> Workload:
    if pods := _matching(client, namespace, selector):
        return Workload(namespace, pods)
    cure = "check the selector and -n, with `kubectl get pods --show-labels`"
    raise UsageError(f"namespace {namespace} has no pod that matches {selector!a}: {cure}")


def owners(pods: Iterable[Pod]) -> list[str]:
    """Returns TYPE/NAME for each Job and JobSet of these pods."""
    found = {
        f"{kind.lower()}/{name}"
        for pod in pods
        for kind, label in (_JOB, _JOB_SET)
        if (name := pod["metadata"].get("labels", {}).get(label))
    }
    return sorted(found)


def _has_pod(client: Client, namespace: str, name: str) -> bool:
    """A tenant has no rights in a namespace called job, and so cannot mean that one."""
    try:
        return "." not in namespace and bool(client.find(PODS, name, namespace))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return False


def _owned(client: Client, namespace: str, name: str, kind: str, label: str) -> Workload:
    if pods := _matching(client, namespace, f"{label}={name}"):
        return Workload(namespace, pods)
    cure = f"check the name and -n, or see `kubectl describe {kind.lower()} {name}`"
    raise UsageError(f"namespace {namespace} has no pod of a {kind} {name}: {cure}")


def _matching(client: Client, namespace: str, selector: str) -> list[Pod]:
    try:
        return list(client.list(PODS, namespace, labelSelector=selector))
    except ApiError as error:
        if error.status != HTTPStatus.BAD_REQUEST:
            raise
        cure = "write it as for `kubectl get pods -l`"
        raise UsageError(f"{selector!a} is not a label selector ({error}): {cure}") from error
