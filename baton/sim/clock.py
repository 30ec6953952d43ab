"""Virtual time, and code that blocks on it. Nothing here depends on the real time or on the order of a set."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import floor, inf

from greenlet import greenlet

Action = Callable[[], object]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._order = count()

    def at(self, time: float, action: Action) -> None:
        """Actions of one time run in the order given. A time that has passed means now."""
        heappush(self._events, (time if time > self.now else self.now, next(self._order), action))

    def after(self, delay: float, action: Action) -> None:
        self.at(self.now + delay, action)

    def run(self, until: Callable[[], object] = lambda: False, deadline: float = inf) -> bool:
        """Run events until the test passes. False if the deadline comes first, or nothing is left to happen."""
        events = self._events
        while not until():
            if not events or events[0][0] > deadline:
                self.now = max(self.now, deadline) if deadline < inf else self.now
                return False
            self.now, _, action = heappop(events)
            action()
        return True


class Resource:
    """Does one thing at a time, in the order asked: a thread, or one direction of a link."""

    def __init__(self, clock: Clock) -> None:
        self.busy = 0.0
        self.free_at = 0.0
        self._clock = clock

    def take(self, seconds: float) -> float:
        """Gives the time at which this piece of work is done."""
        self.busy += seconds
        self.free_at = max(self.free_at, self._clock.now) + seconds
        return self.free_at

    @property
    def spent(self) -> float:
        """Seconds of work so far. What is queued but not yet done is left out."""
        return self.busy - max(0.0, self.free_at - self._clock.now)


class Process:
    """A function that blocks as it would on a real host. Its exceptions come out of `Clock.run`."""

    def __init__(self, clock: Clock, main: Action) -> None:
        self.is_frozen = False
        self._clock, self._greenlet = clock, greenlet(main)
        self._due = inf
        self._waiting_since = 0.0
        self._poll: float | None = None
        self.wake_at(clock.now)

    def wait(self, until: float, poll: float | None = None, is_nudged: bool = False) -> None:
        """Called by the process. After a nudge it ends at the next multiple of `poll`, or at once if that is 0."""
        self._due, self._waiting_since, self._poll = inf, self._clock.now, poll
        if is_nudged:
            self.nudge()
        self.wake_at(until)
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch()

    def nudge(self) -> None:
        """A message has come."""
        if poll := self._poll:
            self.wake_at(self._waiting_since + (floor((self._clock.now - self._waiting_since) / poll) + 1) * poll)
        elif poll is not None:
            self.wake_at(self._clock.now)

    def wake_at(self, time: float) -> None:
        if time < self._due:
            self._due = time
            self._clock.at(time, self._resume)

    def thaw(self) -> None:
        self.is_frozen = False
        self._clock.at(self._clock.now, self._resume)

    def kill(self) -> None:
        self._greenlet.throw()

    def _resume(self) -> None:
        if self._due <= self._clock.now and not self.is_frozen and not self._greenlet.dead:
            self._due = -inf  # while it runs, nothing can wake it
            self._greenlet.switch()
