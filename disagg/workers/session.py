"""A rank's end of its session with one router. Both ends number their messages, so each notices one that is lost."""

from math import inf

from disagg import wire
from disagg.sockets.interface import RouterDialer
from engine.request import RequestOutput


class Session:
    def __init__(self, endpoint: str, dialer: RouterDialer, now: float) -> None:
        self.endpoint, self.dialer, self.heard_at = endpoint, dialer, now
        self.number = self.commands = self.reports = 0
        self.is_over = True  # the rank must register
        self.heartbeat: wire.Heartbeat | None = None  # the latest, if the router has taken the rank in
        self.router = ""  # the name in its last heartbeat
        self.refusal: wire.Refused | None = None  # its last answer, if it was one
        self.is_resting = False  # after a refusal, until the next attempt
        self.was_silent = False
        self.requests: set[str] = set()
        self._said = wire.Report(0, wire.Stats(), None)
        self._said_at = -inf
        self._forget_news()

    def begin(self, registration: wire.Register) -> None:
        self.number, self.commands, self.reports, self.is_over = registration.session, 0, 0, False
        self._said = wire.Report(self.number, registration.stats, None, applied=registration.applied)
        self._said_at, self.heartbeat = -inf, None
        self._forget_news()
        self.dialer.send(registration)

    def accepts(self, command: wire.Command) -> bool:
        if command.session != self.number or self.is_over:
            return False
        self.commands += 1
        self.is_over = command.number != self.commands  # it is an old one, or rests on one that was lost
        return not self.is_over

    def is_due(self, stats: wire.Stats, applied: wire.AppliedState, others: wire.Others | None, now: float) -> bool:
        """Among several routers, figures wait for a heartbeat. Otherwise every router would hear of every step."""
        said = self._said
        if self.outputs or self.cached or self.cancels or self.returned:
            return True
        if now - self._said_at >= wire.HEARTBEAT_SECONDS:
            return True
        return applied != said.applied or others != said.others or (not others and stats != said.stats)

    def report(self, report: wire.Report, now: float) -> None:
        """With all that has been put by for this router."""
        report.outputs, report.queued = self.outputs, self.queued
        report.cached, report.cancels, report.returned = self.cached, self.cancels, self.returned
        self._forget_news()
        self._send(report, now)

    def keep_alive(self, progress: int, now: float) -> None:
        """Repeat the last report's figures."""
        said = self._said
        self._send(wire.Report(self.number, said.stats, progress, applied=said.applied, others=said.others), now)

    def _send(self, report: wire.Report, now: float) -> None:
        self._said, self._said_at = report, now
        if not (self.is_over or self.is_resting):
            report.number = self.reports = self.reports + 1
            self.dialer.send(report)

    def _forget_news(self) -> None:
        self.outputs: list[RequestOutput] = []
        self.queued: list[tuple[str, float]] = []
        self.cached: list[list[bytes]] = []
        self.cancels: list[wire.Cancel] = []
        self.returned: list[tuple[str, int]] = []
