"""Whose each request on a rank is, and what each router is told about the others. No I/O and no clock."""

from dataclasses import dataclass

from disagg import wire
from disagg.workers.session import Session
from engine.request import RequestOutput
from engine.schedule.constraint import GIVE_BACK
from engine.schedule.scheduler import Scheduler
from engine.schedule.sequence import Sequence

_MOST_PAGES_AT_REGISTRATION = 1 << 15


@dataclass(slots=True)
class _Owned:
    session: Session
    attempt: int
    seq: Sequence | None = None  # kept only if other routers must hear of its pages


class Tenancy:
    def __init__(self, scheduler: Scheduler, sessions: list[Session]) -> None:
        """`sessions` changes as routers come and go."""
        self.arrivals = 0  # the highest count of any router
        self._scheduler, self._sessions = scheduler, sessions
        self._owned: dict[str, _Owned] = {}
        self._claims: dict[Session, int] = {}  # tickets, of which the first is granted

    def add(self, session: Session, submit: wire.Submit) -> None:
        self.remove(id := submit.request.id)
        self._owned[id] = _Owned(session, submit.request.attempt)
        session.requests.add(id)
        self.arrivals = max(self.arrivals, submit.arrivals)

    def remove(self, id: str) -> None:
        if owned := self._owned.pop(id, None):
            owned.session.requests.remove(id)
            if owned.seq:
                self._tell_others(owned.session, self._names(owned.seq))

    def evict(self, session: Session) -> list[str]:
        """Gives the ids of its requests."""
        self._claims.pop(session, None)
        for id in (ids := sorted(session.requests)):
            self.remove(id)
        return ids

    def claim(self, session: Session, ticket: int) -> None:
        self._claims.pop(session, None)
        if ticket:
            self._claims[session] = ticket

    def turn_out(self) -> list[str]:
        """Returns to their routers all requests but those of the one that has the claim, and gives their ids."""
        if not self._claims:
            return []
        holder = next(iter(self._claims))
        strangers = [id for id, owned in self._owned.items() if owned.session is not holder]
        for id in strangers:
            self._give_back(id)
        return strangers

    def hand_out(self, outputs: list[RequestOutput], queued: list[tuple[str, float]]) -> None:
        """Put each by for the router of its request."""
        is_shared = len(self._sessions) > 1
        for wait in queued:
            if owned := self._owned.get(wait[0]):
                owned.session.queued.append(wait)
        for output in outputs:
            owned = self._owned.get(output.id)
            if not owned or owned.attempt != output.attempt:
                continue
            if output.finish is GIVE_BACK:
                self._give_back(output.id)
            else:
                owned.session.outputs.append(output)
                if output.finish:
                    self.remove(output.id)
                elif is_shared and not owned.seq:
                    self._introduce(owned, output.id)

    def others(self, session: Session) -> wire.Others | None:
        if len(self._sessions) == 1:
            return None
        holder = next(iter(self._claims), None)
        return wire.Others(
            routers=sum([each is not session and each.heartbeat is not None for each in self._sessions]),
            requests=len(self._owned) - len(session.requests),
            arrivals=self.arrivals,
            granted=self._claims[session] if holder is session else 0,
            is_claimed=holder is not None and holder is not session,
        )

    def cached(self) -> list[bytes]:
        """For a router that has just come: the earliest pages to be named, so that a chain is cut at its end."""
        return [name for name, _ in self._scheduler.cache.pool.findable()[:_MOST_PAGES_AT_REGISTRATION]]

    def _give_back(self, id: str) -> None:
        owned = self._owned[id]
        owned.session.returned.append((id, owned.attempt))
        self.remove(id)

    def _introduce(self, owned: _Owned, id: str) -> None:
        """Others hear of a new prefix at once, so that their requests can wait for the same pages."""
        owned.seq = self._scheduler.seqs.get(id)
        names = self._names(owned.seq) if owned.seq else []
        if names and self._scheduler.cache.pool.named(names[-1]) is None:
            self._tell_others(owned.session, names)

    def _names(self, seq: Sequence) -> list[bytes]:
        size = self._scheduler.limits.page_size
        return seq.page_names(0, (len(seq.tokens) - 1) // size, size)

    def _tell_others(self, owner: Session, names: list[bytes]) -> None:
        for session in self._sessions if names else ():
            if session is not owner and session.heartbeat:
                session.cached.append(names)
