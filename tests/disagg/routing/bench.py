"""The router's decisions on their own, with workers whose every message is written by the test."""

from itertools import count

from msgspec.structs import replace

from baton.sim.router import MemoryStore
from disagg import wire
from disagg.routing.control import Call
from disagg.routing.fleet import Fleet
from disagg.routing.membership import Membership
from disagg.routing.record import Submission
from disagg.routing.relay import WeightRelay
from disagg.weights.store import WeightStore
from engine.identity import Identity
from engine.request import RequestOutput, SamplingParams, Token
from engine.settings import Settings

IDENTITY = Identity(2, "cpu", "bfloat16", 16, "model", "none", "llguidance 1", "weights-a")
PARAMS = SamplingParams(max_new_tokens=10)


class Bench:
    def __init__(self, *workers, store=None, **settings):
        self.sent, self.closed, self.now = [], set(), 0.0
        self.sessions, self.applied = {}, {}
        self.store = store or MemoryStore()
        settings = Settings.of(**settings)
        membership = Membership("words", settings.model.context_length, settings.fleet.worker_timeout)
        self.fleet = Fleet(settings.admission, membership, self._send, self.store, count(1).__next__)
        self._relay = WeightRelay(WeightStore("/no/such/folder"), self.fleet.membership, self._send, 1.0, ())
        for worker in workers:
            self.join(worker)

    def _send(self, worker, message):
        self.sent.append((worker, message))
        return worker not in self.closed

    def hear(self, id, message):
        if about_weights := self.fleet.receive(id, wire.encode(message), self.now):
            self._relay.receive(id, about_weights, self.now)

    def join(
        self, id, role="decode", session=1, identity=IDENTITY, context=100, endpoint=None, tokenizer="words",
        worker=None, applied=None, voters=1, others=None, takes_adapters=True,
    ):  # fmt: skip
        """Without `applied`, it is already in the fleet's state."""
        self.sessions[id], self.applied[id] = session, applied or self._matching()
        info, stats = wire.RankInfo(worker or id, 1, role, 0, (1,), voters), wire.Stats(pages_total=100)
        hello = wire.Register(session, info, identity, tokenizer, 50, context, stats, endpoint, {}, self.applied[id])
        self.hear(id, replace(hello, others=others, takes_adapters=takes_adapters))

    def report(self, id, *outputs, progress=None, **stats):
        stats = wire.Stats(pages_total=100, **stats)
        self.hear(id, wire.Report(self.sessions[id], stats, progress, list(outputs), self.applied[id]))

    def follow(self, *workers, prepared=None):
        """They enter the state that the router wants now."""
        for id in workers:
            self.applied[id] = self._matching(prepared)
            self.report(id)

    def call(self, steps, overtakes=False):
        """Gives a list that gets the call's error, or None, when it returns."""
        outcome = []
        self.fleet.call(Call(steps, outcome.append, overtakes))
        return outcome

    def submit(self, id="r", params=PARAMS, prompt=(1, 2, 3), salt=""):
        return self.fleet.submit(Submission(id, list(prompt), params, salt))

    def tick(self, seconds=0.25):
        self.now += seconds
        self.fleet.tick(self.now)

    def last(self, kind):
        return [(worker, message) for worker, message in self.sent if isinstance(message, kind)][-1]

    @property
    def members(self):
        return list(self.fleet.membership.members)

    def _matching(self, prepared=None):
        state = self.fleet.control.state
        return wire.AppliedState(state.serial, state.weights, prepared)


def output(record, start, *ids, finish=None):
    return RequestOutput(
        record.request.id, record.request.attempt, start, [Token(id, -1.0) for id in ids], finish=finish
    )


def ids(record):
    return [token.id for token in record.tokens]
