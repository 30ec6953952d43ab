"""The calls that change the fleet's one state: one at a time, under the store's lock. No I/O and no clock.

A call is a generator that yields while it waits.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec

from msgspec.structs import replace

from disagg import wire
from disagg.routing.committer import Committer
from disagg.routing.desired import MOST_DRAINS, Adapters, Standing, StateStore, Steps
from disagg.routing.follower import Follower, Requests
from disagg.routing.membership import Member, Membership
from disagg.staging import MemoryCheck, StagedAdapter, StagedWeights
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable, UpdateFailed
from engine.machine.memory import MemoryTag
from engine.settings import Role

_REPAIR_NANOSECONDS = 2 * 10**9  # a store that seems wrong for less is only slower than the ranks

PauseMode = Literal["abort", "retract", "in_place"]
P = ParamSpec("P")


class Call(NamedTuple):
    steps: Steps
    on_done: Callable[[UpdateFailed | None], object]
    overtakes: bool = False  # a call that waits for ranks: a drain does, since its worker may be what holds that up


def _locked(method: Callable[Concatenate["Control", P], Steps]) -> Callable[Concatenate["Control", P], Steps]:
    @functools.wraps(method)
    def steps(self: "Control", /, *arguments: P.args, **options: P.kwargs) -> Steps:
        yield from self.hold()
        try:
            yield from method(self, *arguments, **options)
        except Exception:  # not `finally`, which would also run when a dead router's call is collected
            self.release()
            raise
        self.release()

    return steps


class Control:
    def __init__(self, membership: Membership, requests: Requests, store: StateStore, stamp: Callable[[], int]) -> None:
        """`stamp` gives nanoseconds that have grown since any earlier router's, such as the time of day."""
        self.calls: deque[Call] = deque()
        self._membership, self.store, self._stamp = membership, store, stamp
        state = store.desired.state
        self._follower = Follower(membership, requests, state if store.is_shared else replace(state, serial=stamp()))
        self.committer = Committer(membership, self._follower, store, stamp)
        self._published = Standing()
        self._repair_at: int | None = None

    @property
    def state(self) -> wire.State:
        return self._follower.state

    @property
    def holds_requests(self) -> bool:
        return self.state.paused or bool(self.state.released) or self._follower.is_swapping

    # News from ranks

    def vet(self, message: wire.Register) -> None:
        """Raises Refused if serving with this rank would undo what an operator asked for."""
        theirs, has, wanted = message.identity, message.applied.weights, self.state.weights
        heard = message.applied.heard.weights if message.applied.heard else has
        if self.store.is_fresh and heard.is_newer_than(wanted):
            raise wire.Refused(f"weights {heard.version!r} are from before the router's --fresh launch; start it again")
        if self.state.adapters and not message.takes_adapters:
            raise wire.Refused("release has no LoRA adapters, and the fleet serves some; upgrade it, or unload them")
        if (origin := self.store.desired.origin) and not self._membership.identity:
            # A trainer may save each step over the launch checkpoint.
            is_known = has.file or theirs.checkpoint in (origin.checkpoint, theirs.updated(wanted.digest).checkpoint)
            if theirs.model != origin.model or not is_known:
                raise wire.Refused(
                    f"model is not the one that the saved weights {wanted.version!r} were an update of."
                    f" Launch that one; or, {wire.HOW_TO_START_AFRESH}"
                )

    def welcome(self, member: Member) -> None:
        """A router whose store has lost its state adopts the newest weights that its workers have."""
        self._follower.note(0, member.applied.weights)
        if (heard := member.applied.heard) and heard != self.state and not self.store.is_shared:
            self._follower.note(heard.serial + 1, heard.weights)  # an earlier router's, which ours must pass
        self.notice(member)
        self._follower.give_role(member)

    def notice(self, member: Member) -> None:
        """A rank has said where it stands. Raises Refused."""
        if heard := member.applied.heard:
            if self.store.is_shared:  # so a router that is cut off from the store follows too
                self._follower.hear(heard)
            elif heard.serial > self._follower.highest:
                raise wire.Refused("state comes from another router too; routers share workers only through etcd")
            else:
                self._follower.note(0, heard.weights)
        self._follower.notice(member)

    def forget(self, worker: str) -> None:
        """The worker is ending, so its id will not be seen again."""
        self._follower.see_off(worker)
        if worker in self.state.drained or worker in self.state.roles:
            self.calls.append(Call(self._forget(worker), lambda error: None))

    def advance(self) -> None:
        self.committer.read_store()
        self._run_calls()
        if self._repair_is_due():
            self.calls.append(Call(self.note(), self._put_off_repair))
            self._run_calls()
        if (standing := self._follower.standing()) is not self._published:
            self._published = standing
            self.store.publish(standing)

    # Calls. Each raises UpdateFailed.

    def hold(self) -> Steps:
        """No other router changes anything until `release`, unless this one's lease ends."""
        return self.committer.hold()

    def release(self) -> None:
        self.committer.release()

    @_locked
    def note(self, /, **notes: Any) -> Steps:
        """Saves what no rank needs to know."""
        if (desired := replace(self.committer.desired(), **notes)) != self.committer.desired():
            yield from self.committer.commit(desired)

    @_locked
    def note_stray(self) -> Steps:
        yield from self.note(strays=self.store.desired.strays + 1, has_buckets=True)

    @_locked
    def drain(self, worker: str) -> Steps:
        yield from self.committer.change(drained=(*self._drained_but(worker), worker)[-MOST_DRAINS:])
        if self.store.is_shared:
            yield from self.committer.await_followers()

    @_locked
    def undrain(self, worker: str) -> Steps:
        yield from self.committer.enter(drained=self._drained_but(worker))

    @_locked
    def set_role(self, worker: str, role: Role) -> Steps:
        if role == "prefill" and {rank.info.worker for rank in self._membership.ready("decode", "null")} == {worker}:
            raise UpdateFailed(f"no other worker could decode; give one that role before {worker} leaves it")
        roles = [*self._roles_but(worker).items(), (worker, role)]
        yield from self.committer.enter(roles=dict(roles[-MOST_DRAINS:]))

    @_locked
    def pause(self, mode: PauseMode) -> Steps:
        aborts, retractions = self.state.aborts + (mode == "abort"), self.state.retractions + (mode == "retract")
        yield from self.committer.enter(
            paused=True, pauses=self.store.desired.pauses + 1, aborts=aborts, retractions=retractions
        )

    @_locked
    def resume(self) -> Steps:
        yield from self.committer.enter(paused=False)

    @_locked
    def release_memory(self, tags: Collection[MemoryTag]) -> Steps:
        if new := set(tags).difference(self.state.released):
            yield from self._check_memory("weights" if "weights" in new else "kv_cache")
        released = tuple(sorted({*self.state.released, *tags}))
        yield from self.committer.enter(released=released, pauses=self.store.desired.pauses + 1)

    @_locked
    def resume_memory(self, tags: Collection[MemoryTag]) -> Steps:
        if self.state.released and set(tags).issuperset(self.state.released):
            yield from self._check_memory(None)
        had_ranks = bool(self._membership.ready())
        yield from self.committer.enter(released=tuple(each for each in self.state.released if each not in tags))
        if had_ranks and not self._membership.ready():
            raise UpdateFailed("the memory is resumed, but every worker was lost meanwhile; see their logs")

    @_locked
    def flush(self) -> Steps:
        yield from self.committer.enter(flushes=self.state.flushes + 1)

    @_locked
    def relabel(self, version: str) -> Steps:
        old = self.state.weights
        weights = replace(old, version=version, labelled_at=self.committer.after(old.labelled_at))
        yield from self.committer.enter(weights=weights, origin=self.committer.origin())

    @_locked
    def update(
        self, file: str, version: str | None, abort_running: bool = False, syncing: Iterable[None] = ()
    ) -> Steps:
        """Every rank fetches and examines the file while it goes on serving. Only then does any load it.

        A rank that then cannot load it ends, so none is left serving the old weights. `syncing` yields until the file
        is on this host's disk: the saved state will name it, and the last update will be deleted.
        """

        def changes(digest: str) -> dict[str, Any]:
            old, aborts = self.state.weights, self.state.aborts + abort_running
            label = old.version if version is None else version
            weights = wire.Weights(label, file, digest, staged_at=self.committer.after(old.staged_at))
            return {"weights": weights, "origin": self.committer.origin(), "has_buckets": False, "aborts": aborts}

        yield from self.committer.enter_once_vetted(StagedWeights(file), changes, syncing)

    @_locked
    def revise_adapters(self, revise: Callable[[Adapters], Adapters], new: str | None = None) -> Steps:
        """`revise` may raise UpdateFailed. If it brings in a `new` content, every rank first fetches and opens that."""

        def changes(digest: str = "") -> dict[str, Any]:
            registrations = [member.registration for member in self._membership.members.values()]
            if new and (old := [each.info.worker for each in registrations if each and not each.takes_adapters]):
                raise UpdateFailed(f"worker {old[0]} is of a release that has no LoRA adapters; upgrade it first")
            served, launched = revise(Adapters(self.state.adapters, self.store.desired.launched_adapters))
            return {"adapters": served, "launched_adapters": launched}

        wanted = changes()  # so that a call that will be refused moves no file
        if new:
            yield from self.committer.enter_once_vetted(StagedAdapter(new, self._stamp()), changes)
        else:
            yield from self.committer.enter(**wanted)

    @_locked
    def _forget(self, worker: str) -> Steps:
        if worker in self.state.drained or worker in self.state.roles:  # another router may have been first
            yield from self.committer.change(drained=self._drained_but(worker), roles=self._roles_but(worker))

    def _repair_is_due(self) -> bool:
        """Any call that takes the lock makes it."""
        if self.calls or not self.committer.needs_repair():
            self._repair_at = None
            return False
        if self._repair_at is None:
            self._repair_at = self._stamp() + _REPAIR_NANOSECONDS * self.store.is_shared
        return not 0 < self._repair_at - self._stamp() <= _REPAIR_NANOSECONDS

    def _put_off_repair(self, error: UpdateFailed | None) -> None:
        self._repair_at = None

    def _run_calls(self) -> None:
        while self.calls:
            self.committer.awaits_ranks = False
            try:
                next(self.calls[0].steps)
            except (StopIteration, UpdateFailed) as end:
                self.calls.popleft().on_done(end if isinstance(end, UpdateFailed) else None)
                continue
            except Exception as error:  # its steps have ended, which the next turn would take for a success
                self.calls.popleft().on_done(OutcomeUnknown(f"the router failed in the middle of the call: {error!r}"))
                raise
            self.calls[0] = self.calls[0]._replace(overtakes=False)  # it has begun
            urgent = self.committer.awaits_ranks and next((call for call in self.calls if call.overtakes), None)
            if not urgent:
                return
            self.calls.remove(urgent)
            self.calls.appendleft(urgent)

    def _check_memory(self, releasing: MemoryTag | None) -> Steps:
        """A rank that could not take its memory back would have to end, so all are asked first."""
        verdict = yield from self.committer.stage(MemoryCheck(releasing, self.committer.after(self._follower.highest)))
        if verdict.error:
            with suppress(StoreUnavailable):
                yield from self.committer.change()
            outcome = "nothing more is released" if releasing else "the memory stays released"
            raise UpdateFailed(f"{outcome}: {verdict.error}")

    def _drained_but(self, worker: str) -> tuple[str, ...]:
        return tuple(each for each in self.state.drained if each != worker)

    def _roles_but(self, worker: str) -> dict[str, Role]:
        return {each: role for each, role in self.state.roles.items() if each != worker}
