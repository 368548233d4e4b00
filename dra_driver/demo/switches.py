"""Sample switches. A sample host has no cables, so its agent starts out remembering some."""

from pathlib import Path

from dra_driver.config import native
from dra_driver.fabric.reports import Neighbour
from dra_driver.host.discovery import Host
from dra_driver.host.survey import survey
from dra_driver.node.inventory import fabric_facts
from dra_driver.node.inventory.fabric_facts import Facts, Heard


def connect(host_root: Path, directory: Path, block: str, port: int, swapped: bool) -> None:
    """Cables each rail to its own leaf of the block, or with `swapped` rails 0 and 1 crosswise."""
    neighbours = {}
    for offer in survey(Host(host_root), native.DEFAULT):
        if isinstance(rail := offer.device.attributes.get("rail"), int):
            leaf = f"leaf-{block}{1 - rail if swapped and rail < 2 else rail}"
            neighbours[offer.device.function_name] = Heard(
                Neighbour(leaf, leaf, str(port), ("spine",))
            )
    directory.mkdir(parents=True, exist_ok=True)
    (directory / fabric_facts.FILE_NAME).write_bytes(fabric_facts.encode(Facts(neighbours), ""))
