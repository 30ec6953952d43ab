"""The order of a soak: every kind of disturbance once, and then random rounds until the time is up."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.soak.checkpoints import write_perturbed_model, write_tiny_model
from benchmarks.soak.clients import REFUSALS
from benchmarks.soak.disturbances import PAUSE_MODES, Disturbances
from benchmarks.soak.fault import Fault
from benchmarks.soak.resources import FEWEST_SAMPLES, Resources
from benchmarks.soak.rig import Rig, rigged
from benchmarks.soak.traffic import CHAT, COMPLETIONS, GENERATE
from engine.weights.files import model_folder

CLIENTS, NEW_TOKENS = 12, 120
FLEET = ["--prefill-workers", "1", "--decode-workers", "2", "--dp-size", "2", "--enable-dp-attention"]
FLEET += ["--max-total-tokens", "1056", "--chunked-prefill-size", "96", "--local-prefill-tokens", "24"]
FLEET += ["--speculative-algorithm", "STANDALONE", "--speculative-num-steps", "3", "--worker-timeout", "60"]

_FEATURES = (GENERATE, COMPLETIONS, CHAT, "streamed", "unstreamed", "grammar", "masks", "n > 1")
_FROM_TRAFFIC = [
    "KV bytes transferred",
    "accepted drafts",
    "guard syncs on live ranks",
    "retractions for want of pages",
]
_FROM_TRAFFIC += ["replies with tool calls", "hang-ups in a stream", "hang-ups before a reply"]
_FROM_TRAFFIC += [f"exact requests, {feature}" for feature in _FEATURES]
_MOST_TRIES = 60

Proofs = dict[str, Callable[[], object]]  # what must be counted, and what brings that about


class Soak:
    def __init__(self, rig: Rig, checkpoints: Sequence[Path], weights_folder: Path, seed: int) -> None:
        self.resources = Resources(rig.fleet, weights_folder)
        self._rig, self._rng = rig, random.Random(seed)
        self._disturb = Disturbances(rig.fleet, rig.history, checkpoints, self._rng)
        self._totals: Counter[str] = Counter()

    def totals(self) -> Counter[str]:
        return self._totals + self._rig.totals() + self._disturb.totals

    def do_everything_once(self) -> None:
        """It waits for events and not for the clock, so a slow host only makes it longer."""
        disturb = self._disturb
        causes: list[Callable[[], object]] = [partial(disturb.pause, mode) for mode in PAUSE_MODES]
        causes += [partial(disturb.kill, "decode"), partial(disturb.kill, "prefill")]
        causes += [partial(disturb.update, mode) for mode in (*PAUSE_MODES, None)]
        causes += [disturb.abort_all, disturb.flush, partial(disturb.drain, "decode")]
        causes += [partial(disturb.terminate, "prefill"), partial(disturb.kill_during_a_call, "decode")]
        for cause in causes:
            self._leave_alone()
            cause()
        proofs: Proofs = {
            "replies over two or more versions": disturb.update,
            "aborted prefixes": disturb.abort_all,
            "failovers": partial(disturb.kill, "decode"),
        }
        self._leave_alone()
        prove(proofs, self.totals, self._leave_alone)
        prove(dict.fromkeys(_FROM_TRAFFIC, lambda: None), self.totals, self._leave_alone)
        with self._rig.at_rest():
            pass

    def go_on_until(self, deadline: float, report: Callable[[], object]) -> None:
        """The prefill worker is spared in the first half and a decode worker in the second, so each has a long life."""
        fleet = self._rig.fleet
        for role, end in (("prefill", (time.monotonic() + deadline) / 2), ("decode", deadline)):
            fleet.wait(lambda: fleet.is_whole, "every worker to be back")
            self._disturb.spared, rounds = {self._rng.choice(fleet.ranks(role=role))["id"]}, 0
            while rounds < FEWEST_SAMPLES or time.monotonic() < end:
                self._round(["decode"] if role == "prefill" else ["decode", "prefill"])
                rounds += 1
                report()

    def _round(self, roles: list[str]) -> None:
        def call() -> bool:
            self._disturb.any_call()
            self._leave_alone(self._rng.uniform(0, 3))
            return self._rig.fleet.is_whole

        call()
        for role in self._rng.sample(roles, self._rng.randint(1, len(roles))):
            self._disturb.any_loss(role)
            call()
        self._rig.fleet.wait(call, "every worker to be back")
        self._leave_alone(2)  # so that a new worker has served before its pages are counted
        with self._rig.at_rest():
            self.resources.sample()
        self._totals["rests"] += 1

    def _leave_alone(self, seconds: float = 0.5) -> None:
        """No call retracts a request meanwhile, so only a full pool can."""
        count = partial(self._rig.fleet.server.counter, "baton_rebootstraps_total")
        before = count()
        self._rig.let_clients_work(seconds)
        self._totals["retractions for want of pages"] += int(count() - before)
        if self._rig.clients.totals()[REFUSALS]:
            raise Fault("a request was refused for want of a worker, though one was always left")


def prove(proofs: Proofs, totals: Callable[[], Counter[str]], between: Callable[[], object]) -> None:
    for name, cause in proofs.items():
        tries = 0
        while not totals()[name]:
            if (tries := tries + 1) > _MOST_TRIES:
                raise Fault(f"the run never saw any {name}")
            cause()
            between()


@contextmanager
def soak(folder: Path, model: str | None, seed: int, flags: Sequence[str] = ()) -> Iterator[Soak]:
    """`folder` gets the checkpoints and the fleet's log. The first checkpoint drafts for both."""
    first = model_folder(model) if model else write_tiny_model(folder / "first")
    checkpoints, weights = [first, write_perturbed_model(folder / "second", first)], folder / "weights"
    flags = [*FLEET, "--speculative-draft-model-path", str(first), "--weights-dir", str(weights), *flags]
    with rigged(checkpoints, flags, folder / "fleet.log", CLIENTS, NEW_TOKENS, seed) as rig:
        yield Soak(rig, checkpoints, weights, seed)
