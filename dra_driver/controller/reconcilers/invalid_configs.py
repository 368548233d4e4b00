"""Reports a wrong RdmaConfig as soon as it is stored, and not when a pod first needs it."""

from functools import partial

from dra_driver.controller.cache.claims import Claim, DeviceClass, Template
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.kube.informer import Key

INVALID = "InvalidRdmaConfig"

_Configured = Claim | Template | DeviceClass | None


def report(cache: Cache, events: EventWriter) -> None:
    def on_change(kind: str, cure: str, key: Key, _: _Configured, new: _Configured) -> None:
        found = []
        if new and new.problems:
            message = f"invalid RdmaConfig, so pods that use it will not start ({cure}): "
            found.append(
                DesiredEvent(kind, new.ref, "config", INVALID, message + "; ".join(new.problems))
            )
        events.set((INVALID, kind, key), found, urgent=True)

    immutable = "correct it and create the object again"
    cache.claims.listen(partial(on_change, "ResourceClaim", immutable))
    cache.templates.listen(partial(on_change, "ResourceClaimTemplate", immutable))
    cache.classes.listen(partial(on_change, "DeviceClass", "edit the class"))
