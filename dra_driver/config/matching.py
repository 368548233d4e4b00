"""Which group, or which pools, a device belongs to."""

import dataclasses
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from dra_driver.config.shared_plugin import ATTRIBUTE_OF, LINK_LAYERS
from dra_driver.model import Config, Device, Group, Link, Offer, Pool, Value

Selector = Mapping[str, tuple[str, ...]]


def offer(config: Config, device: Device, link: Link) -> Offer:
    """Places a device by the config. Its health is for the caller to add."""
    group = next((group for group in config.groups if _joins(device, group)), None)
    pools = tuple(pool for pool in config.pools if not pool_mismatch(device, pool))
    if group:
        extra: dict[str, Value] = {"group": group.name, "shared": group.shares > 1}
        attributes = {**device.attributes, **group.attributes, **extra}
        device = dataclasses.replace(device, attributes=attributes)
    refusal = ""
    if not group and not pools:
        refusal = _why_unmatched(config, device)
    elif not device.uverbs:
        refusal = (
            "it has no uverbs node in /dev/infiniband: load the ib_uverbs module, and mount "
            "the host's /dev if this is a container"
        )
    return Offer(device=device, link=link, group=group, pools=pools, refusal=refusal)


def mismatch(device: Device, selector: Selector) -> str:
    """Returns the first key of `selector` that the device fails, as "wanted X, found Y", or ""."""
    for key, patterns in selector.items():
        value = device.attributes.get(key)
        text = (
            "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        )
        # A list attribute matches as a whole or by any one member.
        candidates = [text, *text.split(",")] if key == "pkeys" else [text]
        if not any(fnmatchcase(each, pattern) for each in candidates for pattern in patterns):
            return _wanted(key, patterns, [text])
    return ""


def pool_mismatch(device: Device, pool: Pool) -> str:
    """Does for a pool what `mismatch` does.

    A pool has no globs, and matches any netdev of a NIC.
    """
    for key, wanted in pool.selectors.items():
        found = [str(device.attributes[ATTRIBUTE_OF[key]])]
        if key == "ifNames":
            found = list(dict.fromkeys([*found, *device.netdevs]))
        elif key == "linkTypes":
            found = [kind for kind, layer in LINK_LAYERS.items() if layer in found]
        if not set(filter(None, found)).intersection(wanted):
            return _wanted(key, wanted, found)
    return ""


def _joins(device: Device, group: Group) -> bool:
    excluded = bool(group.exclude) and not mismatch(device, group.exclude)
    return not excluded and not mismatch(device, group.match)


def _wanted(key: str, wanted: Iterable[str], found: Iterable[str]) -> str:
    return f"wanted {key} {' or '.join(wanted)}, found {' and '.join(found) or 'none'}"


def _why_unmatched(config: Config, device: Device) -> str:
    reasons = [
        f"{group.name}: {mismatch(device, group.match) or 'excluded'}" for group in config.groups
    ]
    reasons += [f"{pool.resource_name}: {pool_mismatch(device, pool)}" for pool in config.pools]
    kind = "pool" if config.pools else "group"
    return f"it matches no {kind} ({'; '.join(reasons) or 'the config has none'})"
