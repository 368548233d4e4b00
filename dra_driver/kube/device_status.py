"""A claim's `status.devices`, and the terms on which the node and the controller share it.

The node writes its verdict twice, as `Ready` and as `Healthy`. While the node cannot speak for
itself the controller replaces `Ready` alone, and afterwards copies it back from `Healthy`.
"""

from typing import NamedTuple

from dra_driver.kube.client import CLAIMS, Client, Object
from dra_driver.kube.events import timestamp
from dra_driver.model import DRIVER, Ref

READY, HEALTHY = "Ready", "Healthy"
NODE_MANAGER, CONTROLLER_MANAGER = DRIVER, f"{DRIVER}/controller"

Entries = dict[tuple[str, str], Object]  # by `key`


class Verdict(NamedTuple):
    """A condition, without its type and time."""

    ok: bool
    reason: str
    message: str

    def condition(self, kind: str, stored: Object) -> Object:
        """It keeps the time of the one in the entry `stored`, unless the status differs."""
        old = condition(stored, kind)
        since = old["lastTransitionTime"] if old.get("status") == str(self.ok) else timestamp()
        return {
            "type": kind,
            "status": str(self.ok),
            "reason": self.reason,
            "message": self.message,
            "lastTransitionTime": since,
        }


def identity(pool: str, unit: str, share_id: str) -> Object:
    """The key of an entry. It must match an allocation result, even in lacking a shareID."""
    share = {"shareID": share_id} if share_id else {}
    return {"driver": DRIVER, "pool": pool, "device": unit, **share}


def key(entry: Object) -> tuple[str, str]:
    """Of an entry or an allocation result. A claim's devices of this driver are on one node."""
    return entry["device"], entry.get("shareID", "")


def entries(claim: Object) -> Entries:
    """This driver's."""
    every = claim.get("status", {}).get("devices") or ()
    return {key(entry): entry for entry in every if entry["driver"] == DRIVER}


def condition(entry: Object, kind: str) -> Object:
    """Empty if the entry has none of that type."""
    return next((each for each in entry.get("conditions") or () if each["type"] == kind), {})


def apply(
    client: Client, claim: Ref, devices: list[Object], manager: str, version: str = ""
) -> None:
    """Makes `devices` all that `manager` says. With `version`, only if the claim is unchanged."""
    metadata = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
    body = {
        "apiVersion": CLAIMS.api_version,
        "kind": "ResourceClaim",
        "metadata": metadata | ({"resourceVersion": version} if version else {}),
        **({"status": {"devices": devices}} if devices else {}),  # even an empty one is owned
    }
    client.apply(CLAIMS, body, manager, "status")
