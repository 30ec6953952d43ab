"""A worker serves several routers as if they were one, and outlives whatever happens to any of them."""

import json
import random
from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from baton.sim.cluster import Cluster
from baton.sim.hooks import Hooks
from baton.sim.layout import FlatCosts, Layout, RouterCosts, Workers
from baton.sim.models import VOCAB
from disagg import wire
from disagg.routing.control import Call
from disagg.routing.record import Submission
from engine.limits import Limits
from engine.request import SamplingParams
from engine.settings import Settings
from tests.checkpoints import tiny_model
from tests.disagg.routing.bench import IDENTITY, Bench, output
from tests.engines import mixed_jobs, replies_of
from tests.etcd import EtcdCluster
from tests.routers import Routers
from tests.served import assert_all_pages_come_back, assert_same_bits, body, served
from tests.simulated import expected_reply

CONTEXT, TIMEOUT = 400, 1.0
LIMITS = Limits(CONTEXT, pages=400, page_size=4, rows=4, step_tokens=64)
LONG, SHORT = SamplingParams(max_new_tokens=300), SamplingParams(max_new_tokens=2)


def cluster_of(workers=1, routers=2, limits=LIMITS, hooks=None, **settings):
    ranks = (Workers("null", workers, limits, FlatCosts(step=0.01)),)
    layout = Layout(ranks, Settings.of(worker_timeout=TIMEOUT, **settings), vocab_size=VOCAB, routers=routers)
    return Cluster(layout, checked=True, hooks=hooks or Hooks())


def prompt(seed, length=41):
    return random.Random(seed).choices(range(VOCAB), k=length)


def submit(router, id, params=SHORT, tokens=None, **fields):
    return router.fleet.submit(Submission(id, tokens or prompt(id), params, **fields))


def run(cluster, until=lambda: False, seconds=60):
    return cluster.clock.run(until, cluster.clock.now + seconds)


def assert_exact(cluster, record, tokens=None, params=LONG):
    assert run(cluster, lambda: record.finish)
    assert record.tokens == expected_reply(tokens or prompt(record.id), params, CONTEXT).tokens


def test_requests_of_one_id_on_two_routers_stay_apart():
    with cluster_of() as cluster:
        records = [submit(router, "same", LONG, prompt(index)) for index, router in enumerate(cluster.routers)]
        for index, record in enumerate(records):
            assert_exact(cluster, record, prompt(index))


def test_a_quiet_routers_requests_take_their_turn_by_age_and_priority_among_a_busy_ones():
    with cluster_of(limits=replace(LIMITS, rows=1)) as cluster:
        (busy, quiet), records, ended = cluster.routers, [], []
        for index in range(20):
            submit(busy, f"earlier{index}")
        submit(busy, "running", LONG)
        run(cluster, seconds=1.5)
        for router, id, priority in (
            (busy, "a", 0),
            (quiet, "b", 0),
            (busy, "c", 0),
            (quiet, "d", -1),
            (quiet, "e", 0),
        ):
            submission = Submission(id, prompt(id), SHORT, priority=priority)
            records.append(router.fleet.submit(submission, lambda it: it.finish and ended.append(it.id)))
            run(cluster, seconds=0.1)
        assert not ended and run(cluster, lambda: len(ended) == 5)
    assert ended == list("dabce")


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_lost_routers_requests_leave_the_worker_and_its_queue_stops_growing(fault):
    with cluster_of() as cluster:
        (lost, other), (rank,) = cluster.routers, cluster.ranks.values()
        stranded, spared = submit(lost, "stranded", LONG), submit(other, "spared", LONG)
        run(cluster, lambda: stranded.tokens)
        lost.kill() if fault == "killed" else setattr(lost, "is_frozen", True)
        run(cluster, seconds=0.5 * TIMEOUT)
        assert len(rank.engine.scheduler.seqs) == 2
        run(cluster, seconds=TIMEOUT)
        assert list(rank.engine.scheduler.seqs) == [spared.request.id]
        assert not run(cluster, lambda: len(cluster.network.backlogs[lost.address]) > 10, 30 * TIMEOUT)
        assert_exact(cluster, spared)
        assert not spared.failovers
        if fault == "frozen":
            lost.thaw()
            assert_exact(cluster, stranded)
            assert stranded.failovers == 1


def test_the_only_router_may_freeze_for_long_and_no_request_is_computed_again():
    with cluster_of(routers=1) as cluster:
        record = submit(cluster.router, "stalled", LONG)
        run(cluster, lambda: record.tokens)
        cluster.router.is_frozen = True
        run(cluster, seconds=5 * TIMEOUT)
        cluster.router.thaw()
        assert_exact(cluster, record)
        assert not record.request.attempt


def test_a_router_that_is_no_longer_listed_is_served_until_it_falls_silent():
    with cluster_of() as cluster:
        (leaving, staying), (rank,) = cluster.routers, cluster.ranks.values()
        cluster.network.routers = [staying.address]
        assert_exact(cluster, record := submit(leaving, "draining", LONG))
        assert not record.failovers
        leaving.kill()
        assert run(cluster, lambda: [each.endpoint for each in rank.worker.routers.sessions] == [staying.address])
        cluster.network.routers = [leaving.address, staying.address]
        back = cluster.replace_router(leaving)
        assert run(cluster, lambda: back.fleet.ready)


def test_each_router_sees_the_others_load():
    with cluster_of(workers=4, routers=4) as cluster:
        records = []
        for index in range(8):
            records.append(submit(cluster.routers[index % 4], str(index), LONG))
            run(cluster, seconds=0.06)
        assert set(Counter(record.worker.id for record in records).values()) == {2}


@pytest.mark.parametrize("then", ["at once", "after an update", "through a router that has just started"])
def test_a_conversation_finds_its_pages_through_another_router(then):
    with cluster_of(workers=4) as cluster:
        first, second = cluster.routers
        if then == "after an update":
            second.fleet.call(Call(second.fleet.control.update("7", "7"), print))
            assert run(cluster, lambda: not second.fleet.control.calls)
        turns = [submit(first, str(index), SamplingParams(max_new_tokens=20)) for index in range(4)]
        assert run(cluster, lambda: all(each.finish for each in turns))
        if then.endswith("started"):
            second.kill()
            second = cluster.replace_router(second)
        run(cluster, seconds=1)
        for turn in reversed(turns):
            following = submit(second, turn.id, tokens=[*turn.all_tokens(), 1])
            assert run(cluster, lambda following=following: following.finish)
            assert following.stats.cached_tokens == 60


def test_routers_that_get_new_prefixes_at_the_same_moment_agree_on_their_ranks():
    with cluster_of(workers=8, routers=3) as cluster:
        places = [
            {id: submit(router, id, tokens=prompt(id, 300)).worker.id for id in order}
            for router, order in zip(cluster.routers, ("abc", "cba", "bca"), strict=True)
        ]
    assert places[0] == places[1] == places[2] and len(set(places[0].values())) > 1


def test_a_router_hears_nothing_of_anothers_steps():
    reports = Counter()
    hooks = Hooks(tamper=lambda sender, receiver, message: reports.update([receiver]) or (0.0,))
    with cluster_of(hooks=hooks) as cluster:
        busy, idle = cluster.routers
        assert_exact(cluster, submit(busy, "long", LONG))
    assert reports[busy.address] > 300 and reports[idle.address] < 25


@pytest.mark.parametrize(("scope", "ended"), [("id", "ab"), ("all", "abc"), ("running", "abc")])
def test_an_abort_through_one_router_reaches_the_others_even_without_the_store(scope, ended):
    with cluster_of(workers=4, routers=3) as cluster:
        cluster.shared.outages += 1
        records = [
            submit(router, id, LONG, aliases=["batch"] * (id != "c"))
            for router, id in zip(cluster.routers, "abc", strict=True)
        ]
        done = []
        cluster.fleet.abort_everywhere(scope, lambda: done.append(True), "batch")
        assert run(cluster, lambda: done)
        run(cluster, seconds=0.001)
        again = submit(cluster.routers[1], "batch", LONG)  # which the copies that other ranks carry must spare
        assert "".join(record.id for record in records if record.finish) == ended
        assert_exact(cluster, again)


def test_suspects_of_two_routers_never_share_a_worker():
    together = []
    hooks = Hooks(on_step=lambda step: together.append(len(step.requests)))
    with cluster_of(hooks=hooks) as cluster:
        records = [submit(router, router.address, LONG) for router in cluster.routers]
        for record in records:
            record.crashes = 1
        cluster.kill("null-0")
        cluster.start(cluster.layout.workers[0])
        assert run(cluster, lambda: all(record.tokens for record in records))
        assert max(together) == 1 and all(record.request.attempt for record in records)
        for record in records:
            assert_exact(cluster, record)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_suspect_waits_until_other_routers_requests_have_left_every_rank_of_its_worker(ranks):
    company = []
    hooks = Hooks(on_admit=lambda rank, seq: seq.request.alone and company.append(requests_on_ranks()))

    def requests_on_ranks():
        return sum(len(rank.engine.scheduler.seqs) for rank in cluster.ranks.values())

    layout = Layout((Workers("null", 1, LIMITS, dp_size=ranks),), vocab_size=VOCAB, routers=2)
    with Cluster(layout, checked=True, hooks=hooks) as cluster:
        first, second = cluster.routers
        suspect = submit(first, "suspect", LONG)
        suspect.crashes = 1
        cluster.kill("null-0")
        assert run(cluster, lambda: not suspect.worker and not second.fleet.ready)
        cluster.start(layout.workers[0])
        assert run(cluster, lambda: len(second.fleet.membership.ready()) == ranks)
        others = [submit(second, str(index), LONG) for index in range(4)]  # they cross the claim on its way
        for record in (suspect, *others):
            assert_exact(cluster, record)
    assert company == [1]
    assert any(each.request.attempt for each in others) and not any(each.failovers for each in others)


def refuse(cluster, router, kind=wire.Refused):
    """From now on, it refuses whatever it is sent."""
    router.kill()

    def deliver(sender, *message):
        cluster.network.send(router.address, sender, kind("not wanted"))

    cluster.network.nodes[router.address] = cluster.network.nodes[router.address]._replace(deliver=deliver)


@pytest.mark.parametrize("kind", [wire.Refused, wire.Mismatch])
def test_a_worker_in_service_outlives_one_routers_refusal_but_not_every_routers(kind):
    with cluster_of() as cluster:
        refusing, other = cluster.routers
        run(cluster, seconds=2 * TIMEOUT)
        refuse(cluster, refusing, kind)
        assert_exact(cluster, record := submit(other, "spared", LONG))
        assert not record.failovers
        mended = cluster.replace_router(refusing)
        assert run(cluster, lambda: mended.fleet.ready)
        refuse(cluster, mended, kind), refuse(cluster, other, kind)
        with pytest.raises(wire.Refused, match="not wanted"):
            run(cluster)


def test_a_new_worker_goes_if_one_router_finds_that_it_differs_from_those_in_service():
    with cluster_of() as cluster:
        refuse(cluster, cluster.routers[0], wire.Refused)
        assert not run(cluster, seconds=0.5 * TIMEOUT)
    with cluster_of() as cluster, pytest.raises(wire.Mismatch):
        refuse(cluster, cluster.routers[0], wire.Mismatch)
        run(cluster, seconds=0.5 * TIMEOUT)


def test_a_router_that_first_met_a_stray_worker_comes_round_to_the_others_and_splices_no_reply():
    bench, stray = Bench(), msgspec.structs.replace(IDENTITY, dtype="float32")
    bench.join("stray", identity=stray)
    begun, waiting = bench.submit("begun"), bench.submit("waiting")
    bench.report("stray", output(begun, 3, 7))
    bench.join("a", others=wire.Others(routers=1))
    assert isinstance(bench.last(wire.Refused)[1], wire.Mismatch)
    bench.closed.add("stray")
    bench.tick()
    bench.join("unknown to the others")
    assert bench.members == []
    bench.join("a", others=wire.Others(routers=1))
    assert (bench.members, begun.finish.reason, waiting.worker.id) == (["a"], "error", "a")


@pytest.mark.slow
def test_four_routers_carry_more_than_three_and_a_half_times_ones_requests_and_reuse_as_much():
    def conversations(routers):
        workers = Workers("null", 32, replace(LIMITS, rows=64, pages=4000, step_tokens=512), FlatCosts(step=0.004))
        layout = Layout((workers,), router=RouterCosts(2e-3, 4e-6, 1e-7, 1.5e-5, 0, 4.5e-4), routers=routers)
        rng, ended = random.Random(0), []

        def send(history, turns):
            def on_change(record):
                if record.finish:
                    ended.append(record)
                    if turns > 1:
                        send(record.all_tokens(), turns - 1)

            tokens = history + rng.choices(range(1000), k=30)
            submission = Submission(str(rng.random()), tokens, SamplingParams(max_new_tokens=8))
            rng.choice(cluster.routers).submit(submission, on_change, pytest.fail)

        with Cluster(layout) as cluster:
            for _ in range(48 * routers):
                send([1] * 60, 8)
            began = cluster.clock.now
            assert run(cluster, lambda: len(ended) == 8 * 48 * routers)
            cached, total = (sum(map(size, ended)) for size in (_cached, _prompt_length))
            return len(ended) / (cluster.clock.now - began), cached / total

    (one, reuse_of_one), (four, reuse_of_four) = conversations(1), conversations(4)
    assert four > 3.5 * one and reuse_of_four > reuse_of_one - 0.05 > 0.6


def _cached(record):
    return record.stats.cached_tokens


def _prompt_length(record):
    return record.request.prompt_length


@pytest.mark.slow
def test_real_routers_share_workers_and_one_dies_with_no_reply_changed(tmp_path):
    model = tiny_model(tmp_path, max_position_embeddings=1024)
    jobs, long = mixed_jobs(count=4), [([1, 2, index], SamplingParams(1000, seed=index)) for index in range(2)]
    history = [(random.Random(seed).choices(range(256), k=200), SamplingParams(1)) for seed in range(4)]
    with EtcdCluster() as etcd, Routers(model, f"{etcd.url}?lease=4", 2, "--incremental-streaming-output") as fleet:
        for _ in range(2):
            fleet.start_worker("--worker-timeout", 4, "--max-total-tokens", 16384)
        expected, (lost_reply, spared_reply) = replies_of(model, jobs), replies_of(model, long, max_total_tokens=8192)
        fleet.wait_for("ready", "ready")
        doomed, other = fleet.routers
        for router in fleet.routers:
            assert_same_bits(served(router, jobs), expected)

        served(doomed, history)
        other.wait_until(lambda: _pages(other) == _pages(doomed))
        assert [info["cached_tokens"] for info in served(other, history[::-1], at_once=False)] == [192] * 4

        with _stream(other, long[1]) as spared, _stream(doomed, long[0]) as lost:
            had = [next(lost_events := _events(lost))]
            assert other.post("/pause_generation", {"mode": "in_place"}).status_code == 200  # so neither ends yet
            fleet.kill_router(0)
            lost_events.close()
            dropped = f"{fleet.endpoints[0]} is silent; dropping its 1 requests"
            other.wait_until(lambda: any(dropped in worker.log() for worker in fleet.workers))
            assert other.post("/continue_generation", {}).status_code == 200
            infos = list(_events(spared))
        assert _rows(infos) == [[each.logprob, each.id] for each in spared_reply.tokens]
        assert infos[-1]["num_failovers"] == 0
        rest = other.generate(**body(*long[0]), resume_ids=[id for _, id in _rows(had)])["meta_info"]
        assert _rows([*had, rest]) == [[each.logprob, each.id] for each in lost_reply.tokens]
        assert_all_pages_come_back(other)

        fleet.start_router(0)
        fleet.wait_for("ready", "ready")
        assert_same_bits(served(fleet.routers[0], jobs), expected)


def _pages(router):
    return {each["id"]: each["pages_cached"] for each in router.workers()}


def _stream(router, job):
    return router.http.stream("POST", router.url + "/generate", json=body(*job) | {"stream": True})


def _events(response):
    """By bytes, since a random model's text has what `iter_lines` takes for the end of a line."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (json.loads(line[6:])["meta_info"] for line in lines if line.startswith(b"data: {"))


def _rows(infos):
    return [row[:2] for info in infos for row in info["output_token_logprobs"]]
