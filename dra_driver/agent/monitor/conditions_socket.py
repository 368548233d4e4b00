"""Lets `doctor` and `devices` ask the running agent for its conditions, so that all three agree."""

import contextlib
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.host.discovery import Host
from dra_driver.model import Condition, Error

NAME = "conditions.sock"
_TIMEOUT_SECONDS = 2.0
# The host's identity, and each device's conditions. A sample host can have a real one's names.
_REPLY = TypeAdapter(tuple[str, dict[str, list[Condition]]])


def serve(directory: Path, host: Host, snapshot: Callable[[], Snapshot]) -> None:
    """Sends one reply to each client that connects, for as long as the agent runs."""
    path = directory / NAME
    with socket.socket(socket.AF_UNIX) as server:
        try:
            path.unlink(missing_ok=True)
            server.bind(str(path))
            path.chmod(0o600)
        except OSError as error:
            raise Error(
                f"doctor cannot ask this agent, as {path} cannot be made: {error}"
            ) from error
        server.listen()
        while True:
            with server.accept()[0] as client, contextlib.suppress(OSError):
                found = {name: list(state.conditions) for name, state in snapshot().states.items()}
                client.settimeout(_TIMEOUT_SECONDS)
                client.sendall(_REPLY.dump_json((host.identity(), found)))


def ask(directory: Path, host: Host) -> Mapping[str, list[Condition]] | None:
    """Returns None unless an agent for this host answers."""
    try:
        with socket.socket(socket.AF_UNIX) as client, client.makefile("rb") as reply:
            client.settimeout(_TIMEOUT_SECONDS)
            client.connect(str(directory / NAME))
            identity, found = _REPLY.validate_json(reply.read())
    except (OSError, ValueError):
        return None
    return found if identity == host.identity() else None
