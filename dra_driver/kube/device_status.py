"""A claim's `status.devices`, and the terms on which the node and the controller share it.

The node writes its status twice, as `Ready` and as `Healthy`. While the node cannot speak for
itself the controller replaces `Ready` alone, and afterwards copies it back from `Healthy`.
"""

from typing import NamedTuple

from dra_driver.kube.client import CLAIMS, Client, Object
from dra_driver.kube.dra_objects import DeviceKey, DeviceStatus, ResourceClaim
from dra_driver.kube.events import timestamp
from dra_driver.kube.objects import Condition
from dra_driver.model import DRIVER, Attachment, Ref
from dra_driver.runtime.logs import one_line

READY, HEALTHY = "Ready", "Healthy"
NODE_MANAGER, CONTROLLER_MANAGER = DRIVER, f"{DRIVER}/controller"

Entries = dict[tuple[str, str], DeviceStatus]  # Each entry is filed under its `key`.


class ReadyStatus(NamedTuple):
    """ReadyStatus says whether a device works and why: a condition without its type and time."""

    ok: bool
    reason: str
    message: str

    def condition(self, kind: str, stored: DeviceStatus | None) -> Condition:
        """Keeps the time of the same condition in `stored`, unless the status has changed."""
        old = find_condition(stored, kind)
        since = old["lastTransitionTime"] if old and old["status"] == str(self.ok) else timestamp()
        return {
            "type": kind,
            "status": str(self.ok),
            "reason": self.reason,
            "message": one_line(self.message),
            "lastTransitionTime": since,
        }


def identity(pool: str, unit: str, share_id: str) -> DeviceStatus:
    """Returns a bare entry. It must match an allocation result, even in lacking a shareID."""
    entry = DeviceStatus(driver=DRIVER, pool=pool, device=unit)
    if share_id:
        entry["shareID"] = share_id
    return entry


def key(entry: DeviceKey) -> tuple[str, str]:
    """Leaves the pool out, because all of a claim's devices of this driver are on one node."""
    return entry["device"], entry.get("shareID", "")


def entries(claim: ResourceClaim) -> Entries:
    """Returns the entries of this driver, and none of any other's."""
    every = claim.get("status", {}).get("devices") or ()
    return {key(entry): entry for entry in every if entry["driver"] == DRIVER}


def find_condition(entry: DeviceStatus | None, kind: str) -> Condition | None:
    conditions = entry.get("conditions") if entry else None
    return next((each for each in conditions or () if each["type"] == kind), None)


def apply(
    client: Client, claim: Ref, devices: list[DeviceStatus], manager: str, version: str = ""
) -> None:
    """Makes `devices` all that `manager` says. With `version`, only if the claim is unchanged."""
    metadata = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
    body = {
        "apiVersion": CLAIMS.api_version,
        "kind": "ResourceClaim",
        "metadata": metadata | ({"resourceVersion": version} if version else {}),
        # An empty list would be owned too.
        **({"status": {"devices": devices}} if devices else {}),
    }
    client.apply(CLAIMS, body, manager, "status")


def merge(client: Client, claim: ResourceClaim, devices: list[DeviceStatus]) -> None:
    """Replaces this driver's entries by a merge patch, and only if the claim is unchanged.

    An apply sorts the keys of any driver's opaque parameters, which then counts as a change of the
    immutable spec. A patch leaves their order alone.
    """
    others = [e for e in claim.get("status", {}).get("devices") or () if e["driver"] != DRIVER]
    metadata = {key: claim["metadata"].get(key) for key in ("namespace", "name", "resourceVersion")}
    patch = {"metadata": metadata, "status": {"devices": others + devices or None}}
    client.merge(CLAIMS, patch, "status")


def network_data(attachment: Attachment | None) -> Object:
    """Describes the pod's interface, and is empty until the pod has one."""
    if not (attachment and attachment.ready and attachment.interface):
        return {}
    return {
        "interfaceName": attachment.interface,
        "hardwareAddress": attachment.mac,
        "ips": list(dict.fromkeys(attachment.addresses))[:16],  # the API's limit
    }
