"""The routers that a rank serves: a session with each, for as long as it is listed or answers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, count, repeat
from math import inf

from msgspec.structs import replace

from disagg import wire
from disagg.sockets.interface import RouterSockets
from disagg.workers.session import Session

log = logging.getLogger(__name__)

_RECENT_SECONDS = 4 * wire.HEARTBEAT_SECONDS


class Routers:
    def __init__(
        self,
        sockets: RouterSockets,
        clock: Callable[[], float],
        timeout: float,
        on_report: Callable[[int | None], None] = lambda progress: None,
    ) -> None:
        self.sessions: list[Session] = []
        self.clock, self.on_report = clock, on_report
        self._sockets, self._timeout = sockets, timeout
        self._numbers = count(1)
        self._aliases: dict[str, Session] = {}  # endpoints at which that session's router answers too
        self._reviewed_at = -inf
        self._newcomer_until: float | None = None
        self._has_served = False
        self._source: tuple[Session, str, float] | None = None  # of the last part of a weights file, which, and when

    def announce(self, message: wire.Loading) -> None:
        """Before there is any session."""
        self._dial_listed(self.clock())
        for session in self.sessions:
            session.dialer.send(message)

    def leave(self) -> None:
        for session in self.sessions:
            session.dialer.leave(wire.Leaving())

    def receive(self, now: float, counters: Counter[str]) -> Iterator[tuple[Session, wire.ToWorker | wire.Unknown]]:
        """Raises Refused if this worker is of no use."""
        for session in self.sessions:
            try:
                for frame, _ in session.dialer.receive():
                    message = wire.read_from_router(frame, counters)
                    if message and not session.is_resting and self._take(session, message, now):
                        yield session, message
            except wire.Refused as refusal:
                self._take_refusal(session, refusal, now)

    def review(self, now: float) -> list[Session]:
        """Follows the list of routers. Gives the sessions that have ended, whose requests must go."""
        if now - self._reviewed_at < wire.HEARTBEAT_SECONDS:
            return []
        self._reviewed_at = now
        if self._newcomer_until is None:  # it has been loading, and no router had anything to say
            self._newcomer_until = now + self._timeout
            for session in self.sessions:
                session.heard_at = now
        listed, ended = self._dial_listed(now), []
        for session in self.sessions[:]:
            if twin := self._twin_of(session):
                log.warning("%s and %s are one router", twin.endpoint, session.endpoint)
                self._aliases[session.endpoint] = twin
                self._close(session)
            elif now - session.heard_at > self._timeout and not self._is_only_router(session):
                self._give_up(session, session.endpoint in listed, now)
            elif not session.is_resting:
                continue
            ended.append(session)
        return ended

    def begin(self, session: Session, registration: wire.Register) -> None:
        session.begin(replace(registration, session=next(self._numbers)))

    def keep_alive(self, progress: int) -> None:
        """While the rank waits for others of its group."""
        self.on_report(progress)
        for session in self.sessions:
            session.keep_alive(progress, self.clock())

    def prefill_backlogs(self, now: float, latest: wire.Heartbeat) -> dict[str, int]:
        """By endpoint, for those that any router has in service, since one that has just started knows of none yet."""
        backlogs: dict[str, int] = {}
        heard = [each.heartbeat for each in self.sessions if each.heartbeat and now - each.heard_at < _RECENT_SECONDS]
        for each in sorted(heard, key=lambda each: each is latest):
            backlogs.update(zip(each.prefill_endpoints, chain(each.prefill_backlogs, repeat(0)), strict=False))
        return backlogs if len(heard) == 1 else dict(sorted(backlogs.items()))

    def ask_for_weights(self, request: wire.ReadWeights) -> None:
        """Of every router, until one turns out to have the file."""
        asked = self.sessions
        if self._source:
            session, file, heard_at = self._source
            if file == request.file and self.clock() - heard_at < _RECENT_SECONDS and session in asked:
                asked = [session]
        for session in asked:
            if session.heartbeat:
                session.dialer.send(request)

    def _take(self, session: Session, message: wire.ToWorker | wire.Unknown, now: float) -> bool:
        """Whether it is to be obeyed."""
        session.heard_at = now
        if isinstance(message, wire.Command) and not session.accepts(message):
            return False
        match message:
            case wire.Heartbeat():
                if session.was_silent or session.refusal:
                    log.info("serving the router at %s", session.endpoint)
                session.heartbeat, session.refusal, session.was_silent = message, None, False
                session.router, self._has_served = message.router, True
            case wire.Rejoin(number):
                session.is_over |= number == session.number
            case wire.WeightBytes():
                self._source = session, message.file, now
        return True

    def _take_refusal(self, session: Session, refusal: wire.Refused, now: float) -> None:
        """One router may be at fault itself. But of two workers that differ, it is the newcomer that must go."""
        is_news, session.refusal, session.heartbeat = str(refusal) != str(session.refusal), refusal, None
        if not session.is_resting:
            session.is_resting, session.heard_at = True, now
        is_newcomer = self._newcomer_until is None or now <= self._newcomer_until
        if isinstance(refusal, wire.Mismatch) and is_newcomer:
            raise refusal
        if all(each.refusal or (each.was_silent and not self._has_served) for each in self.sessions):
            raise refusal
        if is_news:
            log.error("at %s, %s; serving the other routers, and still trying", session.endpoint, refusal)

    def _is_only_router(self, session: Session) -> bool:
        """Its clients can go nowhere else and nobody needs its room, so however long it stalls, its requests stay."""
        return len(self.sessions) == 1 and not (self._aliases or session.is_resting)

    def _give_up(self, session: Session, is_listed: bool, now: float) -> None:
        if session.heartbeat:
            log.warning("the router at %s is silent; dropping its %d requests", session.endpoint, len(session.requests))
        self._aliases = {endpoint: twin for endpoint, twin in self._aliases.items() if twin is not session}
        if not is_listed:
            self._close(session)
            return
        session.dialer.redial()  # or reports would pile up for it
        session.was_silent, session.heartbeat, session.heard_at = not session.is_resting, None, now
        session.is_over, session.is_resting = True, False

    def _twin_of(self, session: Session) -> Session | None:
        """A router keeps one connection for each rank, so two would oust each other for ever."""
        name = session.router
        earlier = self.sessions[: self.sessions.index(session)]
        return next((each for each in earlier if name and each.router == name and not each.was_silent), None)

    def _dial_listed(self, now: float) -> list[str]:
        listed, known = self._sockets.routers(), {each.endpoint for each in self.sessions}
        for endpoint in listed:
            if endpoint not in known and endpoint not in self._aliases:
                self.sessions.append(Session(endpoint, self._sockets.dial(endpoint), now))
        return listed

    def _close(self, session: Session) -> None:
        self.sessions.remove(session)
        session.dialer.close()
