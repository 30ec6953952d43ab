"""An operator's and a trainer's control calls, each through any router that runs."""

from collections.abc import Callable
from functools import partial
from itertools import count

from baton.sim.faults.stage import TIMEOUT, Stage
from baton.sim.router import SimulatedRouter
from disagg.routing.control import Call, Control, PauseMode
from disagg.routing.desired import Steps
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable, UpdateFailed
from disagg.weights.steps import Silence
from engine.machine.memory import MemoryTag
from engine.settings import Role

BUCKET_TIMEOUT = 0.2 * TIMEOUT
_TRAINER_TIMEOUT = 2 * TIMEOUT
_ROLES: tuple[Role, ...] = "null", "decode", "prefill"


class Calls:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self._numbers = count(1)
        self._silences: dict[object, Silence] = {}
        self._drained: set[str] = set()

    def silence_at(self, router: SimulatedRouter) -> Silence:
        return self._silences.setdefault(router, Silence(BUCKET_TIMEOUT, _TRAINER_TIMEOUT, self._clock.now))

    def hold(self, mode: PauseMode, router: SimulatedRouter | None = None) -> None:
        check = partial(self._stage.rules.after_pause, mode)
        self.call(f"pause: {mode}", lambda control: control.pause(mode), mode == "abort", router, check)

    def pause(self, mode: PauseMode) -> None:
        self.hold(mode)
        self._stage.later(self._rng.choice((0.0, 0.05, 1.5 * TIMEOUT)), self.resume)

    def resume(self, router: SimulatedRouter | None = None) -> None:
        self.call("resume", lambda control: control.resume(), router=router)

    def release_memory(self, tags: tuple[MemoryTag, ...], router: SimulatedRouter | None) -> None:
        self.call("release", lambda control: control.release_memory(tags), router=router)

    def resume_memory(self, tags: tuple[MemoryTag, ...], router: SimulatedRouter | None = None) -> None:
        self.call("resume memory", lambda control: control.resume_memory(tags), router=router)

    def flush(self) -> None:
        self.call("flush", lambda control: control.flush())

    def update(self, router: SimulatedRouter | None = None) -> None:
        file, aborts = str(self._rng.choice((1, 1, 1, -1)) * next(self._numbers)), self._rng.random() < 0.1
        self.call("update", lambda control: control.update(file, file, aborts), aborts, router)

    def race(self) -> None:
        """Every router is given other weights at the same moment."""
        running = self._stage.running
        self._stage.note("updates race", "racing updates" if len(running) > 1 else None)
        for router in running:
            self.update(router)

    def train(self, mode: PauseMode) -> None:
        """The usual sequence, which chance seldom puts together."""
        if router := self._stage.router():  # which keeps its calls in order
            self.hold(mode, router)
            self.update(router)
            self.resume(router)

    def drain(self, worker: str, then: Callable[[], object]) -> None:
        """Each worker only once, so that no drain can overtake an undrain."""

        def on_success(followers: list[SimulatedRouter]) -> None:
            self._stage.rules.after_drain(worker, followers)
            then()

        if worker not in self._drained:
            self._drained.add(worker)
            self.call("drain", lambda control: control.drain(worker), then=on_success)

    def undrain(self, worker: str) -> None:
        self._stage.rules.drained.discard(worker)
        self.call("undrain", lambda control: control.undrain(worker))

    def change_role(self) -> None:
        if rank := self._stage.victim():
            self.set_role(rank.info.worker, self._rng.choice([each for each in _ROLES if each != rank.info.role]))
            self._stage.later(self._stage.duration(), partial(self.set_role, rank.info.worker, rank.info.role))

    def set_role(self, worker: str, role: Role) -> None:
        self.call("role", lambda control: control.set_role(worker, role))

    def undo(self) -> bool:
        """Take back one thing that keeps the fleet from serving as it was launched. False if there is none."""
        ranks = sorted(self._cluster.ranks.values(), key=lambda rank: rank.info.role == "prefill")
        for state in [router.fleet.control.state for router in self._cluster.routers]:
            if state.released:
                self.resume_memory(state.released)
                return True
            if state.paused:
                self.resume()
                return True
            for info in [rank.info for rank in ranks]:
                if info.worker in state.drained:
                    self.undrain(info.worker)
                    return True
            for info in [rank.info for rank in ranks]:
                if state.roles.get(info.worker, info.role) != info.role:
                    self.set_role(info.worker, info.role)
                    return True
        return False

    def call(
        self,
        name: str,
        steps_of: Callable[[Control], Steps],
        aborts: bool = False,
        router: SimulatedRouter | None = None,
        then: Callable[[list[SimulatedRouter]], object] = lambda followers: None,
    ) -> None:
        """If it succeeds, `then` is given the routers that must have followed it."""
        if not (caller := router or self._stage.router()):
            return
        steps, began, silence = steps_of(caller.fleet.control), self._clock.now, self.silence_at(caller)
        overtakes = name == "drain"

        def on_done(error: UpdateFailed | None) -> None:
            self._stage.note(f"{name} returns {error or ''}", _kind_of(error, name) if error else name)
            silence.call_ends(self._clock.now)
            if not error:
                then(self._stage.rules.after_call(caller, began, overtakes))

        self._stage.note(f"{name} is called through {caller.address}")
        silence.call_begins()
        self._stage.has_aborted |= aborts
        caller.fleet.call(Call(steps, on_done, overtakes))


def _kind_of(error: UpdateFailed, name: str) -> str:
    if isinstance(error, StoreUnavailable):
        return "call of unknown outcome" if isinstance(error, OutcomeUnknown) else "call without the store"
    return "unsaved call" if str(error) == "disk full" else f"refused {name}"
