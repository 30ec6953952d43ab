"""When things happen on a rank: its host's waits, its device's passes, and the votes of ranks that run in lockstep."""

from collections import deque
from dataclasses import dataclass
from math import inf

from baton.sim.clock import Clock, Process, Resource
from baton.sim.hooks import Hooks
from baton.sim.layout import Batch, Workers
from baton.sim.models import Violation
from baton.sim.network import Sockets
from disagg import wire
from disagg.workers.routers import Routers
from engine.loop import POLL_SECONDS, OnWait, Vote

_LOAD_SECONDS = 0.05  # to replace the weights


@dataclass
class Pass:
    """A step on the devices of a group. It starts when the last rank has launched it, and takes the slowest's time."""

    launches: int = 0
    forward: float = 0.0
    draft: float = 0.0
    seconds: float = 0.0  # as the draft length sees it: with the drafting that came before, not after
    ready_at: float = inf


class RankGroup(Resource):
    """Ranks that share the MLP, or one rank on its own."""

    def __init__(self, clock: Clock, size: int) -> None:
        super().__init__(clock)
        self.size = size
        self.hosts: list[Host] = []
        self.wedged_until = 0.0
        self.ballot: dict[Host, Vote] = {}
        self.is_woken = False
        self._kernels = 0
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


class Timing:
    """When an engine's work is done: here, at once."""

    def launch(self, batch: Batch) -> Pass:
        return Pass()

    def wait_for(self, launched: Pass, on_wait: OnWait) -> None:
        pass

    def copy(self, size: int) -> None:
        pass

    def load_weights(self, on_wait: OnWait) -> None:
        pass

    def vote(self, mine: Vote) -> list[Vote]:
        return [mine]


@dataclass(eq=False)
class Host(Timing):
    """The thread of one rank's loop. It is also that rank's `Sleeper`."""

    clock: Clock
    workers: Workers
    group: RankGroup
    process: Process
    sockets: Sockets
    routers: Routers
    hooks: Hooks
    busy: float = 0.0
    launches: int = 0

    def spend(self, seconds: float) -> None:
        if seconds:
            self.busy += seconds
            if self.workers.shares_core:
                self.group.delay(seconds)
            self.wait_until(self.clock.now + seconds)

    def wait_until(self, time: float) -> None:
        while self.clock.now < time:
            self.process.wait(time)

    def copy(self, size: int) -> None:
        self.spend(self.workers.costs.copy(size))

    def launch(self, batch: Batch) -> Pass:
        costs = self.workers.costs
        self.spend(costs.host(batch))
        self.launches += 1
        return self.group.launch(costs.forward(batch), costs.draft(batch) if self.workers.limits.drafts else 0.0)

    def wait_for(self, launched: Pass, on_wait: OnWait) -> None:
        """Of the executor's polls, it makes only those that find a message, and one for each heartbeat."""
        clock = self.clock
        while clock.now < launched.ready_at:
            until = min(launched.ready_at, clock.now + wire.HEARTBEAT_SECONDS)
            self.process.wait(until, POLL_SECONDS, self.sockets.unread > 0)
            if clock.now < launched.ready_at:
                on_wait()

    def load_weights(self, on_wait: OnWait) -> None:
        """As the executor does, it reports while it waits for the device."""
        idle_at = self.group.free_at
        while idle_at - self.clock.now > wire.HEARTBEAT_SECONDS:
            self.wait_until(self.clock.now + wire.HEARTBEAT_SECONDS)
            on_wait()
        self.wait_until(idle_at)
        self.spend(_LOAD_SECONDS)
        on_wait()

    def vote(self, mine: Vote) -> list[Vote]:
        if self.group.size == 1:
            return [mine]
        group, ballot = self.group, self.group.ballot
        ballot[self] = mine
        if len(ballot) == group.size:
            self.hooks.on_last_vote(self.sockets.name)
            if any(host.launches != self.launches for host in group.hosts):
                raise Violation("the ranks of a group have run different numbers of steps")
            group.ballot, group.is_woken = {}, False
            group.wake()
        while len(ballot) < group.size:
            self.process.wait(self.clock.now + wire.HEARTBEAT_SECONDS)
            if len(ballot) < group.size:
                self.routers.keep_alive(group.progress())
        return [ballot[host] for host in group.hosts]

    def sleep(self, seconds: float) -> bool:
        if not (self.group.is_woken or self.sockets.unread > 0):
            self.process.wait(self.clock.now + seconds, poll=0.0)
        return self.group.is_woken

    def wake_peers(self) -> None:
        if self.group.size > 1:
            self.group.is_woken = True
            self.group.wake()
