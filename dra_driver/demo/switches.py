"""Sample switches. A sample host has no cables, so its agent starts out remembering some."""

from pathlib import Path

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.state_files import FabricCache, NeighbourEntry, StateFiles
from dra_driver.config import native
from dra_driver.host.discovery import Host


def connect(host_root: Path, directory: Path, block: str, port: int, swapped: bool) -> None:
    """Cables each rail to its own leaf of the block, or with `swapped` rails 0 and 1 crosswise."""
    neighbours = {}
    for state in scan_once(Host(host_root), native.DEFAULT):
        if isinstance(rail := state.device.attributes.get("rail"), int):
            leaf = f"leaf-{block}{1 - rail if swapped and rail < 2 else rail}"
            neighbours[state.device.function_name] = NeighbourEntry(
                leaf, leaf, str(port), ("spine",)
            )
    directory.mkdir(parents=True, exist_ok=True)
    file = StateFiles(directory).fabric
    file.set(FabricCache(neighbours=neighbours))
    file.sync()
