"""Turns the calls of trainers and operators into updates, and decides when each is committed.

An open update lives in one router, which the shared state names. The others refuse the calls that belong to it.
"""

import asyncio
import functools
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from disagg.clock import WatchClock
from disagg.routing.claim import Claim
from disagg.routing.control import PauseMode
from disagg.routing.router import Router
from disagg.routing.stager import Stager
from disagg.routing.trainer import STRAYED, Trainer
from disagg.weights.errors import UpdateFailed
from disagg.weights.orders import Join, Receive
from disagg.weights.schema import Selector
from disagg.weights.sources import Launched
from disagg.weights.steps import Silence
from disagg.weights.update import Bucket, Update
from engine.machine.memory import MemoryTag
from engine.parts.spec import ModelSpec
from engine.settings import StateSettings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1

P = ParamSpec("P")
T = TypeVar("T")
_Call = Callable[Concatenate["Updater", P], Coroutine[Any, Any, T]]


def _to_the_end(method: _Call[P, T]) -> _Call[P, T]:
    """The call goes on if its caller is cancelled."""

    @functools.wraps(method)
    async def shielded(self: "Updater", /, *arguments: P.args, **options: P.kwargs) -> T:
        task = asyncio.create_task(self._and_note(method(self, *arguments, **options)))
        self._calls.add(task)
        self._silence.call_begins()
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    return shielded


def _still_open(update: Update) -> UpdateFailed:
    why = f"the update has {update.extent}, and its trainer seems to have more to send"
    return UpdateFailed(f"{why}, so it stays open; if that is all of it, call /end_weight_update")


class Updater:
    """Its methods raise UpdateFailed, and then the fleet serves what it served before."""

    def __init__(self, router: Router, settings: StateSettings, config: ModelSpec, flags: Launched, gpu: int) -> None:
        """`gpu` is the one on which it joins a trainer's NCCL group."""
        self._fleet, self._control, self._store = router.fleet, router.fleet.control, router.store
        self._router, self._settings = router, settings
        self._stager = Stager(router, config, flags)
        self._trainer = Trainer(router, self._stager, settings.trainer_timeout, gpu)
        self._clock = WatchClock()
        self._silence = Silence(settings.bucket_timeout, settings.trainer_timeout, self._clock())
        self._turn = asyncio.Lock()  # not held while a bucket arrives: groups may send in any order
        self._claim = Claim(router, self._turn, self._trainer)
        self._heard = self._claim.news()
        self._calls: set[asyncio.Task[Any]] = set()
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        self._watcher.cancel()
        await asyncio.gather(*(group.leave("the server is shutting down") for group in self._trainer.groups.values()))
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._trainer.update:
            self._trainer.update.fail("the server is shutting down")

    # Pauses and versions

    @_to_the_end
    async def pause(self, mode: PauseMode) -> None:
        async with self._turn:
            await self._router.call(self._control.pause(mode))

    @_to_the_end
    async def resume(self) -> None:
        """Ends the open update, and then the pause even if that failed. The caller may not be the trainer."""
        async with self._turn, self._claim.fleets_turn():
            if (update := self._trainer.update) and await update.is_midway(self._trainer.has_begun):
                await self._router.call(self._control.resume())
                raise _still_open(update)
            try:
                await self._trainer.commit_and_tell()
            finally:
                self._trainer.update = None
                await self._router.call(self._control.resume())

    @_to_the_end
    async def relabel(self, version: str) -> None:
        """Inside an update the label is that update's, so that old weights never carry it."""
        async with self._turn, self._claim.fleets_turn():
            update = self._trainer.update if self._trainer.has_update else None
            if lost := self._trainer.untold or (update and not self._trainer.holds_update and update.failure):
                why = f"the last update was discarded: {lost}"
                raise UpdateFailed(f"{why}. Send it again, or call /end_weight_update and then label the old weights")
            if update:
                update.version = version
            else:
                await self._router.call(self._control.relabel(version))

    # Memory

    @_to_the_end
    async def release_memory(self, tags: Collection[MemoryTag]) -> None:
        async with self._turn:
            await self._router.call(self._control.release_memory(tags))

    @_to_the_end
    async def resume_memory(self, tags: Collection[MemoryTag]) -> None:
        """The call that lets requests go on first ends the trainer's step, as the end of a pause does."""
        async with self._turn:
            is_last = self._fleet.released and set(tags).issuperset(self._fleet.released)
            if is_last and (self._trainer.has_update or self._trainer.untold) and not self._trainer.holds_update:
                async with self._claim.fleets_turn():
                    if (update := self._trainer.update) and await update.is_midway(False):
                        await self._router.call(self._control.resume_memory(tags))
                        raise _still_open(update)
                    try:
                        await self._trainer.commit_and_tell()
                    except UpdateFailed as error:
                        raise type(error)(f"the memory stays released until this call is repeated: {error}") from None
            await self._router.call(self._control.resume_memory(tags))

    # From disk

    @_to_the_end
    async def load(
        self,
        path: str,
        version: str | None,
        abort_requests: bool,
        selector: Selector = "all",
        is_checkpoint: bool = True,
    ) -> None:
        """A folder that is no checkpoint has only tensors, and the served ones stand for any that it lacks."""
        async with self._turn, self._claim.fleets_turn():
            await self._stager.serve_folder(path, version, abort_requests, selector, is_checkpoint)
            self._trainer.note_weights_from_disk()

    # From a trainer

    @_to_the_end
    async def join(self, spec: Join) -> None:
        if not await self._trainer.join(spec):
            return
        async with self._turn:
            update = self._trainer.update
            if update and not self._trainer.holds_update:  # a trainer that has started over begins with a new step
                update.drop_if_abandoned()
                if update.failure and update.is_empty:
                    await self._trainer.commit_unasked()

    @_to_the_end
    async def leave(self, name: str) -> None:
        if group := self._trainer.groups.get(name):
            await group.leave("it was destroyed")
            if (update := self._trainer.update) and not self._trainer.holds_update and not update.failure:
                update.drop_if_abandoned()
                if update.failure:
                    raise UpdateFailed(f"the fleet has left group {name}, and discarded the step that it had not ended")

    @_to_the_end
    async def begin(self, selector: Selector = "all") -> None:
        async with self._turn, self._claim.fleets_turn():
            await self._claim.take()
            self._trainer.begin(selector)

    @_to_the_end
    async def end(self) -> None:
        async with self._turn, self._claim.fleets_turn():
            await self._trainer.commit_and_tell()

    @_to_the_end
    async def receive(self, bucket: Bucket) -> bool:
        """Whether the bucket made its step whole, which is then committed."""
        try:
            bucket, update = await self._admit(bucket)
        except UpdateFailed:
            await self._claim.note_stray()
            if group := self._trainer.groups.get(bucket.group):  # or its trainer would hang
                await group.receive(Receive(bucket.tensors, bucket.flattened, None, {}))
            raise
        if not (source := bucket.upload or self._trainer.groups.get(bucket.group)):
            update.fail(reason := f"there is no group {bucket.group}; call /init_weights_update_group first")
            raise UpdateFailed(reason)
        await update.receive(source, bucket, self._trainer.holds_update)
        if bucket.abort_requests:
            await self._router.abort("running")
        if self._trainer.holds_update:
            return False
        async with self._turn:
            if update is not self._trainer.update or self._trainer.holds_update:
                return False
            if update.step.is_blank and update.version in (None, self._fleet.weight_version):
                update.fail("it changes nothing")
                self._trainer.update = None
            elif update.is_whole:
                try:
                    async with self._claim.fleets_turn():
                        await self._trainer.commit()
                except UpdateFailed as error:
                    if update is self._trainer.update:  # or a silence would commit what its trainer was told had failed
                        update.fail(str(error))
                    raise
                return True
        return False

    @_to_the_end
    async def miss_bucket(self, reason: str) -> None:
        """A call could not even be read, so the open update lacks its tensors."""
        if self._store.is_shared:
            await self._claim.note_stray()
            return
        async with self._turn:
            (await self._trainer.open_update()).fail(reason)

    async def _admit(self, bucket: Bucket) -> tuple[Bucket, Update]:
        if self._store.is_shared and not bucket.upload and bucket.group not in self._trainer.groups:
            where = self._claim.elsewhere() or "the router that took /init_weights_update_group"
            raise UpdateFailed(f"this router is not in group {bucket.group}; send the whole update to {where}")
        async with self._turn:
            if self._trainer.has_begun and not bucket.selector:
                bucket = replace(bucket, selector=self._trainer.selector)
            update = self._trainer.update
            ends_step = update and not self._trainer.holds_update and update.ends_before(bucket)
            goes_on = self._claim.is_ours and not (ends_step or self._claim.has_strays)
            async with nullcontext() if goes_on else self._claim.fleets_turn():  # its commit will look at the store
                await self._claim.take()
                if ends_step:
                    await self._trainer.commit_unasked()
                return bucket, await self._trainer.open_update()

    # Deadlines

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now = self._clock()
            if self._heard != self._claim.news() or self._claim.elsewhere():
                self._heard = self._claim.news()
                self._silence.restart(now)
            self._note_abandonment(now)
            with suppress(UpdateFailed):  # it is logged, and tried again after another silence
                if self._store.is_shared and self._store.is_reachable and not self._calls:
                    await self._claim.renew()
                if self._trainer.holds_update or (self._trainer.update and self._trainer.update.outlasts_silence):
                    if self._silence.ends_hold(now):
                        await self._give_up()
                elif (self._trainer.update or self._store.desired.strays) and self._silence.ends_step(now):
                    await self._end_silent_step()

    def _note_abandonment(self, now: float) -> None:
        """A release never ends by itself: a trainer that is only slow would run out of memory."""
        is_open = self._trainer.holds_update or self._trainer.has_update  # to give that up is a call, so no silence
        is_abandoned = bool(self._fleet.released) and not is_open and self._silence.ends_hold(now)
        if is_abandoned and not self._fleet.is_abandoned:
            log.error(
                "the trainer has been silent for %g s, so new requests are refused until /resume_memory_occupation",
                self._settings.trainer_timeout,
            )
        self._fleet.is_abandoned = is_abandoned

    @_to_the_end
    async def _end_silent_step(self) -> None:
        async with self._turn, self._claim.fleets_turn():
            if not self._trainer.holds_update and self._heard == self._claim.news():
                await self._trainer.commit_unasked()
                if self._trainer.untold == STRAYED:  # the next bucket begins a step
                    self._trainer.untold = ""

    @_to_the_end
    async def _give_up(self) -> None:
        """Generation goes on with the last weights that were committed, under their own label."""
        async with self._turn, self._claim.fleets_turn():
            if self._heard != self._claim.news():
                return
            reason = f"the trainer was silent for {self._settings.trainer_timeout:g} s"
            log.warning("ending the %s: %s", "pause" if self._fleet.paused else "update", reason)
            await self._trainer.give_up(reason)
            await self._router.call(self._control.resume())

    async def _and_note(self, call: Coroutine[Any, Any, T]) -> T:
        try:
            return await call
        finally:
            if self._store.is_reachable and not self._watcher.cancelling():
                await self._claim.renew()

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._calls.discard(call)
        self._silence.call_ends(self._clock())
        if not call.cancelled() and isinstance(error := call.exception(), UpdateFailed):
            log.warning("a weight update failed: %s", error)  # a trainer that is stuck in a broadcast reads no reply
