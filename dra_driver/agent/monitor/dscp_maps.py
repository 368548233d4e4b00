"""Remembers each NIC's DSCP map, which the kernel's table of its netdev can lose.

The kernel empties that table when the netdev changes its namespace, and does not tell the driver.
So the NIC goes on with a map that nothing shows, also after the netdev is back on the host.
"""

from dra_driver.agent.state_files import DscpRecord
from dra_driver.host.net.dcb import Settings
from dra_driver.runtime.state_file import StateFile


class DscpMaps:
    """DscpMaps believes an empty table only of a port that has had no map and no move."""

    def __init__(self, file: StateFile[DscpRecord], boot: str) -> None:
        self._file, self._boot = file, boot

    def checked(self, name: str, settings: Settings, *, in_pod: bool) -> Settings:
        """The table is keyed by interface index alone, so a pod's netdev can show another's."""
        stored = self._file.value
        old = stored if stored and stored.boot == self._boot else DscpRecord(self._boot)
        maps, moved = dict(old.maps), set(old.moved)
        if in_pod:
            moved.add(name)
        elif settings.dscp:
            maps[name] = settings.dscp
            moved.discard(name)
        if (new := DscpRecord(self._boot, maps, tuple(sorted(moved)))) != old:
            self._file.set(new)
        if name in moved:
            return settings._replace(dscp=maps.get(name))
        # Either an operator has removed the map, or another program has moved the netdev.
        return settings._replace(dscp=None) if name in maps and not settings.dscp else settings
