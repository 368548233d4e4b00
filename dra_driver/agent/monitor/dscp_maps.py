"""Decides whether the kernel's table of a netdev still shows the NIC's DSCP map.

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
        record = self._file.value
        known = record.ports if record and record.boot == self._boot else ()
        if (in_pod or settings.dscp) and name not in known:
            self._file.set(DscpRecord(self._boot, (*known, name)))
        lost = in_pod or (name in known and not settings.dscp)
        return settings._replace(dscp=None) if lost else settings
