"""Trainers that send buckets without a pause, or that pause and die, against the real `Step` and `Silence`."""

from functools import partial
from itertools import count

from baton.sim.faults.calls import BUCKET_TIMEOUT, Calls
from baton.sim.faults.rules import require
from baton.sim.faults.stage import Stage
from disagg.weights.steps import Silence, Step

_TENSORS = ("a", "b", "c")
_WATCH_SECONDS = 0.1


class Trainers:
    def __init__(self, stage: Stage, calls: Calls) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self._calls, self._numbers = calls, count(1)
        self._step = Step(set(_TENSORS))
        self._held: dict[str, int] = {}  # the step that each tensor is from
        self._sent: dict[int, tuple[str, ...]] = {}
        self._router, self._free_at = stage.cluster.router, 0.0

    @property
    def _silence(self) -> Silence:
        """Trainers talk to the first router."""
        return self._calls.silence_at(self._cluster.router)

    def send_steps(self) -> None:
        """One after the other, each with all the tensors or with a few."""
        labels = self._rng.random() < 0.3
        self._free_at, router = max(self._free_at, self._clock.now), self._cluster.router
        for _ in range(self._rng.choice((1, 2, 3))):
            names = self._sent[number := next(self._numbers)] = self._rng.choice((_TENSORS, _TENSORS[::2]))
            for name in names:
                self._free_at += self._rng.uniform(0.01, 0.9) * BUCKET_TIMEOUT
                bucket = partial(self._receive, router, name, number, str(number) if labels else None)
                self._stage.later(self._free_at - self._clock.now, bucket)
        self._stage.later(self._free_at - self._clock.now, partial(self._await_silence, router))

    def pause_and_die(self) -> None:
        if self._cluster.router.is_running:
            self._calls.hold("retract", self._cluster.router)
        self._stage.later(_WATCH_SECONDS, self._await_deadline)

    def _receive(self, router: object, name: str, number: int, version: str | None) -> None:
        if self._has_restarted(router):
            return
        self._silence.call_begins()
        if self._held and self._step.ends_before([name], version):
            self._commit("step ended by the next")
        self._step.add([name], version)
        self._held[name] = number
        if len(self._held) == len(_TENSORS):
            self._commit("whole step")
        self._silence.call_ends(self._clock.now)

    def _await_silence(self, router: object) -> None:
        if self._has_restarted(router) or not self._held:
            return
        if self._silence.ends_step(self._clock.now):
            self._commit("step ended by silence")
        else:
            self._stage.later(_WATCH_SECONDS, partial(self._await_silence, router))

    def _await_deadline(self) -> None:
        if self._cluster.router.is_running:
            control = self._cluster.fleet.control
            if not (control.state.paused or control.calls):
                return
            if self._silence.ends_hold(self._clock.now):
                self._stage.note("the pause is given up", "abandoned pause")
                self._calls.resume(self._cluster.router)
        self._stage.later(_WATCH_SECONDS, self._await_deadline)

    def _commit(self, why: str) -> None:
        held, self._held, self._step = self._held, {}, Step(set(_TENSORS))
        number = max(held.values())
        require(held == dict.fromkeys(self._sent[number], number), f"a mix of two steps was committed: {held}")
        self._stage.note(why, why)
        self._calls.update(self._router)

    def _has_restarted(self, router: object) -> bool:
        """The trainer's group has gone with it, and so has what it held."""
        if self._router is not self._cluster.router:
            self._router, self._held, self._step = self._cluster.router, {}, Step(set(_TENSORS))
        return router is not self._router or not self._router.is_up
