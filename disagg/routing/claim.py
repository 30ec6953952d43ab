"""Which router has a trainer's open update, and what the others, or this one after a restart, must know of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from disagg.routing.router import Router
from disagg.routing.trainer import STRAYED, Trainer
from disagg.weights.errors import UpdateFailed


class Claim:
    """A stray is a bucket that did not get into the open update. The coroutines raise UpdateFailed."""

    def __init__(self, router: Router, turn: asyncio.Lock, trainer: Trainer) -> None:
        self._router, self._control, self._store = router, router.fleet.control, router.store
        self._turn, self._trainer = turn, trainer
        self._has_stray = False  # and the store has not been told

    @property
    def is_ours(self) -> bool:
        return self._store.desired.updater == self._store.name

    @property
    def has_strays(self) -> bool:
        return self._has_stray or bool(self._store.desired.strays)

    def elsewhere(self) -> str | None:
        """The URL of another router that has an open update."""
        if not (name := self._store.desired.updater) or self.is_ours:
            return None
        return next((each.url for each in self._store.routers() if each.id == name), None)

    def news(self) -> object:
        """It changes with each call of a trainer's that another router can see."""
        saved = self._store.desired
        return saved.weights, saved.paused, saved.pauses, saved.updater, saved.has_buckets, saved.strays, saved.released

    @asynccontextmanager
    async def fleets_turn(self) -> AsyncIterator[None]:
        """What `turn` is within a router, among them all. It needs that first."""
        if not self._store.is_shared:
            yield
            return
        await self._router.call(self._control.hold())
        try:
            self._take_over()
            self._has_stray = False
            try:
                yield
            finally:
                with suppress(UpdateFailed):  # `renew` tries again
                    await self._router.call(self._control.note(**self._notes()))
        finally:
            self._control.release()

    async def take(self) -> None:
        if self._store.is_shared and not self.is_ours:
            await self._router.call(self._control.note(updater=self._store.name))

    async def note_stray(self) -> None:
        """The open update, wherever it is, lacks a bucket. It does not raise."""
        try:
            await self._router.call(self._control.note_stray())
        except UpdateFailed:
            self._has_stray = True

    async def renew(self) -> None:
        """So that no router passes for one that has buckets which it lacks. It does not raise."""
        saved, notes = self._store.desired, self._notes()
        are_stale = any(getattr(saved, name) != value for name, value in notes.items())
        with suppress(UpdateFailed):  # their commit could not be saved either, and will say so
            if not self._store.is_shared:
                if are_stale:
                    await self._router.call(self._control.note(**notes))
            elif self._has_stray:
                await self._router.call(self._control.note_stray())
                self._has_stray = False
            elif are_stale and self.is_ours:
                async with self._turn, self.fleets_turn():
                    pass

    def _take_over(self) -> None:
        """Go on from wherever the routers have left the trainer."""
        trainer = self._trainer
        if not self.is_ours:
            trainer.has_begun = False
            if trainer.update and trainer.has_update:
                trainer.update.supersede("this router lost its lease meanwhile")
            if url := self.elsewhere():
                raise UpdateFailed(f"an update is open on the router at {url}; send its calls there until it has ended")
            why = trainer.untold or "its router was lost, or gave it up"
            trainer.untold = why if self._store.desired.has_buckets else ""
        if self.has_strays:
            if trainer.update:
                trainer.update.fail(STRAYED)
            else:
                trainer.untold = STRAYED

    def _notes(self) -> dict[str, Any]:
        trainer = self._trainer
        notes: dict[str, Any] = {"has_buckets": bool(trainer.untold) or trainer.has_update}
        if self._store.is_shared:
            notes["updater"] = self._store.name if trainer.has_begun or trainer.has_update else ""
            notes["strays"] = (self._store.desired.strays or 1) if trainer.untold == STRAYED else 0
        return notes
