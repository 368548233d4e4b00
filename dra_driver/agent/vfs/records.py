"""The pools' records and locks, which both agents of a rolling update share."""

import contextlib
import dataclasses
import fcntl
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dra_driver.agent.state_files import StateFiles
from dra_driver.host.vf_pools import VfPool, VfPools


class Records:
    """Records writes each change at once, so that a later agent can finish any step."""

    def __init__(self, files: StateFiles, boot: str) -> None:
        self._files, self._boot = files, boot

    def all(self) -> Mapping[str, VfPool]:
        self._files.vfs.load()
        return self._files.vf_pools(self._boot)

    def change(self, pf: str, change: Callable[[VfPool | None], VfPool | None]) -> None:
        def change_one(_: VfPools | None) -> VfPools:
            pools = dict(self._files.vf_pools(self._boot))
            if new := change(pools.pop(pf, None)):
                pools[pf] = new
            return VfPools(self._boot, pools)

        self._files.vfs.update(change_one)

    def note(self, pf: str, **fields: Any) -> None:
        if (old := self.all().get(pf)) and dataclasses.replace(old, **fields) != old:
            self.change(pf, lambda pool: pool and dataclasses.replace(pool, **fields))

    @contextlib.contextmanager
    def locked(self, pf: str) -> Iterator[None]:
        """Whoever changes a VF of this PF, or grants one, holds this lock."""
        with self._files.vfs.path.with_name(f"vfs-{pf}.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
