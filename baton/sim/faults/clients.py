"""Requests that share prefixes, clients that go on through another router, and the checks on how each ends."""

from dataclasses import dataclass
from functools import partial
from math import inf
from random import Random

from msgspec.structs import replace

from baton.sim.faults.reply import Reply
from baton.sim.faults.rules import require
from baton.sim.faults.stage import CONTEXT, POISON, Stage
from baton.sim.models import VOCAB
from baton.sim.router import SimulatedRouter
from disagg.routing.fleet import Overloaded, Unavailable
from disagg.routing.priority import place_of
from disagg.routing.record import CRASHES_BEFORE_FAILURE, CRASHES_BEFORE_ISOLATION, Record, Submission
from engine.request import Finish, Grammar, SamplingParams

_GRAMMAR = Grammar("regex", ".*", ())
_PRIORITIES = 0, 0, -1, 1, 0, -100, 3  # in turn
_ABORT_SECONDS = 0.05  # from when a rank has passed one on, until every router has taken it


@dataclass(eq=False)
class _Connection:
    router: SimulatedRouter
    priority: int
    aborts: int  # the count in that router's state
    last_token: tuple[int, str] | None = None  # its attempt and its version


class Clients:
    def __init__(self, stage: Stage, has_priorities: bool) -> None:
        self._stage, self._cluster, self._clock, self._rng = stage, stage.cluster, stage.cluster.clock, stage.rng
        self.replies: list[Reply] = []
        self._priorities = _PRIORITIES if has_priorities else (0,)
        self._stems = [self._rng.choices(range(VOCAB), k=CONTEXT) for _ in range(2)]
        self._adapter_rng = Random(f"{stage.cluster.layout.seed}/adapters of requests")
        self._salts: dict[Reply, str] = {}
        self._connections: dict[Reply, _Connection] = {}
        self._aborted: dict[Reply, float] = {}  # and when the router said that it was done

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

    def abort(self, chosen: Reply | None = None) -> None:
        """Through any router."""
        admitted = [reply for reply, connection in self._connections.items() if _record(reply, connection)]
        if admitted and (router := self._stage.router()):
            reply = chosen if chosen in admitted else self._rng.choice(admitted)
            kind = "abort" if router is self._connections[reply].router else "abort through another router"
            self._stage.note(f"request {reply.id} is aborted through {router.address}", kind)
            self._aborted[reply] = inf
            router.fleet.abort(reply.id, lambda: self._aborted.update({reply: self._clock.now}))

    def leave(self, router: SimulatedRouter, delay: float) -> None:
        """Its clients hang up, and later say to any router how far they got."""
        for reply, connection in list(self._connections.items()):
            if connection.router is router:
                del self._connections[reply]
                router.do(partial(_hang_up, reply, connection))
                self._stage.later(delay, partial(self._send, reply, router))

    def reconnect(self) -> None:
        if router := self._stage.router():
            self._stage.blows += 1  # an abort on its way may miss them
            self.leave(router, 0.0)

    def _submit(self, prompt: list[int], salt: str | None = None) -> None:
        rng, number = self._rng, len(self.replies)
        params = SamplingParams(
            max_new_tokens=rng.choice((0, 1, 4, 4, 12, 12, None)),
            stop_token_ids=rng.choice(((), (), (3,))),
            seed=rng.randrange(2),
            score_from=rng.randint(1, len(prompt)) if rng.random() < 0.15 else None,
            grammar=_GRAMMAR if rng.random() < 0.15 else None,
            experts_from=(0, len(prompt) // 2, 0, len(prompt))[number // 3 % 4] if number % 3 == 1 else None,
        )
        self._add(prompt, params, salt)

    def _add(self, prompt: list[int], params: SamplingParams, salt: str | None = None) -> None:
        if adapters := self._cluster.fleet.control.state.adapters:
            params = replace(params, adapter=self._adapter_rng.choice(["", *adapters.values()]))
        reply = Reply(f"r{len(self.replies)}", prompt, params, CONTEXT)
        self.replies.append(reply)
        self._salts[reply] = salt or self._rng.choice(("", "", "", "tenant"))
        self._send(reply)

    def _send(self, reply: Reply, last: SimulatedRouter | None = None) -> None:
        """It resumes from the tokens that it has."""
        if not (router := self._stage.router()):
            return self._clock.after(0.1, partial(self._send, reply, last))

        if reply.params.adapter and reply.params.adapter not in router.fleet.control.state.adapters.values():
            reply.has_ended = True
            return self._stage.note(f"request {reply.id} is refused: its adapter has gone", "adapter gone")

        def on_refusal(error: Exception) -> None:
            require(isinstance(error, Overloaded | Unavailable), f"request {reply.id} was refused: {error}")
            self._stage.note(f"request {reply.id} is refused: {error}", type(error).__name__.lower())
            if self._connections.get(reply) is connection:
                del self._connections[reply]
                self._clock.after(0.2, partial(self._send, reply, last))

        kind = "resumed on another router" if last and last.address != router.address else "resumed"
        self._stage.note(f"request {reply.id} is sent to {router.address}", kind if reply.tokens else None)
        priority = self._priorities[self.replies.index(reply) % len(self._priorities)]
        connection = self._connections[reply] = _Connection(router, priority, router.fleet.control.state.aborts)
        submission = Submission(
            reply.id, reply.prompt, reply.params, self._salts[reply], reply.tokens[:], priority=priority
        )
        return router.submit(submission, partial(self._on_change, reply, connection), on_refusal)

    def _check_place(self, record: Record, connection: _Connection) -> None:
        head_start = self._cluster.layout.settings.admission.priority_head_start
        place = place_of(record.number, connection.priority, head_start)
        require(record.request.arrival == place, f"request {record.id} lost its place in the queue")
        earlier = (each for each in connection.router.fleet.records.values() if each.number < record.number)
        if record.finish and record.tokens and any(place < each.request.arrival for each in earlier):
            self._stage.seen["overtook after a move" if record.request.attempt else "overtook"] += 1

    def _check_token(self, record: Record, connection: _Connection) -> None:
        fleet, adapter = connection.router.fleet, record.request.params.adapter
        if adapter and not record.finish:
            require(adapter in fleet.adapters_in_use, f"the adapter of request {record.id} was let go")
            if adapter not in fleet.control.state.adapters.values():
                self._stage.seen["outlived its adapter" + " and moved" * bool(record.request.attempt)] += 1
        rules, attempt, version = self._stage.rules, record.request.attempt, record.versions[-1][0]
        require(not rules.is_still(connection.router), f"request {record.id} got a token during a pause")
        if connection.last_token and connection.last_token[0] == attempt and connection.last_token[1] != version:
            require(rules.came_in_a_pause[version], f"request {record.id} went on over the KV of other weights")
        connection.last_token = attempt, version

    def _on_change(self, reply: Reply, connection: _Connection, record: Record) -> None:
        if self._connections.get(reply) is not connection:
            return
        self._check_place(record, connection)
        had = len(reply.tokens)
        reply.take(record)
        if len(reply.tokens) > had:
            self._check_token(record, connection)
        if record.finish:
            del self._connections[reply]
            self._check_end(reply, connection, record, record.finish)

    def _check_end(self, reply: Reply, connection: _Connection, record: Record, finish: Finish) -> None:
        stage = self._stage
        stage.note(f"request {reply.id} ends with {finish}", f"ended: {finish.reason}")
        if finish.reason == "abort":
            is_due = stage.has_aborted and connection.router.fleet.control.state.aborts != connection.aborts
            require(reply in self._aborted or is_due, f"request {reply.id} was aborted by nobody")
        elif finish.reason in ("stop", "length"):
            is_late = self._clock.now > self._aborted.get(reply, inf) + _ABORT_SECONDS
            require(stage.blows or stage.poisonings or not is_late, f"request {reply.id} outlived its abort")
        else:
            # Once it runs alone, a poisoned neighbour is no excuse.
            poisonings, is_poison = stage.poisonings, self._salts[reply] == POISON
            excuses = poisonings if is_poison else min(poisonings, CRASHES_BEFORE_ISOLATION)
            is_earned = record.request.alone and stage.blows + excuses >= record.crashes == CRASHES_BEFORE_FAILURE
            require(is_earned, f"request {reply.id} failed: {finish.message}")
        if record.experts:
            events = {
                "of cached pages": record.stats.cached_tokens > (reply.params.experts_from or 0),
                "after a retraction": record.stats.retractions,
                "after a failover": record.failovers,
                "across an update": len(record.versions) > 1,
            }
            stage.seen.update(f"experts {event}" for event, happened in events.items() if happened)
        if len(record.versions) > 1:
            stage.seen["crossed an update" if record.request.attempt else "kept in place"] += 1


def _record(reply: Reply, connection: _Connection) -> Record | None:
    return next((each for each in connection.router.fleet.records.values() if each.id == reply.id), None)


def _hang_up(reply: Reply, connection: _Connection) -> None:
    if record := _record(reply, connection):
        connection.router.fleet.close(record)
