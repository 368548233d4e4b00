"""The self-test's pods and claims. The pods meet the Pod Security Standard `restricted`."""

import json
from collections.abc import Mapping, Sequence

from dra_driver.kube.client import Object
from dra_driver.model import DRIVER
from dra_driver.selftest.nodes import Nic, Node

LABEL = "app.kubernetes.io/name=rdma-dra-selftest"
ORDER_ANNOTATION = f"{DRIVER}/selftest-order"
CONTAINER = "peer"
_NOBODY = 65534


def pod(node: Node, namespace: str, name: str, limits: Mapping[str, int], seconds: int) -> Object:
    """With no `limits`, the pod uses the claim of its own name.

    The kubelet ends the pod after `seconds`, which frees its NICs even if the command is killed.
    """
    agent = node.agent["spec"]
    main = next((c for c in agent["containers"] if c["name"] == "agent"), agent["containers"][0])
    container = {
        "name": CONTAINER,
        "image": main["image"],
        "imagePullPolicy": main["imagePullPolicy"],
        "command": ["rdma-dra", "peer", "--order=/selftest/order"],
        "resources": {
            "requests": {"cpu": "10m", "memory": "64Mi"},
            "limits": {"cpu": "1", "memory": "512Mi", **limits},
            "claims": [] if limits else [{"name": "rdma"}],
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "volumeMounts": [{"name": "selftest", "mountPath": "/selftest"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # A pod that set nodeName would bypass the scheduler, which is what allocates a claim.
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
    order = {"fieldPath": f"metadata.annotations['{ORDER_ANNOTATION}']"}
    spec = {
        "containers": [container],
        "resourceClaims": [] if limits else [{"name": "rdma", "resourceClaimName": name}],
        "volumes": [
            {"name": "selftest", "downwardAPI": {"items": [{"path": "order", "fieldRef": order}]}}
        ],
        "affinity": {"nodeAffinity": affinity},
        "tolerations": agent.get("tolerations", []),
        "imagePullSecrets": agent.get("imagePullSecrets", []),
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _NOBODY,
            "runAsGroup": _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        "activeDeadlineSeconds": seconds,
        "terminationGracePeriodSeconds": 5,
    }
    return {"metadata": _metadata(namespace, name), "spec": spec}


def claim(owner: Object, nics: Sequence[Nic]) -> Object:
    """`owner` is the pod as the API server has stored it. The claim goes when that pod does."""
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    metadata = _metadata(owner["metadata"]["namespace"], name)
    metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}]
    requests = [{"name": f"nic{n}", "exactly": _request(nic)} for n, nic in enumerate(nics)]
    return {"metadata": metadata, "spec": {"devices": {"requests": requests}}}


def _request(nic: Nic) -> Object:
    expression = f'device.attributes["{DRIVER}"].rdmaDevice == {json.dumps(nic.name)}'
    return {"deviceClassName": nic.class_name, "selectors": [{"cel": {"expression": expression}}]}


def _metadata(namespace: str, name: str) -> Object:
    key, _, value = LABEL.partition("=")
    return {"namespace": namespace, "name": name, "labels": {key: value}}
