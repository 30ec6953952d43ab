"""When things happen on a rank: its host's waits, its device's passes, and the votes of ranks that run in lockstep."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from baton.sim.clock import Clock, Process
from baton.sim.layout import Batch, Workers
from baton.sim.models import Violation
from disagg import wire
from engine.loop import POLL_SECONDS, OnWait, Vote


@dataclass
class Pass:
    """A step on the devices of a group. It starts when the last rank has launched it, and takes the slowest's time."""

    launches: int = 0
    forward: float = 0.0
    draft: float = 0.0
    seconds: float = 0.0  # as the draft length sees it: with the drafting that came before, not after
    ready_at: float = inf


class RankGroup:
    """Ranks that share the MLP, or one rank on its own."""

    def __init__(self, clock: Clock, size: int) -> None:
        self.size = size
        self.hosts: list[Host] = []
        self.busy = self.free_at = 0.0
        self.wedged_until = 0.0
        self.ballot: dict[Host, Vote] = {}
        self.is_rung = False
        self._clock, self._kernels = clock, 0
        self._passes: deque[Pass] = deque([Pass(launches=size, ready_at=0.0)], maxlen=2)

    def launch(self, forward: float, draft: float) -> Pass:
        if self._passes[-1].launches == self.size:
            self._passes.append(Pass())
        previous, latest = self._passes
        latest.launches += 1
        latest.forward, latest.draft = max(latest.forward, forward), max(latest.draft, draft)
        if latest.launches == self.size:
            latest.seconds = previous.draft + latest.forward
            latest.ready_at = max(self.free_at, self._clock.now) + latest.forward
            self.free_at = latest.ready_at + latest.draft
            self.busy += latest.forward + latest.draft
            self.wake()
        return latest

    def delay(self, seconds: float) -> None:
        """A host has taken its device's core. Ranks do so at about the same times, so each adds its share."""
        if self.free_at > self._clock.now:
            self.free_at += seconds / self.size
            for each in self._passes:
                each.ready_at += seconds / self.size if each.ready_at > self._clock.now else 0.0

    def progress(self) -> int:
        self._kernels += self._clock.now >= self.wedged_until
        return self._kernels

    def wake(self) -> None:
        for host in self.hosts:
            host.process.wake_at(self._clock.now)


class Host:
    """The thread of one rank's loop. It is also that rank's `IdleSleeper`."""

    def __init__(
        self, clock: Clock, workers: Workers, group: RankGroup, main: Callable[[], object], has_mail: Callable[[], bool]
    ) -> None:
        self.process = Process(clock, main)
        self.group = group
        self.busy = 0.0
        self.launches = 0
        self._clock, self._workers, self._has_mail = clock, workers, has_mail
        group.hosts.append(self)

    def spend(self, seconds: float) -> None:
        if seconds:
            self.busy += seconds
            if self._workers.shares_core:
                self.group.delay(seconds)
            self.wait_until(self._clock.now + seconds)

    def wait_until(self, time: float) -> None:
        while self._clock.now < time:
            self.process.wait(time)

    def copy(self, size: int) -> None:
        self.spend(self._workers.costs.copy(size))

    def launch(self, batch: Batch) -> Pass:
        costs = self._workers.costs
        self.spend(costs.host(batch))
        self.launches += 1
        return self.group.launch(costs.forward(batch), costs.draft(batch) if self._workers.limits.drafts else 0.0)

    def wait_for(self, launched: Pass, on_wait: OnWait) -> None:
        """Of the executor's polls, it makes only those that find a message, and one for each heartbeat."""
        clock = self._clock
        while clock.now < launched.ready_at:
            until = min(launched.ready_at, clock.now + wire.HEARTBEAT_SECONDS)
            self.process.wait(until, POLL_SECONDS, self._has_mail())
            if clock.now < launched.ready_at:
                on_wait()

    def vote(self, mine: Vote, on_wait: OnWait) -> list[Vote]:
        group, ballot = self.group, self.group.ballot
        ballot[self] = mine
        if len(ballot) == group.size:
            if any(host.launches != self.launches for host in group.hosts):
                raise Violation("the ranks of a group have run different numbers of steps")
            group.ballot, group.is_rung = {}, False
            group.wake()
        while len(ballot) < group.size:
            self.process.wait(self._clock.now + wire.HEARTBEAT_SECONDS)
            if len(ballot) < group.size:
                on_wait()
        return [ballot[host] for host in group.hosts]

    def sleep(self, sockets: object, seconds: float) -> bool:
        if not (self.group.is_rung or self._has_mail()):
            self.process.wait(self._clock.now + seconds, poll=0.0)
        return self.group.is_rung

    def wake_peers(self) -> None:
        if self.group.size > 1:
            self.group.is_rung = True
            self.group.wake()
