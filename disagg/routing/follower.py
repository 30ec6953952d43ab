"""Brings a router to the fleet's state, whichever router changed it. No I/O and no clock."""

import logging
from typing import Protocol

from msgspec.structs import replace

from disagg import wire
from disagg.routing.desired import Standing
from disagg.routing.membership import Member, Membership

log = logging.getLogger(__name__)


class Requests(Protocol):
    def abort_running(self) -> None: ...

    def retract_all(self) -> None: ...

    def caches_emptied(self) -> None: ...

    def move_off(self, worker: str) -> None: ...


class Follower:
    def __init__(self, membership: Membership, requests: Requests, state: wire.State) -> None:
        self.state = state
        self.highest, self.newest = state.serial, state.weights  # that it has heard of, and perhaps not followed
        self.is_swapping = False
        self._membership, self._requests = membership, requests
        self._standing = Standing()
        self._is_still = False  # every rank in service is paused
        self._leaving: set[str] = set()
        membership.draining.update(state.drained)

    @property
    def is_behind(self) -> bool:
        """Somebody has newer weights than the state names, so a store has lost them."""
        return self.newest.is_newer_than(self.state.weights)

    def note(self, serial: int, weights: wire.Weights) -> None:
        self.highest = max(self.highest, serial)
        if weights.is_newer_than(self.newest):
            self.newest = weights

    def hear(self, state: wire.State) -> None:
        """By a rank's own rule: the highest serial wins, but never with older weights."""
        self.note(state.serial, state.weights)
        if state.serial <= self.state.serial:
            return
        if not self.state.weights.is_newer_than(state.weights):
            self._enter(state)
        elif state.ticket:
            refusal = wire.Prepared(state.ticket, error="the store had lost the served weights; try again")
            self._standing = replace(self._standing, prepared=refusal)

    def notice(self, member: Member) -> None:
        """A rank that has come to this state enters service."""
        if member.has_caught_up or member.applied.serial != self.state.serial:
            return
        group = self._membership.ranks_of(member.info.worker) if member.info.voters > 1 else [member]
        if sum(rank.applied.serial == self.state.serial for rank in group) == member.info.voters:
            for rank in group:
                self._membership.put_in_service(rank)

    def give_role(self, member: Member) -> None:
        if member.registration:
            role = self.state.roles.get(member.info.worker, member.registration.info.role)
            if role != member.info.role:
                self._membership.set_role(member, role)
                if role == "prefill":
                    self._requests.move_off(member.info.worker)

    def see_off(self, worker: str) -> None:
        """It is ending, so no undrain brings it back."""
        self._leaving = {each for each in self._leaving if self._membership.ranks_of(each)} | {worker}

    def standing(self) -> Standing:
        """It is asked for at every message, so it looks at the ranks only while they have yet to follow."""
        state = self.state
        if self._standing.serial < self.highest and self._have_all_followed():
            if self.is_swapping:
                log.info("serving weights %r", state.weights.version)
            self.is_swapping, self._is_still = False, state.paused
            self._standing = replace(self._standing, serial=self.highest)
        if state.ticket and not self._standing.prepared and (verdict := self.verdict(state.ticket)):
            self._standing = replace(self._standing, prepared=verdict)
        return self._standing

    def verdict(self, ticket: str) -> wire.Prepared | None:
        """Of the ranks in service. None while some are still at work and none has failed."""
        return combined(ticket, {rank.id: rank.applied.prepared for rank in self._membership.ready()})

    def _have_all_followed(self) -> bool:
        return all(rank.applied.serial == self.state.serial for rank in self._membership.ready())

    def _enter(self, new: wire.State) -> None:
        """A router that was out of touch may have missed some states between."""
        old, self.state, self._standing = self.state, new, Standing(min(self._standing.serial, new.serial - 1))
        swaps = new.weights.file != old.weights.file
        self._is_still &= new.paused  # whatever is still on a rank during a pause was left in place on purpose
        self.is_swapping |= swaps
        if new.aborts != old.aborts:
            self._requests.abort_running()
        if new.retractions != old.retractions or (swaps and not self._is_still):
            self._requests.retract_all()
        if swaps or new.flushes != old.flushes:
            self._requests.caches_emptied()
        if new.drained != old.drained:
            self._change_drains(set(old.drained), set(new.drained))
        if new.roles != old.roles:
            for member in list(self._membership.members.values()):
                self.give_role(member)

    def _change_drains(self, old: set[str], new: set[str]) -> None:
        for worker in sorted(new - old):
            log.info("draining worker %s", worker)
            self._membership.drain(worker)
            self._requests.move_off(worker)
        for worker in sorted(old - new):
            ranks = self._membership.ranks_of(worker)
            if not (ranks and worker in self._leaving):  # no call has waited for it, so it may have other weights
                self._membership.undrain(worker, all(rank.applied.weights == self.state.weights for rank in ranks))


def combined(ticket: str, verdicts: dict[str, wire.Prepared | None]) -> wire.Prepared | None:
    """Of several that examine the same thing, by their names. None while some are still at work and none has failed."""
    answers = {name: each for name, each in verdicts.items() if each and each.ticket == ticket}
    for name, answer in answers.items():
        if answer.error:
            return replace(answer, error=f"{answer.error} (on {name})")
    if len(answers) < len(verdicts):
        return None
    if len(digests := {each.digest for each in answers.values() if each.digest}) > 1:
        return wire.Prepared(ticket, error="the workers read different bytes")
    return wire.Prepared(ticket, digests.pop() if digests else "")
