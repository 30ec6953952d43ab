"""Whole links on the simulator's network, with engines that are stepped by hand."""

import random
from collections import Counter

import pytest

from baton.sim.clock import Clock
from baton.sim.faults.stage import with_rolling_pages
from baton.sim.hooks import NO_HOOKS
from baton.sim.layout import Link
from baton.sim.models import VOCAB
from baton.sim.network import Network, Sockets
from disagg.transfer.links import SocketLinks
from engine.limits import Limits
from engine.request import Request, SamplingParams
from engine.settings import FleetSettings
from tests.engines import Reply
from tests.simulated import expected_reply, simulated_engine

CONTEXT, TICK = 60, 0.05
LIMITS = Limits(CONTEXT, pages=40, page_size=4, rows=8, step_tokens=8)


class Ranks:
    def __init__(self, roles, limits=LIMITS, seed=0):
        self.clock, self.engines, self.links, self.replies, self.expected = Clock(), {}, {}, {}, {}
        network = Network(self.clock, 1.0, NO_HOOKS)
        for name, role in roles.items():
            sockets = Sockets(network, name, lambda: None)
            network.join(name, Link(), sockets.deliver)
            engine = self.engines[name] = simulated_engine(limits, seed)
            settings = FleetSettings(disaggregation_mode=role, local_prefill_tokens=0)
            self.links[name] = SocketLinks(settings, sockets, sockets.listen(), engine.scheduler, engine, VOCAB)
        self.beat()

    def beat(self):
        listed = {name: links.backlog for name, links in self.links.items() if links.role == "prefill"}
        for links in self.links.values():
            links.follow(listed, self.clock.now)

    def submit(self, name, prompt):
        id, params = str(len(self.replies)), SamplingParams(6)
        self.replies[id], self.expected[id] = Reply(), expected_reply(prompt, params, CONTEXT)
        self.engines[name].scheduler.add(Request(id, prompt, len(prompt), params, len(self.replies)))

    def tick(self, during_step=lambda name: None):
        self.clock.run(deadline=self.clock.now + TICK)
        for name, engine in self.engines.items():
            self.links[name].receive(self.clock.now)
            self.links[name].advance(self.clock.now, between_steps=True)
            engine.loop.step(lambda name=name: during_step(name))
            for output in engine.scheduler.take_outputs():
                self.replies[output.id].take(output)

    def drain(self):
        for _ in range(2000):
            if not any(engine.scheduler.seqs for engine in self.engines.values()):
                break
            self.beat()
            self.tick()
        assert self.replies == self.expected
        assert not any(pool.in_use for engine in self.engines.values() for pool in engine.scheduler.cache.pools)

    def computed(self, name):
        return self.engines[name].scheduler.counters["prefill_tokens"]


def test_two_ranks_swap_roles_and_pages_flow_the_other_way():
    ranks = Ranks({"a": "prefill", "b": "decode"})
    ranks.submit("b", [1] * 41)
    ranks.drain()
    assert (ranks.computed("a"), ranks.computed("b")) == (40, 1)
    ranks.links["a"].set_role("decode", ranks.clock.now)
    ranks.links["b"].set_role("prefill", ranks.clock.now)
    ranks.submit("a", [2] * 41)
    ranks.drain()
    assert (ranks.computed("a"), ranks.computed("b")) == (41, 41)


@pytest.mark.parametrize(("name", "role"), [("a", "decode"), ("a", "null"), ("b", "prefill"), ("b", "null")])
def test_a_change_of_role_in_a_transfer_leaves_neither_end_waiting_for_a_timeout(name, role):
    ranks = Ranks({"a": "prefill", "b": "decode"})
    ranks.submit("b", [1] * 57)
    for _ in range(6):
        ranks.tick()
    assert 0 < ranks.links["a"].backlog < 14 and ranks.links["b"].counters["kv_transfer_bytes"]
    ranks.links[name].set_role(role, ranks.clock.now)
    ranks.drain()
    assert ranks.computed("b") > 1 and ranks.clock.now < FleetSettings().worker_timeout


@pytest.mark.parametrize("kind", [None, "window", "recurrent"])
def test_roles_that_change_at_any_moment_lose_no_request_and_leak_no_page(kind):
    totals = Counter()
    for seed in range(8):
        rng = random.Random(seed)
        limits = with_rolling_pages(LIMITS, kind, 7, rng) if kind else LIMITS
        ranks = Ranks({"a": "prefill", "b": "decode", "c": "decode"}, limits, seed)
        stem = rng.choices(range(VOCAB), k=40)

        def change(name, rng=rng, ranks=ranks):
            if rng.random() < 0.08:
                ranks.links[name].set_role(rng.choice(("prefill", "decode", "decode", "null")), ranks.clock.now)

        for _ in range(20):
            ranks.submit(rng.choice("abc"), stem[: rng.randint(0, 40)] + rng.choices(range(VOCAB), k=12))
            for _ in range(4):
                ranks.tick(change)
            ranks.beat()
        ranks.drain()
        totals += sum((links.counters for links in ranks.links.values()), Counter())
    assert totals["remote_prefill_tokens"] > 100
