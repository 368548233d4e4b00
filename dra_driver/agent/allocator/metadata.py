"""The device metadata file of KEP-5304, which tells a container what its claim was given."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.kube import fields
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
            "hostPath": str(self._directory / grant.id / request),
            "containerPath": f"{_IN_CONTAINER}/{claim}/{request}/{DRIVER}-metadata.json",
            "options": ["ro", "bind"],
        }

    def write(self, grant: Grant, snapshot: Snapshot) -> None:
        folder = self._directory / grant.id
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for request in {_request(granted) for granted in grant.holdings}:
                self._write(folder / request, grant, snapshot)
        except OSError as error:
            raise_if_ours(error)
            raise Error(f"cannot write in {folder} ({error.strerror}): check that disk") from error

    def remove(self, grant_id: str) -> None:
        shutil.rmtree(self._directory / grant_id, ignore_errors=True)

    def keep_only(self, grant_ids: Collection[str]) -> None:
        for folder in self._directory.glob("*"):
            if folder.name not in grant_ids:
                self.remove(folder.name)

    def _write(self, path: Path, grant: Grant, snapshot: Snapshot) -> None:
        stored, generation = b"", 0
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            stored = path.read_bytes()
            generation = int(json.loads(stored)["metadata"]["generation"])
        if self._encode(grant, path.name, snapshot, generation) == stored:
            return
        data = self._encode(grant, path.name, snapshot, generation + 1)
        # A bind mount follows the inode, so the file is written in place and never replaced.
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(data)
            file.truncate()

    def _encode(self, grant: Grant, request: str, snapshot: Snapshot, generation: int) -> bytes:
        assert grant.claim
        own = [granted for granted in grant.holdings if _request(granted) == request]
        claim = {"name": grant.claim.name, "namespace": grant.claim.namespace}
        document = {
            "apiVersion": "metadata.resource.k8s.io/v1alpha1",
            "kind": "DeviceMetadata",
            "metadata": claim | {"uid": grant.claim.uid, "generation": generation},
            **({"podClaimName": grant.pod_claim_name} if grant.pod_claim_name else {}),
            "requests": [
                {"name": own[0].request, "devices": [self._device(g, snapshot) for g in own]}
            ],
        }
        return json.dumps(document, indent=2).encode() + b"\n"

    def _device(self, granted: GrantedDevice, snapshot: Snapshot) -> dict[str, object]:
        attributes = fields.typed_attributes(snapshot.device(granted).attributes)
        device = {"driver": DRIVER, "pool": self._node_name, "name": granted.unit}
        attachment, network = granted.attachment, {}
        if attachment and attachment.ready and attachment.interface:
            network["networkData"] = {
                "interfaceName": attachment.interface,
                "hardwareAddress": attachment.mac,
                "ips": attachment.addresses,
            }
        return {**device, "attributes": attributes, **network}


def _request(granted: GrantedDevice) -> str:
    """Leaves out the name of a `firstAvailable` choice."""
    return granted.request.partition("/")[0]
