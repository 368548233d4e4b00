"""A pod's address as an IPAddress object, whose name the API server keeps unique."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from dra_driver.kube.client import Object
from dra_driver.kube.objects import IPAddress
from dra_driver.model import DRIVER, Ref

_MANAGED_BY = "ipaddress.kubernetes.io/managed-by"
_NODE, _GRANT, SUBNET = f"{DRIVER}/node", f"{DRIVER}/grant", f"{DRIVER}/subnet"
_CLAIM, _POD, _HOLDER_UID = f"{DRIVER}/claim", f"{DRIVER}/pod", f"{DRIVER}/holder-uid"
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)

HOST = "host"  # This is the grant of an address that a node has itself.
OURS = f"{_MANAGED_BY}={DRIVER}"


@dataclass(frozen=True, kw_only=True, slots=True)
class Reservation:
    """Reservation is one IPAddress of ours: an address, its node and its holder."""

    address: str  # with no prefix length
    node: str
    holder: Ref
    by_claim: bool  # else the holder is a pod that asked for an extended resource
    uid: str = ""  # of the object

    @classmethod
    def read(cls, item: IPAddress) -> Self:
        metadata = item["metadata"]
        notes = metadata.get("annotations") or {}
        namespace, _, name = notes.get(_CLAIM, notes.get(_POD, "")).partition("/")
        return cls(
            address=metadata["name"],
            node=item["spec"]["parentRef"]["name"],
            holder=Ref(uid=notes.get(_HOLDER_UID, ""), namespace=namespace, name=name),
            by_claim=_CLAIM in notes,
            uid=metadata["uid"],
        )

    def manifest(self, grant_id: str, subnet: str) -> Object:
        labels = {_MANAGED_BY: DRIVER, _NODE: self.node, _GRANT: grant_id, SUBNET: subnet}
        return {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "IPAddress",
            "metadata": {
                "name": self.address,
                "labels": {key: _label(value) for key, value in labels.items()},
                "annotations": {
                    _CLAIM if self.by_claim else _POD: str(self.holder),
                    _HOLDER_UID: self.holder.uid,
                },
            },
            # The admission policy trusts this, which cannot be changed and holds any node's name.
            "spec": {"parentRef": {"group": "", "resource": "nodes", "name": self.node}},
        }


def of_node(node: str) -> str:
    """Returns a label selector."""
    return f"{OURS},{_NODE}={_label(node)}"


def of_pods_on(node: str) -> str:
    """Returns a label selector."""
    return f"{of_node(node)},{_GRANT}!={HOST}"


def of_host(node: str) -> str:
    """Returns a label selector."""
    return f"{of_node(node)},{_GRANT}={HOST}"


def of_subnet(subnet: str) -> str:
    """Returns a label selector."""
    return f"{OURS},{SUBNET}={_label(subnet)}"


def _label(text: str) -> str:
    value = text.replace("/", "_").replace(":", "-")
    return (
        value if _LABEL_VALUE.fullmatch(value) else hashlib.sha256(text.encode()).hexdigest()[:32]
    )
