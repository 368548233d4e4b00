"""How the cluster commands word a device of the overview."""

from dra_driver.cli.terminal import Cell
from dra_driver.controller import overview
from dra_driver.controller.explain import supply
from dra_driver.kube.client import Object


def has_failed(device: Object) -> bool:
    return not device["healthy"] and device["reason"] not in overview.OUT_OF_SERVICE


def waiting(device: Object) -> int:
    """Returns how many claims cannot start, because extended resources have the room."""
    if not (device["holders"] and device["shares"]):
        return 0
    if not (units := sum("resourceName" in each for each in device["holders"])):
        return 0
    return max(0, overview.held(device) - max(units, int(device["shares"])))


def label(device: Object) -> str:
    others = ", ".join(filter(None, (device["rdmaDevice"], device["ifName"])))
    return f"{device['name']} ({others})" if others else str(device["name"])


def health(device: Object) -> Cell:
    if device["healthy"]:
        text, colour = "healthy", "green"
    elif device["withheld"]:
        text, colour = device["reason"], "red" if has_failed(device) else "dim"
    else:
        text, colour = f"{device['reason']}, on offer", "yellow"
    return Cell(f"{text} (simulated)" if device["simulated"] else text, colour)


def holder(item: Object) -> str:
    through = item.get("resourceName") or f"claim {item['claim'].partition('/')[2]}"
    through += ", admin" if item.get("adminAccess") else ""
    if item["pods"]:
        return f"{supply.name_holders(item['pods'])} ({through})"
    return f"claim {item['claim']}" if "claim" in item else f"a pod ({through})"
