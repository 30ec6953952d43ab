"""How far a trainer has got at this router: its groups, its open update, and what it has yet to be told."""

import asyncio
import logging

from disagg.routing.router import Router
from disagg.routing.stager import Stager
from disagg.weights.errors import UpdateFailed
from disagg.weights.group import Group
from disagg.weights.orders import Join
from disagg.weights.schema import Selector
from disagg.weights.steps import Step
from disagg.weights.update import Update

log = logging.getLogger(__name__)

MAX_GROUPS = 64  #: Trainers' process groups
STRAYED = "one of its buckets went to a router that could not take it"


class Trainer:
    """Its methods raise UpdateFailed. But for `join`, the caller makes them one at a time."""

    def __init__(self, router: Router, stager: Stager, timeout: float, gpu: int) -> None:
        """`gpu` is the one on which the router joins an NCCL group."""
        self.groups: dict[str, Group] = {}
        self.update: Update | None = None
        self.has_begun = False
        self.selector: Selector = "all"  # the begun update's, for buckets that have none
        # Why buckets were dropped while it was not asking. It is told when it ends or labels the update.
        self.untold = "the router restarted" if router.store.desired.has_buckets and not router.store.is_shared else ""
        self._router, self._stager, self._timeout, self._gpu = router, stager, timeout, gpu
        self._served_step: Step | None = None

    @property
    def holds_update(self) -> bool:
        """Whether it will say when its update ends."""
        return self.has_begun or self._router.fleet.paused

    @property
    def has_update(self) -> bool:
        return bool(self.update and not self.update.is_superseded)

    async def join(self, spec: Join) -> bool:
        """False if the router is in that group already."""
        old = self.groups.get(spec.name)
        if old and old.spec == spec and await old.is_alive():
            return False
        self.groups = {name: group for name, group in self.groups.items() if not group.left}
        old = self.groups.get(spec.name)
        if not old and len(self.groups) >= MAX_GROUPS:
            raise UpdateFailed(f"the fleet is in {MAX_GROUPS} groups already; destroy one first")
        try:
            group = self.groups[spec.name] = Group(spec, self._timeout, self._gpu)
        except OSError as error:
            raise UpdateFailed(f"cannot start a process to join the group: {error}") from None
        await asyncio.gather(group.join(), *([old.leave("another trainer took the group's name")] if old else []))
        return True

    def begin(self, selector: Selector) -> None:
        self.has_begun, self.selector, self.untold = True, selector, ""
        if self.update:
            self.update.drop_if_abandoned()
            if self.update.has_uploads:  # it has started over
                self.update.fail("another update was begun")
            if self.update.failure and self.update.is_empty:
                self.update = None

    async def open_update(self) -> Update:
        if self.update:
            self.update.drop_if_abandoned()
            return self.update
        update = self.update = Update(self._router.weights.store, self._stager.schema(), self._served_step)
        if self.untold and (self.holds_update or self.untold == STRAYED):  # this may be the rest of it
            update.fail(self.untold)
        self.untold = ""
        await update.expect(self.groups.values())
        return update

    def note_weights_from_disk(self) -> None:
        self.untold, self._served_step = "", None
        if self.update:
            self.update.supersede("weights from disk replaced its first buckets")

    async def commit(self) -> None:
        """Ends the open update, if there is one."""
        try:
            if (update := self.update) and (draft := await update.end()):
                log.info("committing an update of %s", update.extent)
                await self._stager.serve_buckets(draft, update.schema, update.version)
                self._served_step = update.step
        finally:
            self.has_begun = False
            if not (self.update and self.update.is_superseded and self._router.fleet.paused):  # or its rest may follow
                self.update = None

    async def commit_and_tell(self) -> None:
        untold, self.untold = self.untold, ""
        await self.commit()
        if untold:
            raise UpdateFailed(f"the update was discarded: {untold}")

    async def commit_unasked(self) -> None:
        """No call is waiting to hear how it went. A step that had failed already has refused its buckets."""
        had_failed = bool(self.update and self.update.failure)
        try:
            await self.commit()
        except UpdateFailed as error:
            log.warning("a weight update failed: %s", error)
            self.untold = "" if had_failed else str(error).removeprefix("the update was discarded: ")

    async def give_up(self, reason: str) -> None:
        update, self.update, self.has_begun = self.update, None, False
        if update and not update.is_superseded:
            self.untold = update.failure or reason
            await update.give_up(reason)
