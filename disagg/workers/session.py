"""A rank's end of its session with the router. Both ends number their messages, so each notices one that is lost."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from disagg import wire
from disagg.sockets.interface import Dialer


@dataclass
class Session:
    router: Dialer
    clock: Callable[[], float]
    on_report: Callable[[int | None], None] = lambda progress: None

    def __post_init__(self) -> None:
        self.number = self.commands = self.reports = 0
        self.is_over = True  # the rank must register
        self._said, self._said_at = (wire.Stats(), wire.AppliedState()), 0.0

    def begin(self, registration: wire.Register) -> None:
        self.number, self.commands, self.reports, self.is_over = self.number + 1, 0, 0, False
        self._said, self._said_at = (registration.stats, registration.applied), -inf
        self.router.send(replace(registration, session=self.number))

    def accepts(self, command: wire.Command) -> bool:
        if command.session != self.number or self.is_over:
            return False
        self.commands += 1
        self.is_over = command.number != self.commands  # it is an old one, or rests on one that was lost
        return not self.is_over

    def is_due(self, stats: wire.Stats, applied: wire.AppliedState, now: float) -> bool:
        return (stats, applied) != self._said or now - self._said_at >= wire.HEARTBEAT_SECONDS

    def report(self, report: wire.Report, now: float) -> None:
        self._said, self._said_at = (report.stats, report.applied), now
        self.on_report(report.progress)
        report.number = self.reports = self.reports + 1
        self.router.send(report)

    def keep_alive(self, progress: int) -> None:
        """Repeat the last report's figures, while the rank waits for others of its group."""
        stats, applied = self._said
        self.report(wire.Report(self.number, stats, progress, [], applied), self.clock())
