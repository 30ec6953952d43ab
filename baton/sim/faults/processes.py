"""Workers that die, freeze, slow down or are drained."""

from functools import partial

from baton.sim.faults.calls import Calls
from baton.sim.faults.stage import PATIENCE, POISON, TIMEOUT, Stage
from baton.sim.rank import Rank
from engine.schedule.sequence import Sequence


class Processes:
    def __init__(self, stage: Stage, calls: Calls) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self._calls = calls

    def on_admit(self, rank: Rank, seq: Sequence) -> None:
        if seq.request.cache_salt == POISON:
            self._stage.poisonings += 1
            self._stage.later(0.0, partial(self._replace, rank.info.worker, "poisoned"))
            rank.host.wait_until(self._clock.now + PATIENCE)

    def kill(self) -> None:
        if rank := self._stage.victim():
            self._replace(rank.info.worker, "killed")

    def kill_all(self) -> None:
        for worker in sorted({rank.info.worker for rank in self._cluster.ranks.values()}):
            self._replace(worker, "killed")

    def drain(self) -> None:
        """Afterwards it is replaced, or undrained."""
        if rank := self._stage.victim():
            worker, delay = rank.info.worker, self._rng.choice((0.0, 0.2, TIMEOUT))
            replace, undrain = partial(self._replace, worker, "drained"), partial(self._calls.undrain, worker)
            self._calls.drain(worker, partial(self._stage.later, delay, self._rng.choice((replace, undrain))))

    def freeze(self) -> None:
        if (victim := self._stage.victim()) and not victim.host.process.is_frozen:
            self._stage.note(f"worker {victim.info.worker} is frozen", "frozen")
            duration = self._stage.duration()
            self._stage.blows += 1  # its ranks may be given up one after the other
            for rank in self._cluster.ranks_of(victim.info.worker):
                rank.host.process.is_frozen = True
                self._stage.later(duration, rank.host.process.thaw)

    def slow_down(self, is_wedged: bool) -> None:
        """A step outlasts the timeout. That is no blow, unless the device finishes no kernel meanwhile."""
        if busy := [rank for rank in self._cluster.ranks.values() if rank.host.group.free_at > self._clock.now]:
            rank, kind = self._rng.choice(busy), "wedged" if is_wedged else "slow step"
            self._stage.note(f"{rank.name}: {kind}", kind)
            group = rank.host.group
            group.delay(1.5 * TIMEOUT * group.size)
            if is_wedged:
                self._stage.blows += 1
                group.wedged_until = group.free_at
            self._stage.later(group.free_at - self._clock.now, lambda: None)

    def _replace(self, worker: str, why: str) -> None:
        if ranks := self._cluster.ranks_of(worker):
            self._stage.note(f"worker {worker} is {why}", why)
            self._cluster.kill(worker)
            self._stage.later(self._rng.choice((0.0, 0.1, 0.4)), partial(self._cluster.start, ranks[0].workers))
