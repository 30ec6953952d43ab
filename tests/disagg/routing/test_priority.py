"""Priority orders every queue, and keeps nobody waiting for more than a known number of later requests."""

import random
from dataclasses import replace

import pytest

from baton.sim.cluster import Cluster
from baton.sim.layout import FlatCosts, Layout, Workers
from baton.sim.models import VOCAB
from disagg import wire
from disagg.routing.priority import place_of
from disagg.routing.record import Submission
from engine.limits import Limits
from engine.request import SamplingParams
from engine.settings import Settings
from tests.disagg.routing.bench import PARAMS, Bench, output
from tests.simulated import expected_reply

LIMITS = Limits(context_length=64, pages=64, page_size=4, rows=1, step_tokens=64)
ONE_ROW = Workers("null", 1, LIMITS, FlatCosts(step=0.1))
# Decode has a row for everyone, so only the prefill worker has a queue.
SLOW_PREFILL = replace(ONE_ROW, role="prefill"), Workers("decode", 1, replace(LIMITS, rows=8), FlatCosts(step=0.001))
SHORT = SamplingParams(max_new_tokens=2)


class Clients:
    def __init__(self, cluster):
        self.cluster, self.ended, self.on_end, self._rng = cluster, [], lambda: None, random.Random(0)

    def send(self, id, priority, params=SHORT):
        prompt = self._rng.choices(range(VOCAB), k=13)

        def on_change(record):
            if record.finish:
                assert record.tokens == expected_reply(prompt, params, LIMITS.context_length).tokens
                self.ended.append(record)
                self.on_end()

        self.cluster.router.submit(Submission(id, prompt, params, priority=priority), on_change, pytest.fail)

    def run(self, until):
        assert self.cluster.clock.run(until, self.cluster.clock.now + 600)
        return [record.id for record in self.ended]


def cluster_of(*workers, **settings):
    return Cluster(Layout(workers, Settings.of(local_prefill_tokens=0, **settings), vocab_size=VOCAB), checked=True)


@pytest.mark.parametrize("workers", [(ONE_ROW,), SLOW_PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize(("head_start", "order"), [(4096, "fdcebag"), (0, "abcdefg")])
def test_a_workers_queue_is_served_by_priority_and_then_by_arrival(workers, head_start, order):
    with cluster_of(*workers, priority_head_start=head_start) as cluster:
        clients = Clients(cluster)
        clients.send("running", -(2**63))
        cluster.clock.run(deadline=cluster.clock.now + 0.05)
        for id, priority in zip("abcdefg", (10, 1, 0, -1, 0, -2, 2**63 - 1), strict=True):
            clients.send(id, priority)
        assert clients.run(lambda: len(clients.ended) == 8) == ["running", *order]
        assert bool(cluster.counters().get("kv_transfer_bytes")) == (len(workers) == 2)


@pytest.mark.parametrize(("patient", "urgent", "head_starts"), [(1, 0, 1), (0, -3, 2), (2**63 - 1, -(2**63), 126)])
def test_an_endless_flood_overtakes_a_request_only_so_often(patient, urgent, head_starts):
    bound = 3 * head_starts
    with cluster_of(ONE_ROW, priority_head_start=3) as cluster:
        clients = Clients(cluster)
        for index in range(4):
            clients.send(f"earlier{index}", urgent)
        clients.send("patient", patient)
        clients.on_end = lambda: clients.send(f"urgent{len(clients.ended)}", urgent)
        order = clients.run(lambda: clients.ended and clients.ended[-1].id == "patient")
    assert sum(id.startswith("urgent") for id in order) == bound - 1  # it wins the tie with the next by its id


def test_an_urgent_request_takes_the_pages_of_a_running_one_and_neither_reply_changes():
    with cluster_of(replace(ONE_ROW, limits=replace(LIMITS, pages=16, rows=2))) as cluster:
        clients = Clients(cluster)
        clients.send("early", 0, SamplingParams(50))
        cluster.clock.run(deadline=cluster.clock.now + 2)
        clients.send("urgent", -1, SamplingParams(50))
        assert clients.run(lambda: len(clients.ended) == 2) == ["urgent", "early"]
    assert [bool(record.stats.retractions) for record in clients.ended] == [False, True]


def submit(bench, **priorities):
    return [bench.fleet.submit(Submission(id, [1, 2], PARAMS, priority=each)) for id, each in priorities.items()]


def sent_to(bench, worker):
    return [each.request for to, each in bench.sent if to == worker and isinstance(each, wire.Submit)]


def test_requests_keep_their_places_and_leave_the_router_in_that_order_after_a_failover():
    bench = Bench("a")
    late, _, _ = submit(bench, late=1, usual=0, urgent=-1)
    bench.report("a", output(late, 2, 7))
    bench.closed.add("a")
    bench.tick()
    bench.join("b")
    before, after = ([(each.id, each.arrival) for each in sent_to(bench, worker)] for worker in "ab")
    assert after == before[::-1] and len(after) == 3 and late.failovers == 1


def test_a_pause_tells_who_came_before_it_whatever_their_priority():
    bench = Bench("a")
    [before] = submit(bench, before=5)
    bench.call(bench.fleet.control.pause("in_place"))
    bench.follow("a")
    [during] = submit(bench, during=-5)
    bench.fleet.abort_running()
    assert before.finish and not during.finish


def test_each_priority_that_clients_commonly_write_has_a_place_of_its_own():
    places = [place_of(0, priority, 4096) for priority in range(-1000, 1001)]
    assert places == sorted(set(places)) and places[999:1002] == [-4096, 0, 4096]
