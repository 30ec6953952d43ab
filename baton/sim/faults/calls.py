"""An operator's and a trainer's control calls."""

from functools import partial
from itertools import count

from baton.sim.faults.stage import TIMEOUT, Stage
from disagg.routing.control import Call, PauseMode
from disagg.routing.desired import Steps
from disagg.weights.errors import UpdateFailed
from disagg.weights.steps import Silence

BUCKET_TIMEOUT = 0.2 * TIMEOUT
_TRAINER_TIMEOUT = 2 * TIMEOUT


class Calls:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self._numbers = count(1)
        self._silences: dict[object, Silence] = {}

    @property
    def silence(self) -> Silence:
        """The present router's."""
        return self._silences.setdefault(
            self._cluster.router, Silence(BUCKET_TIMEOUT, _TRAINER_TIMEOUT, self._clock.now)
        )

    def hold(self, mode: PauseMode) -> None:
        self._call(f"pause: {mode}", self._cluster.fleet.control.pause(mode), aborts=mode == "abort")

    def pause(self, mode: PauseMode) -> None:
        self.hold(mode)
        self._stage.later(self._rng.choice((0.0, 0.05, 1.5 * TIMEOUT)), self.resume)

    def resume(self) -> None:
        if self._cluster.router.is_up:
            self._call("resume", self._cluster.fleet.control.resume())

    def flush(self) -> None:
        self._call("flush", self._cluster.fleet.control.flush())

    def update(self) -> None:
        file, aborts = str(self._rng.choice((1, 1, 1, -1)) * next(self._numbers)), self._rng.random() < 0.1
        self._call("update", self._cluster.fleet.control.update(file, file, aborts), aborts)

    def train(self, mode: PauseMode) -> None:
        """The usual sequence, which chance seldom puts together."""
        self.hold(mode)
        self.update()
        self.resume()

    def fill_disk(self) -> None:
        """The router can save no state for a while."""
        store = self._cluster.store
        store.fault = OSError("disk full")
        self._stage.later(self._stage.duration(), lambda: setattr(store, "fault", None))

    def _call(self, name: str, steps: Steps, aborts: bool = False) -> None:
        def on_done(error: UpdateFailed | None) -> None:
            # A request that this ends while it is being submitted hears of it a moment later.
            self._clock.after(0.0, partial(self._stage.aborting_calls.discard, steps))
            refusal = "unsaved call" if str(error) == "disk full" else "refused update"
            self._stage.note(f"{name} returns {error or ''}", refusal if error else name)
            self.silence.call_ends(self._clock.now)
            if not error:
                self._stage.rules.after_call()

        self._stage.note(f"{name} is called")
        self.silence.call_begins()
        if aborts:
            self._stage.aborting_calls.add(steps)
        self._cluster.fleet.call(Call(steps, on_done))
