"""Whether another device plugin serves one of our resource names.

The kubelet keeps whichever registered last, and does not say who that is. ListAndWatch would tell,
but some plugins send each update to one stream only, so asking could rob the kubelet of it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import grpc

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.plugins.device_plugin.registration import socket_name
from dra_driver.doctor.findings import Finding, ok, problem, unknown
from dra_driver.host import sysfs
from dra_driver.model import Config, DeviceState, device_of
from dra_driver.rpc import registration_pb2, sockets

_REGISTRATION = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
_INFO_SECONDS = 2.0
_CURE = "remove that plugin's DaemonSet from this node, or give one of the two another resourceName"


def check(kubelet: Kubelet, config: Config, states: Sequence[DeviceState]) -> Iterator[Finding]:
    wanted = [g.resource_name for g in config.groups] + [p.resource_name for p in config.pools]
    names = list(dict.fromkeys(filter(None, wanted)))
    if not names:
        return
    if not sockets.listening(kubelet.device_plugin_socket):
        yield unknown(f"cannot reach a kubelet in {kubelet.device_plugins}").about(*names)
        return
    registered = _registered(kubelet)
    ours = {kubelet.device_plugin_socket.name, *map(socket_name, (*names, *registered))}
    known = [*sorted(registered.keys() - names), *names]
    others = {p: _namesake(p, known) for p in _live(kubelet.device_plugins) if p.name not in ours}
    others |= _watched(kubelet)
    nameless = [path for path, name in others.items() if not name]
    # Each nameless plugin, such as a GPU's, should account for one resource that is not ours.
    unaccounted = len(nameless) > len(registered.keys() - {*names, *others.values()})
    for name in names:
        units = _foreign(name, registered, config, states) if nameless else []
        if path := next((path for path in others if others[path] == name), None):
            finding = problem(f"another plugin serves this name, at {path}", _CURE)
        elif unaccounted and units:
            finding = problem(
                f"another plugin serves this name: the kubelet has the IDs {', '.join(units[:3])} "
                f"for it, which are not ours. Other plugins listen at {_listed(nameless)}",
                _CURE,
            )
        elif unaccounted or units:  # the IDs may be left from a plugin that has gone
            cure = "look for its name in the kubelet's log"
            finding = unknown(f"cannot tell which name is served at {_listed(nameless)}", cure)
        else:
            finding = ok("no other plugin serves this name")
        yield finding.about(name)


def _namesake(path: Path, names: Sequence[str]) -> str:
    """The shared and SR-IOV plugins name a socket after its resource, the first with no prefix."""
    return next((n for n in names if path.stem in (n.partition("/")[2], n.replace("/", "_"))), "")


def _foreign(
    name: str, registered: Mapping[str, list[str]], config: Config, states: Sequence[DeviceState]
) -> list[str]:
    """Returns the kubelet's IDs for `name` that this driver would not advertise."""
    units = sorted(registered.get(name, []), key=sysfs.natural)
    if pool := next((pool for pool in config.pools if pool.resource_name == name), None):
        return [unit for unit in units if not (unit.isdecimal() and int(unit) < pool.units)]
    devices = {state.device.name for state in states}
    # One of ours may have just left the host, or be away in a pod.
    if any(device_of(unit) in devices or unit.startswith("pci-") for unit in units):
        return []
    return units


def _registered(kubelet: Kubelet) -> dict[str, list[str]]:
    """Returns the IDs of each resource, as the kubelet last recorded them."""
    try:
        resources = json.loads(kubelet.checkpoint_file.read_bytes())["Data"]["RegisteredDevices"]
        return {name: list(map(str, units or ())) for name, units in resources.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _watched(kubelet: Kubelet) -> dict[Path, str]:
    """Returns the device plugins that register through plugins_registry, and any names."""
    found = {}
    for path in _live(kubelet.registry):
        try:
            with sockets.channel(path) as channel:
                call = sockets.stub(channel, _REGISTRATION, "GetInfo")
                info = call(registration_pb2.InfoRequest(), _INFO_SECONDS)
        except grpc.RpcError:
            found[path] = ""
        else:
            if info.type == "DevicePlugin":
                found[path] = info.name
    return found


def _live(directory: Path) -> list[Path]:
    paths = (directory / name for name in sysfs.entries(str(directory)))
    return [path for path in paths if path.is_socket() and sockets.listening(path) is not False]


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths))
