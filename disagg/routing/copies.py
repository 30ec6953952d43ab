"""Keeps this host's copy of the weights that a shared state names, so that they outlive the router that staged them."""

import asyncio
from collections.abc import Collection

from disagg.clock import WatchClock
from disagg.weights.store import WeightStore

_POLL_SECONDS = 0.02
_STALL_SECONDS = 30.0


class Copies:
    """The relay fetches the files. The disk is written on a thread, and the methods raise OSError."""

    def __init__(self, store: WeightStore, owner: str) -> None:
        self._store, self._owner = store, owner
        self._kept: set[str] | None = None
        self._turn = asyncio.Lock()

    async def secure(self, file: str) -> None:
        """Until it has come, and would survive a restart."""
        clock, size, advanced_at = WatchClock(), 0, 0.0
        while not self._store.has(file):
            if size != (size := self._store.downloaded(file)):
                advanced_at = clock()
            elif clock() - advanced_at > _STALL_SECONDS:
                raise OSError(f"their copy in {self._store.folder} has not grown for {_STALL_SECONDS:g} s")
            await asyncio.sleep(_POLL_SECONDS)
        async with self._turn:
            self._kept = None
            await asyncio.to_thread(self._keep, file)

    async def keep_only(self, files: Collection[str], renew: bool = False) -> None:
        """Those of them that have come."""
        async with self._turn:
            if (here := set(filter(self._store.has, files))) != self._kept or renew:
                for file in here:
                    await asyncio.to_thread(self._keep, file)
                await asyncio.to_thread(self._store.keep_only, files, self._owner)
                self._kept = here

    def _keep(self, file: str) -> None:
        self._store.sync(file)
        self._store.keep(file, self._owner)
