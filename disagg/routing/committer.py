"""Changes the fleet's state: under the store's lock, saved before any rank hears of it. No I/O and no clock.

Its steps wait only for ranks in service and routers with a lease, so nothing that is lost can hold them.
"""

import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from disagg import wire
from disagg.routing.desired import Desired, Origin, StateStore, Steps
from disagg.routing.follower import Follower, combined
from disagg.routing.membership import Membership
from disagg.staging import Staging
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable, UpdateFailed

log = logging.getLogger(__name__)


class Committer:
    """Its steps raise UpdateFailed. A change that cannot be saved is not made."""

    def __init__(self, membership: Membership, follower: Follower, store: StateStore, stamp: Callable[[], int]) -> None:
        self.expects_workers = True  # so an update waits for one that is being restarted
        self.awaits_ranks = False  # at its last step, with the lock and with no change under way
        self._membership, self._follower, self._store, self._stamp = membership, follower, store, stamp
        self._read = store.desired
        self._holders = 0
        self._ticket: str | None = None  # of what this router has staged, while it waits for the verdict

    @property
    def state(self) -> wire.State:
        return self._follower.state

    def hold(self) -> Steps:
        """Takes the lock, and makes any repair. Holds nest."""
        if not self._holders:
            yield from self._store.lock()
        self._holders += 1
        self.read_store()
        try:
            if self.needs_repair():
                yield from self._repair()
        except Exception:
            self.release()
            raise

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._store.unlock()

    def read_store(self) -> None:
        if self._store.desired is not self._read and self._store.is_shared:
            self._read = self._store.desired
            self._follower.hear(self._read.state)

    def desired(self) -> Desired:
        return replace(self._store.desired, **asdict(self.state))

    def commit(self, desired: Desired) -> Steps:
        if self._store.is_shared:
            yield from self._store.commit(desired)
        elif desired.lasting != self.desired().lasting:
            yield from self._store.commit(desired.lasting)

    def change(self, **changes: Any) -> Steps:
        desired = replace(self.desired(), serial=self.after(self._follower.highest), ticket=self._ticket, **changes)
        yield from self.commit(desired)
        self._follower.hear(desired.state)

    def enter(self, **changes: Any) -> Steps:
        yield from self.change(**changes)
        yield from self.await_followers()

    def enter_once_vetted(
        self, staging: Staging, changes: Callable[[str], dict[str, Any]], syncing: Iterable[None] = ()
    ) -> Steps:
        """`changes` is given the digest that all ranks found, and may raise UpdateFailed."""
        verdict = yield from self.stage(staging)
        try:
            if verdict.error:
                raise UpdateFailed(verdict.error)
            yield from syncing
            yield from self.change(**changes(verdict.digest))
        except StoreUnavailable:
            raise
        except UpdateFailed:
            with suppress(StoreUnavailable):  # a repair ends the staging later
                yield from self.change()
            raise
        yield from self.await_followers()

    def await_followers(self) -> Steps:
        """Until this router's ranks, and every other router with its own, are in this state or a later one."""
        serial = self.state.serial
        try:
            while self._follower.standing().serial < serial:
                yield from self._repair() if self._is_stuck() else self._wait()
            while any(peer.serial < serial for peer in self._store.peers().values()):
                yield from self._wait()
        except StoreUnavailable as error:
            raise OutcomeUnknown(f"the change is saved, but some router may not have heard of it: {error}") from None

    def stage(self, staging: Staging) -> Generator[None, None, wire.Prepared]:
        """Gives every rank's verdict. The next change ends the staging."""
        self._ticket = staging.ticket
        try:
            yield from self.change()
            while self._follower.is_behind or not (verdict := self._verdict(staging)):
                # Ranks with newer weights follow no state of ours until we adopt those.
                yield from self._repair() if self._follower.is_behind else self._wait()
        except OutcomeUnknown as error:
            raise StoreUnavailable(f"the weights could not be staged: {error.__cause__ or error}") from None
        finally:
            self._ticket = None
        return verdict

    def _verdict(self, staging: Staging) -> wire.Prepared | None:
        if self.state.ticket != (ticket := staging.ticket):
            raise StoreUnavailable("this router lost its lease, and another changed the fleet's state")
        peers = {f"router {name}": peer.prepared for name, peer in self._store.peers().items()}
        if not (own := self._follower.verdict(ticket)) or own.error:
            return own
        if staging.file and not own.digest:
            workers = {member.info.worker for member in self._membership.members.values()}
            if workers and workers.issubset(self.state.drained):  # to wait would hold up the undrain
                return wire.Prepared(ticket, error="every worker is drained")
            return None if self.expects_workers else wire.Prepared(ticket, error="no worker is ready")
        return combined(ticket, {"this router": own, **peers})

    def _wait(self) -> Steps:
        self.awaits_ranks = True
        yield

    def origin(self) -> Origin | None:
        identity = self._membership.identity
        return Origin(identity.model, identity.checkpoint) if identity else self._store.desired.origin

    def after(self, earlier: int) -> int:
        return max(self._stamp(), earlier + 1)

    # Repairs: of a store that lost its state or went back, and of what a lost router left staged

    def needs_repair(self) -> bool:
        has_gone_back = self._store.is_shared and self._store.desired.serial < self.state.serial
        return has_gone_back or self._is_stuck() or self.state.ticket not in (None, self._ticket)

    def _is_stuck(self) -> bool:
        """Some rank will not follow this state."""
        return self._follower.is_behind or self._follower.highest > self.state.serial

    def _repair(self) -> Steps:
        weights, saved = self._follower.newest, self._store.desired
        latest = saved if saved.serial > self.state.serial else self.desired()
        desired = replace(latest, weights=weights, ticket=self._ticket)
        if weights != saved.weights:
            desired = replace(desired, origin=self.origin() if weights.file or weights.labelled_at else None)
        if desired.state != self.state or self._follower.highest > desired.serial:
            desired = replace(desired, serial=self.after(self._follower.highest))
        try:
            yield from self.commit(desired)
        except UpdateFailed as error:
            if self._store.is_shared:
                raise
            log.error("%s", error)  # the ranks that have these weights can go back to no others
        self._follower.hear(desired.state)
