"""Requests that share prefixes, and the checks on how each ends."""

from functools import partial

from baton.sim.faults.rules import Reply, require
from baton.sim.faults.stage import CONTEXT, POISON, Stage
from baton.sim.models import VOCAB
from disagg.routing.fleet import Overloaded, Unavailable
from disagg.routing.priority import place_of
from disagg.routing.record import CRASHES_BEFORE_FAILURE, CRASHES_BEFORE_ISOLATION, Record, Submission
from engine.request import Grammar, SamplingParams

_GRAMMAR = Grammar("regex", ".*", ())
_PRIORITIES = 0, 0, -1, 1, 0, -100, 3  # in turn


class Clients:
    def __init__(self, stage: Stage, has_priorities: bool) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self.replies: list[Reply] = []
        self._priorities = _PRIORITIES if has_priorities else (0,)
        self._stems = [self._rng.choices(range(VOCAB), k=CONTEXT) for _ in range(2)]
        self._salts: dict[Reply, str] = {}
        self._sent: list[Reply] = []  # to the present router
        self._aborted: set[Reply] = set()

    def request(self) -> None:
        rng = self._rng
        self._submit(rng.choice(self._stems)[: rng.randint(0, 28)] + rng.choices(range(VOCAB), k=rng.choice((1, 1, 6))))

    def stream(self) -> Reply:
        """A request whose reply fills the context."""
        self._add(self._stems[0][: self._rng.randint(1, 12)], SamplingParams(max_new_tokens=None, seed=0))
        return self.replies[-1]

    def follow_up(self) -> None:
        """Its prompt covers pages that a reply filled."""
        earlier = self._rng.choice(self.replies[-4:]) if self.replies else None
        if not earlier or len(earlier.prompt + earlier.tokens) > CONTEXT - 8:
            return self.request()
        return self._submit(earlier.prompt + earlier.tokens + self._stems[0][: self._rng.choice((0, 5))])

    def poison(self) -> None:
        if POISON not in self._salts.values():
            self._submit(self._stems[0][:9], POISON)

    def abort(self) -> None:
        if records := list(self._cluster.fleet.records.values()):
            id = self._rng.choice(records).id
            self._aborted.update(reply for reply in self.replies if reply.id == id)
            self._stage.note(f"request {id} is aborted", "abort")
            self._cluster.fleet.abort(id)

    def resend_after(self, delay: float) -> None:
        """The router has lost their requests."""
        for reply in self._sent:
            if not reply.has_ended:
                self._stage.later(delay, partial(self._send, reply))
        self._sent = []

    def _submit(self, prompt: list[int], salt: str | None = None) -> None:
        rng = self._rng
        params = SamplingParams(
            max_new_tokens=rng.choice((0, 1, 4, 4, 12, 12, None)),
            stop_token_ids=rng.choice(((), (), (3,))),
            seed=rng.randrange(2),
            score_from=rng.randint(1, len(prompt)) if rng.random() < 0.15 else None,
            grammar=_GRAMMAR if rng.random() < 0.15 else None,
        )
        self._add(prompt, params, salt)

    def _add(self, prompt: list[int], params: SamplingParams, salt: str | None = None) -> None:
        reply = Reply(f"r{len(self.replies)}", prompt, params, CONTEXT)
        self.replies.append(reply)
        self._salts[reply] = salt or self._rng.choice(("", "", "", "tenant"))
        self._send(reply)

    def _send(self, reply: Reply) -> None:
        """After a restart of the router, it resumes from the tokens that it has."""
        router = self._cluster.router
        if not router.is_up:
            return self._clock.after(0.1, partial(self._send, reply))

        def on_refusal(error: Exception) -> None:
            require(isinstance(error, Overloaded | Unavailable), f"request {reply.id} was refused: {error}")
            self._stage.note(f"request {reply.id} is refused: {error}", type(error).__name__.lower())
            self._sent.remove(reply)
            self._clock.after(0.2, partial(self._send, reply))

        self._stage.note(f"request {reply.id} is sent", "resumed" if reply.tokens else None)
        self._sent.append(reply)
        priority = self._priorities[self.replies.index(reply) % len(self._priorities)]
        submission = Submission(
            reply.id, reply.prompt, reply.params, self._salts[reply], reply.tokens[:], priority=priority
        )
        return router.submit(submission, partial(self._on_change, reply, priority), on_refusal)

    def _check_place(self, record: Record, priority: int) -> None:
        place = place_of(record.number, priority, self._cluster.layout.settings.admission.priority_head_start)
        require(record.request.arrival == place, f"request {record.id} lost its place in the queue")
        earlier = (each for each in self._cluster.fleet.records.values() if each.number < record.number)
        if record.finish and record.tokens and any(place < each.request.arrival for each in earlier):
            self._stage.seen["overtook after a move" if record.request.attempt else "overtook"] += 1

    def _on_change(self, reply: Reply, priority: int, record: Record) -> None:
        self._check_place(record, priority)
        control, had = self._cluster.fleet.control, len(reply.tokens)
        reply.take(record, control.state.weights.version)
        is_still = control.state.paused and not control.calls
        require(not is_still or len(reply.tokens) == had, f"request {reply.id} got a token during a pause")
        if not (finish := record.finish):
            return
        self._stage.note(f"request {reply.id} ends with {finish}", f"ended: {finish.reason}")
        if finish.reason == "abort":
            require(reply in self._aborted or self._stage.aborting_calls, f"request {reply.id} was aborted by nobody")
        elif finish.reason not in ("stop", "length"):
            # Once it runs alone, a poisoned neighbour is no excuse.
            poisonings, is_poison = self._stage.poisonings, self._salts[reply] == POISON
            excuses = poisonings if is_poison else min(poisonings, CRASHES_BEFORE_ISOLATION)
            is_earned = record.request.alone and self._stage.blows + excuses >= record.crashes == CRASHES_BEFORE_FAILURE
            require(is_earned, f"request {reply.id} failed: {finish.message}")
        if len(record.versions) > 1:
            self._stage.seen["crossed an update" if record.request.attempt else "kept in place"] += 1
