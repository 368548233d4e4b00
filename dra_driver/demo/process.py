"""Child processes that cannot outlive their parent."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from dra_driver.model import Error

# The guard leads the child's process group and kills it when its standard input closes, which the
# kernel does however the parent ends. PR_SET_PDEATHSIG would miss grandchildren, and would fire
# when the thread that started the child exits.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
_TAIL_BYTES = 64 * 1024


class Process:
    """Process starts `command` at once, with its output appended to `log` and `env` as given.

    The child has a process group of its own, so Ctrl-C reaches only the parent, which can then stop
    its children in order.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.name = name or Path(command[0]).name
        self.log = log
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            with log.open("ab") as output:
                self._child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=env,
                    cwd=cwd,
                    process_group=self._guard.pid,
                )
        except OSError as error:
            self._guard.communicate()
            raise Error(f"cannot start {self.name}: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._child.pid

    def poll(self) -> int | None:
        """Returns the exit status, or None while it runs."""
        return self._child.poll()

    def wait(self, timeout: float | None = None) -> int:
        return self._child.wait(timeout)

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)

    def stop(self, grace: float = 10) -> int:
        """Sends SIGTERM, then SIGKILL after `grace` seconds, and returns the exit status."""
        self._child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(grace)
        return self.kill()

    def kill(self) -> int:
        """Sends SIGKILL to the child and its descendants, and returns the exit status."""
        self._child.kill()
        if self._guard.returncode is None:  # not yet reaped, so the group's id is still ours
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        return self._child.wait()

    def tail(self, lines: int = 20) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])

    def check(self) -> None:
        """Raises, with the end of the log, if the child has exited."""
        if (status := self.poll()) is not None:
            raise self._failure(f"exited with status {status}")

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        """Polls `ready`, and raises with the end of the log if the child exits or time runs out."""
        deadline = time.monotonic() + timeout
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout:g} s")
            time.sleep(0.1)

    def _failure(self, what: str) -> Error:
        return Error(f"{self.name} {what}. The end of {self.log}:\n{self.tail()}")
