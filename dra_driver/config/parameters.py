"""RdmaConfig: the opaque config of a claim or a DeviceClass."""

from collections.abc import Iterable, Mapping
from typing import Any

from dra_driver.config import document
from dra_driver.config.schema import Boolean, Choice, Field, Place, Record, Text
from dra_driver.model import DRIVER, Parameters

API_VERSION = f"{DRIVER}/v1alpha1"

SCHEMA = Record(
    {
        "apiVersion": Field(Choice((API_VERSION,)), f"Write {API_VERSION}", required=True),
        "kind": Field(Choice(("RdmaConfig",)), "Write RdmaConfig", required=True),
        "interfaceName": Field(
            Text(
                "an interface name of up to 15 letters, digits, '-', '_' or '.', other than lo",
                r"(?!lo$)[A-Za-z0-9][A-Za-z0-9_.-]{0,14}",
            ),
            "The netdev's name in the pod. By default, its name on the host",
        ),
        "attachNetwork": Field(Boolean(), "false skips the group's network"),
        "ncclEnv": Field(Boolean(), "false leaves NCCL_IB_HCA and NCCL's other variables unset"),
        "libraryEnv": Field(Boolean(), "false sets nothing for NCCL, NVSHMEM, UCX or libfabric"),
    }
)
_MAX_PROBLEMS = 4  # Once there are more, a claim's further entries go unread.
_NAMES = {
    "interfaceName": "interface_name",
    "attachNetwork": "attach_network",
    "ncclEnv": "nccl_env",
    "libraryEnv": "library_env",
}


def check(value: Any, path: str) -> list[str]:
    """Returns what is wrong with the decoded parameters at `path`, each with its field path."""
    place = Place(path)
    _read(value, place)
    return place.problems


def resolve(configs: Iterable[Mapping[str, Any]], request: str) -> Parameters:
    """Merges the entries of `status.allocation.devices.config` that apply to `request`.

    A claim's entry beats a class's, and a later one beats an earlier one, field by field.
    """
    place = Place("status.allocation.devices.config")
    names = {request, request.partition("/")[0]}
    merged: dict[str, Any] = {}
    for n, entry in sorted(enumerate(configs), key=lambda e: e[1].get("source") == "FromClaim"):
        opaque = entry.get("opaque") or {}
        if opaque.get("driver") == DRIVER and names.intersection(entry.get("requests") or names):
            merged |= _read(opaque.get("parameters"), place.at(n).at("opaque.parameters"))
        if len(place.problems) > _MAX_PROBLEMS:
            break
    if place.problems:
        raise document.ConfigError("invalid RdmaConfig", place.problems)
    return Parameters(**{_NAMES[key]: value for key, value in merged.items() if key in _NAMES})


def _read(value: Any, place: Place) -> dict[str, Any]:
    try:
        return SCHEMA.read(document.from_json(value), place) or {}
    except ValueError as error:
        place.fail(str(error))
        return {}
