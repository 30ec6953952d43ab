"""The one state that the router wants its ranks in, and the calls that change it, one at a time. No I/O and no clock.

A call is a generator that yields while it waits. It waits only for ranks in service, so a lost rank never holds it.
What must outlive the router is saved before any rank hears of it, and a call that cannot save it changes nothing.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

from msgspec.structs import replace

from disagg import wire
from disagg.routing.desired import MOST_DRAINS, Origin, StateStore
from disagg.routing.membership import Member, Membership
from disagg.weights.errors import UpdateFailed

log = logging.getLogger(__name__)

PauseMode = Literal["abort", "retract", "in_place"]
Steps = Iterator[None]


class Requests(Protocol):
    def abort_running(self) -> None: ...

    def retract_all(self) -> None: ...

    def caches_emptied(self) -> None: ...


class Call(NamedTuple):
    steps: Steps
    on_done: Callable[[UpdateFailed | None], object]


class Control:
    def __init__(self, membership: Membership, requests: Requests, store: StateStore, stamp: Callable[[], int]) -> None:
        """`stamp` gives a number that has grown since any earlier router's, such as the time of day."""
        self.state = wire.State(stamp(), store.desired.weights, store.desired.paused)
        self.calls: deque[Call] = deque()
        self.expects_workers = True  # so an update waits for one that is being restarted
        self._membership, self._requests, self.store, self._stamp = membership, requests, store, stamp
        self._is_swapping = False
        self._newest = self.state.weights  # that any rank has registered with
        membership.draining.update(store.desired.drained)

    @property
    def holds_requests(self) -> bool:
        return self.state.paused or self._is_swapping

    def notice(self, member: Member) -> None:
        """A rank has said where it stands."""
        if member.has_caught_up or member.applied.serial != self.state.serial:
            return
        group = self._membership.ranks_of(member.info.worker) if member.info.voters > 1 else [member]
        if sum(rank.applied.serial == self.state.serial for rank in group) == member.info.voters:
            for rank in group:
                self._membership.put_in_service(rank)

    def vet(self, message: wire.Register) -> None:
        """Raises Refused if serving with this rank would undo what an operator asked for."""
        theirs, has, wanted = message.identity, message.applied.weights, self.state.weights
        if self.store.is_fresh and has.is_newer_than(wanted):
            raise wire.Refused(f"weights {has.version!r} are from before the router's --fresh launch; start it again")
        if (origin := self.store.desired.origin) and not self._membership.identity:
            # A trainer may save each step over the launch checkpoint.
            is_known = has.file or theirs.checkpoint in (origin.checkpoint, theirs.updated(wanted.digest).checkpoint)
            if theirs.model != origin.model or not is_known:
                raise wire.Refused(
                    f"model is not the one that the saved weights {wanted.version!r} were an update of."
                    f" Launch that one; or, {wire.HOW_TO_START_AFRESH}"
                )

    def welcome(self, member: Member) -> None:
        """A router that has lost its saved state adopts the newest weights that its workers have."""
        if member.applied.weights.is_newer_than(self._newest):
            self._newest = member.applied.weights
        if self._is_behind():
            self.calls.append(Call(self._adopt(), lambda error: None))
        self.notice(member)

    def advance(self) -> None:
        while self.calls:
            try:
                next(self.calls[0].steps)
                return
            except (StopIteration, UpdateFailed) as end:
                self.calls.popleft().on_done(end if isinstance(end, UpdateFailed) else None)

    def drain(self, worker: str) -> None:
        """Raises UpdateFailed."""
        if worker not in (drained := self.store.desired.drained):
            self._save(drained=(*drained, worker)[-MOST_DRAINS:])
            self._membership.draining.difference_update(drained[: 1 - MOST_DRAINS])

    def forget_drain(self, worker: str) -> None:
        """The worker is ending, so its id will not be seen again."""
        with suppress(UpdateFailed):
            self._save(drained=tuple(each for each in self.store.desired.drained if each != worker))

    def note_buckets(self, has_buckets: bool) -> None:
        with suppress(UpdateFailed):  # their commit could not be saved either, and will say so
            self._save(has_buckets=has_buckets)

    def pause(self, mode: PauseMode) -> Steps:
        self._save(paused=True)
        if mode == "abort":
            self._requests.abort_running()
        elif mode == "retract":
            self._requests.retract_all()
        yield from self._enter(paused=True)

    def resume(self) -> Steps:
        self._save(paused=False)
        yield from self._enter(paused=False)

    def flush(self) -> Steps:
        self._requests.caches_emptied()
        yield from self._enter(flushes=self.state.flushes + 1)

    def relabel(self, version: str) -> Steps:
        weights = replace(self.state.weights, version=version, labelled_at=self._after(self.state.weights.labelled_at))
        self._save_weights(weights)
        yield from self._enter(weights=weights)

    def update(self, file: str, version: str | None, abort_running: bool = False) -> Steps:
        """Every rank fetches and examines the file while it goes on serving. Only then does any load it."""
        self._change(staging=file)
        while not (self._is_behind() or self._verdict(file)):
            yield
        if self._is_behind():  # ranks with newer weights follow no state of ours until we adopt those
            yield from self._adopt()
            yield from self.update(file, version, abort_running)
            return
        verdict, old = self._verdict(file), self.state.weights
        assert verdict
        label = old.version if version is None else version
        weights = wire.Weights(label, file, verdict.digest, staged_at=self._after(old.staged_at))
        try:
            if verdict.error:
                raise UpdateFailed(verdict.error)
            self._save_weights(weights, has_buckets=False)
        except UpdateFailed:
            self._change(staging=None)
            raise
        if abort_running:
            self._requests.abort_running()
        yield from self._swap(weights)

    def _is_behind(self) -> bool:
        return self._newest.is_newer_than(self.state.weights)

    def _adopt(self) -> Steps:
        if self._is_behind():
            try:
                self._save_weights(self._newest)
            except UpdateFailed as error:  # the ranks that have them can go back to no others
                log.error("%s", error)
            yield from self._swap(self._newest)

    def _swap(self, weights: wire.Weights) -> Steps:
        """A rank that cannot load them ends, so none is left serving the old."""
        if not self.state.paused:  # whatever is still on a rank during a pause was left in place on purpose
            self._requests.retract_all()
        self._requests.caches_emptied()
        self._is_swapping = True
        yield from self._enter(weights=weights, staging=None)
        self._is_swapping = False
        log.info("serving weights %r", weights.version)

    def _verdict(self, file: str) -> wire.Prepared | None:
        """None while some rank is still at work and none has failed."""
        ranks = self._membership.ready()
        answers = {rank.id: each for rank in ranks if (each := rank.applied.prepared) and each.file == file}
        for id, answer in answers.items():
            if answer.error:
                return replace(answer, error=f"{answer.error} (on {id})")
        if len(answers) < len(ranks) or (not ranks and self.expects_workers):
            return None
        if len(distinct := set(answers.values())) == 1:
            return distinct.pop()
        return wire.Prepared(file, error="the workers read different bytes" if ranks else "no worker is ready")

    def _save_weights(self, weights: wire.Weights, **changes: Any) -> None:
        identity = self._membership.identity
        origin = Origin(identity.model, identity.checkpoint) if identity else self.store.desired.origin
        self._save(weights=weights, origin=origin, **changes)

    def _save(self, **changes: Any) -> None:
        if (desired := replace(self.store.desired, **changes)) != self.store.desired:
            try:
                self.store.save(desired)
            except OSError as error:
                raise UpdateFailed(str(error)) from None

    def _change(self, **changes: Any) -> None:
        self.state = replace(self.state, serial=self.state.serial + 1, **changes)

    def _enter(self, **changes: Any) -> Steps:
        """Change the state, and wait until every rank has followed."""
        self._change(**changes)
        while not all(rank.applied.serial == self.state.serial for rank in self._membership.ready()):
            yield

    def _after(self, earlier: int) -> int:
        return max(self._stamp(), earlier + 1)
