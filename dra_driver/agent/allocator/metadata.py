"""The device metadata file of KEP-5304, which tells a container what its claim was given."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.kube import device_status, fields
from dra_driver.model import DRIVER, Error, Grant, GrantedDevice
from dra_driver.runtime.exhaustion import raise_if_ours

_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


class MetadataFiles:
    """MetadataFiles keeps one file for each request of each claim. They are derived from grants."""

    def __init__(self, directory: Path, node_name: str) -> None:
        self._directory = directory
        self._node_name = node_name

    def mount(self, grant: Grant, granted: GrantedDevice) -> dict[str, object]:
        """Returns the CDI mount that puts the device's file where upstream says."""
        assert grant.claim
        request, claim = _request(granted), f"resourceclaims/{grant.claim.name}"
        if grant.pod_claim_name:
            claim = f"resourceclaimtemplates/{grant.pod_claim_name}"
        return {
            "hostPath": f"{self._directory}/{grant.id}/{request}",
            "containerPath": f"{_IN_CONTAINER}/{claim}/{request}/{DRIVER}-metadata.json",
            "options": ["ro", "bind"],
        }

    def write(self, grant: Grant, snapshot: Snapshot) -> None:
        folder = self._directory / grant.id
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for request in {_request(granted) for granted in grant.holdings}:
                _store(f"{folder}/{request}", self._document(grant, request, snapshot))
        except OSError as error:
            raise_if_ours(error)
            raise Error(f"cannot write in {folder} ({error.strerror}): check that disk") from error

    def remove(self, grant_id: str) -> None:
        shutil.rmtree(self._directory / grant_id, ignore_errors=True)

    def keep_only(self, grant_ids: Collection[str]) -> None:
        for folder in self._directory.glob("*"):
            if folder.name not in grant_ids:
                self.remove(folder.name)

    def _document(self, grant: Grant, request: str, snapshot: Snapshot) -> dict[str, Any]:
        assert grant.claim
        own = [granted for granted in grant.holdings if _request(granted) == request]
        claim = {"name": grant.claim.name, "namespace": grant.claim.namespace}
        return {
            "apiVersion": "metadata.resource.k8s.io/v1alpha1",
            "kind": "DeviceMetadata",
            "metadata": claim | {"uid": grant.claim.uid},
            **({"podClaimName": grant.pod_claim_name} if grant.pod_claim_name else {}),
            "requests": [
                {"name": own[0].request, "devices": [self._device(g, snapshot) for g in own]}
            ],
        }

    def _device(self, granted: GrantedDevice, snapshot: Snapshot) -> dict[str, object]:
        attributes = fields.typed_attributes(snapshot.device(granted).attributes)
        device = {"driver": DRIVER, "pool": self._node_name, "name": granted.unit}
        data = device_status.network_data(granted.attachment)
        network = {"networkData": data} if data else {}
        return {**device, "attributes": attributes, **network}


def _store(path: str, document: dict[str, Any]) -> None:
    """Writes the document with the next generation, unless the file has it already."""

    def encode(generation: int) -> bytes:
        metadata = document["metadata"] | {"generation": generation}
        # With `indent`, Python's encoder would take more time than all the rest of a prepare.
        return json.dumps(document | {"metadata": metadata}).encode() + b"\n"

    # A bind mount follows the inode, so the file is written in place and never replaced.
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
        generation = 0
        if stored := file.read():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                old = json.loads(stored)
                generation = int(old["metadata"]["generation"])
                if old == json.loads(encode(generation)):
                    return
            file.seek(0)
        os.fchmod(file.fileno(), 0o644)
        file.write(encode(generation + 1))
        if stored:
            file.truncate()


def _request(granted: GrantedDevice) -> str:
    """Leaves out the name of a `firstAvailable` choice."""
    return granted.request.partition("/")[0]
