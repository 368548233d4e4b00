"""The truth about who was promised what. It imports nothing of the driver, and reads plain JSON."""

import contextlib
import json
import threading
from typing import NamedTuple


class Promise(NamedTuple):
    device: str
    node: str
    serial: int


class Checker:
    def __init__(self, folder, limits):
        self.acknowledged = 0
        self.violations = []
        self._folder, self._limits = folder, limits
        self._lock = threading.Lock()
        self._promises = {}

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
            self._promises[name] = Promise(device, node, self.acknowledged)

    def ending(self, name):
        with self._lock:
            self._promises.pop(name, None)

    def holders_of(self, devices):
        with self._lock:
            return sorted(name for name, each in self._promises.items() if each.device in devices)

    def check(self):
        """A promise that stood both before and after the look must have been on the disk."""
        for name, promise in self._promises.copy().items():
            # A file that is set aside or restored changes its name between two looks.
            found = any(self._is_recorded(name, promise.device) for _ in range(3))
            if not found and self._promises.get(name) == promise:
                self.violations.append(f"{name} was lost")
        assert not self.violations, self.violations

    def _is_recorded(self, name, device):
        with contextlib.suppress(FileNotFoundError):
            try:
                grant = json.loads((self._folder / f"{name}.json").read_text())["grant"]
            except ValueError:  # We damaged it, and the agent has not read it since.
                return True
            return [each["device"]["name"] for each in grant["holdings"]] == [device]
        return (self._folder / f"{name}.damaged").exists()
