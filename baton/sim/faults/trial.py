"""One seed's run of requests and faults. Everything follows from the seed, so a trial replays exactly."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from baton.sim.faults.adapters import AdapterCalls, has_adapters
from baton.sim.faults.calls import Calls
from baton.sim.faults.clients import Clients
from baton.sim.faults.messages import Messages, Noise
from baton.sim.faults.processes import Processes
from baton.sim.faults.routers import RouterFaults
from baton.sim.faults.rules import require
from baton.sim.faults.sharing import Sharing
from baton.sim.faults.stage import KINDS, PATIENCE, Stage
from baton.sim.faults.tiers import Tiers
from baton.sim.faults.trainers import Trainers
from baton.sim.hooks import Hooks, StepReport
from baton.sim.layout import Batch
from baton.sim.network import Message
from disagg.routing.control import PauseMode
from engine.schedule.sequence import Sequence

_ACTIONS = 14
_CACHE_EVENTS = (
    "cached_tokens",
    "rebootstraps",
    "failovers",
    "kv_transfer_bytes",
    "kv_lent_bytes",
    "kv_host_restored_tokens",
    "kv_store_restored_tokens",
)


class Trial:
    """Each seed draws on a few kinds of fault, since many at once would leave no work in flight for them to hit."""

    def __init__(self, seed: int, log: Callable[[str], object] | None = None) -> None:
        self._tiers = Tiers(seed)
        hooks = Hooks(
            self._on_step,
            self._on_admit,
            self._on_last_vote,
            self._shares_cores,
            self._tamper,
            open_tiers=self._tiers.of_rank,
        )
        self._stage = stage = Stage(seed, log, hooks)
        self.cluster, self.seen, self._clock = stage.cluster, stage.seen, stage.cluster.clock
        self.clients, self.calls = Clients(stage, has_priorities=seed % 4 == 3), Calls(stage)
        self._processes, self._messages = Processes(stage, self.calls), Messages(stage)
        self._routers = RouterFaults(stage, self.clients, self._messages)
        self._trainers = Trainers(stage, self.calls)
        self._sharing = Sharing(stage, self.calls)
        self._adapters = AdapterCalls(stage, self.calls) if has_adapters(seed) else None
        self._pace = self.cluster.layout.workers[0].costs.forward(Batch([0], [8], 0, 1, 0, 8))

    def run(self) -> Counter[str]:
        """Raises Violation, or whatever the real code raises."""
        rng, traffic = self._stage.rng, (self.clients.request, self.clients.follow_up)
        self._stage.note(str(self.cluster.layout))
        faults = rng.sample(list(self.faults().values()), rng.randint(1, 4))
        with self.cluster:
            if self._adapters:
                self._adapters.begin()
            for _ in range(_ACTIONS):
                if self._stage.running:
                    rng.choice(faults if self.clients.replies and rng.random() < 0.4 else traffic)()
                self._tiers.strike(self._stage)
                self._sharing.strike()
                if self._adapters:
                    self._adapters.strike()
                self.let_run(rng.choice((0.0, 0.2, 1, 5)) * rng.random())
            self.heal()
        return self.seen

    def faults(self) -> dict[str, Callable[[], object]]:
        modes: tuple[PauseMode, ...] = ("abort", "retract", "in_place")
        noises: tuple[Noise, ...] = ("lost", "late")
        several: dict[str, Callable[[], object]] = {
            "race": self.calls.race,
            "race with a frozen router": partial(self._during_calls, self._routers.freeze),
            "cut a router from the store": partial(self._during_calls, self._routers.cut_from_store),
            "update behind a router's back": self._update_without_a_router,
            "freeze the store": partial(self._during_calls, self._routers.freeze_store),
            "cut a router from the workers": partial(self._during_calls, self._routers.cut_from_workers),
            "abort a stream": self._abort_a_stream,
            "reconnect": self.clients.reconnect,
        }
        return {
            **(several if self.cluster.shared else {}),
            **{f"pause: {mode}": partial(self.calls.pause, mode) for mode in modes},
            **{f"train: {mode}": partial(self._train_under_a_stream, mode) for mode in modes[1:]},
            **{kind: partial(self._messages.noise, kind) for kind in noises},
            "repeated": self._repeat_under_a_stream,
            "abort": self.clients.abort,
            "flush": self.calls.flush,
            "update": self.calls.update,
            "poison": self.clients.poison,
            "slow step": partial(self._processes.slow_down, False),
            "wedge": partial(self._processes.slow_down, True),
            "kill": self._processes.kill,
            "freeze": self._processes.freeze,
            "drain": self._processes.drain,
            "partition": self._messages.partition,
            "change a role": self.calls.change_role,
            "restart a router": self._routers.restart,
            "freeze a router": self._routers.freeze,
            "restart everything": self._update_and_restart,
            "lose the state": self._routers.lose_state,
            "stop the store": self._stop_store,
            "buckets": self._trainers.send_steps,
            "pause and die": self._trainers.pause_and_die,
        }

    def let_run(self, steps: float) -> None:
        self._clock.run(deadline=self._clock.now + steps * self._pace)

    def heal(self) -> None:
        """End every fault and pause, and check the fleet once it is at rest."""
        self._wait(self._is_at_rest)
        self._stage.rules.at_rest()
        self._tiers.at_rest(self._stage)
        may_move = self._stage.blows > len(self._stage.struck) or self._stage.poisonings
        for router in self.cluster.routers:
            is_calm = may_move or router.address in self._stage.struck or not router.fleet.counters["failovers"]
            require(is_calm, f"{router.address} gave up a healthy worker")
        self.seen.update({name: 1 for name, value in self.cluster.counters().items() if value})
        kind = KINDS[self.cluster.layout.seed % len(KINDS)]
        self.seen.update([f"{kind}: {name}" for name in _CACHE_EVENTS if self.seen[name]])

    def _train_under_a_stream(self, mode: PauseMode) -> None:
        """Chance seldom puts an update between two tokens of a request."""
        self.calls.resume()
        reply = self.clients.stream()
        self.clients.request()
        self._clock.run(lambda: reply.tokens, self._clock.now + 2)
        self.calls.train(mode)

    def _update_without_a_router(self) -> None:
        """Once its lease has ended, only the ranks can tell it."""

        def update() -> None:
            self.calls.race()
            self._stage.later(0.02, self.clients.stream)
            self._stage.later(0.04, self.clients.stream)

        lease = self.cluster.layout.lease_seconds
        self._routers.cut_from_store(2 * lease)
        self._stage.later(1.3 * lease, update)

    def _repeat_under_a_stream(self) -> None:
        """A copy of a report does harm only if its request is still there."""
        self.clients.stream()
        self._messages.noise("repeated")

    def _abort_a_stream(self) -> None:
        """Most requests would end by themselves before a missed abort showed."""
        self._stage.later(0.02, partial(self.clients.abort, self.clients.stream()))

    def _during_calls(self, fault: Callable[[], object]) -> None:
        """It may strike in any phase of one call, and another follows."""
        rng = self._stage.rng
        calls = self.calls.race, self.calls.update, self.calls.flush, partial(self.calls.pause, "retract")
        rng.choice(calls)()
        self._stage.later(rng.choice((0.005, 0.03, 0.2)) * rng.random(), fault)
        self._stage.later(self._stage.duration(), rng.choice(calls))

    def _stop_store(self) -> None:
        """Only a call that has something to save will notice."""
        self._routers.stop_store()
        self._stage.rng.choice((self.calls.update, partial(self.calls.pause, "retract"), self.clients.request))()

    def _update_and_restart(self) -> None:
        """The restart may come in any phase of the update, or after it."""
        self.calls.update()
        self._stage.later(self._stage.rng.uniform(0, 0.6), self._restart_everything)

    def _restart_everything(self) -> None:
        if all(router.is_up for router in self.cluster.routers):
            if self.cluster.fleet.control.state.weights.file:
                self.seen["update outlived every process"] += 1
            self._routers.restart_all()
            self._processes.kill_all()

    def _wait(self, done: Callable[[], bool]) -> None:
        """A slow worker with room for one request may need any time, so the deadline runs from the last new token."""
        deadline, tokens = self._clock.now + PATIENCE, 0
        while not done():
            if (sent := sum(len(reply.tokens) for reply in self.clients.replies)) > tokens:
                deadline, tokens = self._clock.now + PATIENCE, sent
            waiting = [reply.id for reply in self.clients.replies if not reply.has_ended]
            require(self._clock.now < deadline, f"the fleet never came to rest; open requests: {waiting}")
            self._clock.run(deadline=self._clock.now + 0.05)

    def _is_at_rest(self) -> bool:
        """Once no fault or call is open, an operator undoes whatever pause, drain or role is left."""
        fleets, ranks = [router.fleet for router in self.cluster.routers], self.cluster.ranks
        if self._stage.open_faults or any(fleet.control.calls for fleet in fleets) or self.calls.undo():
            return False
        state = self.cluster.shared.desired.state if self.cluster.shared else fleets[0].control.state
        return (
            all(reply.has_ended for reply in self.clients.replies)
            and all(fleet.control.state == state and not (fleet.records or state.staging) for fleet in fleets)
            and all({member.id for member in fleet.membership.ready()} >= ranks.keys() for fleet in fleets)
            and all(not rank.engine.scheduler.seqs for rank in ranks.values())
            and all(rank.worker.reconciler.applied.serial == state.serial for rank in ranks.values())
            and all(rank.engine.adapters == set(state.adapters.values()) for rank in ranks.values())
            and not any(rank.offers and rank.offers.held() for rank in ranks.values())
        )

    def _on_admit(self, rank: str, seq: Sequence) -> None:
        self._stage.rules.on_admit(rank, seq)
        if (waiting := self.cluster.ranks[rank].engine.scheduler.waiting) and waiting[0].priority < seq.priority:
            self.seen["passed a request that waits for its adapter"] += 1
        self._processes.on_admit(self.cluster.ranks[rank], seq)

    def _on_last_vote(self, rank: str) -> None:
        self._stage.rules.on_last_vote(rank)

    def _tamper(self, sender: str, receiver: str, message: Message) -> tuple[float, ...]:
        self._stage.rules.on_message(sender, receiver, message)
        return self._messages.tamper(sender, receiver, message)

    def _shares_cores(self) -> bool:
        """A scheduler asks only when it would wait for more of a burst."""
        if is_shared := self.cluster.layout.seed % 2 == 0:
            self.seen["gathered a burst"] += 1
        return is_shared

    def _on_step(self, step: StepReport) -> None:
        if self._stage.log:
            self._stage.note(f"{step.rank} commits {step.requests}: {step.batch}")
        self._stage.rules.after_step(step)
        if not step.batch.lengths:
            self.seen["idle rank in a lockstep"] += 1
