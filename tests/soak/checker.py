"""The truth about who was promised what. It imports nothing of the driver, and reads plain JSON."""

import contextlib
import json
import threading
from typing import NamedTuple


class Promise(NamedTuple):
    device: str
    node: str
    serial: int
    address: str


class Checker:
    def __init__(self, folder, limits):
        self.acknowledged = 0
        self.violations = []
        self._folder, self._limits = folder, limits
        self._lock = threading.Lock()
        self._promises = {}
        self.addresses = 0
        self.cordoned = set()

    def granted(self, name, device, node):
        with self._lock:
            self.acknowledged += 1
            if name in self._promises:
                return
            others = list(self._promises.values())
            if sum(each.device == device for each in others) >= self._limits[device]:
                self.violations.append(f"{device} was given to {name} beside {self._promises}")
            if any(each.node == node and each.device != device for each in others):
                self.violations.append(f"{name} got {node}, which is open to {self._promises}")
            if device in self.cordoned:
                self.violations.append(f"{device} was given to {name}, although it is cordoned")
            if address := self._address(name):
                self.addresses += 1
                if any(each.address == address for each in others):
                    self.violations.append(f"{name} got {address} beside {self._promises}")
            self._promises[name] = Promise(device, node, self.acknowledged, address)

    def damaged(self, name):
        """If its IPAddress is lost too, no record of its address is left for the agent to heed."""
        with self._lock:
            if name in self._promises:
                self._promises[name] = self._promises[name]._replace(address="")

    def ending(self, name):
        with self._lock:
            self._promises.pop(name, None)

    def holders_of(self, devices):
        with self._lock:
            return sorted(name for name, each in self._promises.items() if each.device in devices)

    def check(self, offered):
        """A promise that stood both before and after the look must have been on the disk."""
        for name, promise in self._promises.copy().items():
            # A file that is set aside or restored changes its name between two looks.
            found = any(self._is_recorded(name, promise.device) for _ in range(3))
            if not found and self._promises.get(name) == promise:
                self.violations.append(f"{name} was lost")
        saved = json.loads((self._folder.parent / "cordons.json").read_text())["cordons"]
        for device in self.cordoned:
            if device in offered or device not in saved:
                self.violations.append(f"the cordon of {device} was lifted")
        assert not self.violations, self.violations

    def _address(self, name):
        with contextlib.suppress(FileNotFoundError, ValueError):
            grant = json.loads((self._folder / f"{name}.json").read_text())["grant"]
            return grant["holdings"][0].get("address", "")
        return ""

    def _is_recorded(self, name, device):
        with contextlib.suppress(FileNotFoundError):
            try:
                grant = json.loads((self._folder / f"{name}.json").read_text())["grant"]
            except ValueError:  # We damaged it, and the agent has not read it since.
                return True
            return [each["device"]["name"] for each in grant["holdings"]] == [device]
        return (self._folder / f"{name}.damaged").exists()
