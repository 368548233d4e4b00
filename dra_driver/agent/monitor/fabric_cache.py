"""What this node knows of the fabric, for the inventory, for the next agent and for doctor."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from dra_driver.fabric import documents, findings
from dra_driver.fabric.api import Neighbour, Unreachable
from dra_driver.model import DeviceState, Fault, Reason
from dra_driver.runtime import files
from dra_driver.runtime.exhaustion import raise_if_ours
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import Signal

log = logging.getLogger(__name__)

FILE_NAME = "fabric.json"
VERSION = 1
_FINDING = TypeAdapter(Unreachable)


class NeighbourEntry(NamedTuple):
    """NeighbourEntry is a switch port and its time to live. With 0 seconds it never expires."""

    neighbour: Neighbour
    seconds: int = 0


class FabricCache(NamedTuple):
    """FabricCache files each by the device name of a physical function."""

    neighbours: Mapping[str, NeighbourEntry] = {}
    verdicts: Mapping[str, Unreachable] = {}
    # For doctor, these say why nothing is probed, and why each NIC is not, or else have "".
    off: str = ""
    unprobed: Mapping[str, str] = {}


def encode(facts: FabricCache, boot: str) -> bytes:
    document = {
        "version": VERSION,
        "boot": boot,
        "neighbours": {
            name: heard.neighbour._asdict() | {"seconds": heard.seconds}
            for name, heard in facts.neighbours.items()
        },
        "verdicts": {
            name: _FINDING.dump_python(verdict) for name, verdict in facts.verdicts.items()
        },
        "off": facts.off,
        "unprobed": facts.unprobed,
    }
    return json.dumps(document).encode()


def load(directory: Path, boot: str) -> FabricCache | None:
    """Returns None for a file that is absent or damaged. A verdict does not outlast its boot."""
    try:
        saved = json.loads((directory / FILE_NAME).read_bytes())
        if saved["version"] != VERSION:
            return None
        neighbours = {
            name: NeighbourEntry(neighbour, int(item["seconds"]))
            for name, item in saved["neighbours"].items()
            if (neighbour := documents.read_neighbour(item))
        }
        verdicts = {
            name: _FINDING.validate_python(item) for name, item in saved["verdicts"].items()
        }
        unprobed = {name: str(why) for name, why in saved["unprobed"].items()}
        return FabricCache(
            neighbours, verdicts if saved["boot"] == boot else {}, saved["off"], unprobed
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise_if_ours(error)
        return None


class FabricFacts:
    """FabricFacts is the fault source for probes, and the source of `leafSwitch`."""

    def __init__(self, directory: Path, boot: str, *, enforce: bool) -> None:
        self.changed = Signal()
        self._directory = directory
        self._boot = boot
        self._enforce = enforce
        self._condition = LastError(log, "the fabric can be recorded again")
        self.facts = self._saved = load(directory, boot) or FabricCache()

    def reload(self) -> None:
        """Reads what the agent that was active has learned since this one started."""
        self._saved = load(self._directory, self._boot) or FabricCache()
        self.update(self._saved)

    def leaves(self) -> dict[str, str]:
        return {name: heard.neighbour.switch for name, heard in self.facts.neighbours.items()}

    def fault(self, state: DeviceState) -> Fault | None:
        """A VF is cut off with its PF. A link that is down says more than its probes do."""
        facts, name = self.facts, state.device.function_name
        verdict, heard = facts.verdicts.get(name), facts.neighbours.get(name)
        if not (self._enforce and verdict and verdict.withhold and state.link.active):
            return None
        return Fault(Reason.UNREACHABLE, findings.why_unreachable(verdict, heard and heard[0]))

    def update(self, facts: FabricCache) -> None:
        before, self.facts = self.facts, facts
        if (before.neighbours, before.verdicts) != (facts.neighbours, facts.verdicts):
            self.changed.send()
        if facts == self._saved:
            return
        path = self._directory / FILE_NAME
        try:
            files.replace(str(path), encode(facts, self._boot), durable=False)
            self._saved = facts
            self._condition.clear()
        except OSError as error:
            self._condition.set(f"cannot record the fabric in {path}: {error.strerror}")
