"""The simulator takes the times that its costs imply, and does the work that its requests imply."""

import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from baton.sim.cluster import Cluster
from baton.sim.hooks import Hooks
from baton.sim.layout import FlatCosts, Layout, Link, RouterCosts, Workers
from baton.sim.models import VOCAB
from disagg import wire
from disagg.routing.control import Call
from disagg.routing.record import Submission
from engine.limits import Limits
from engine.request import SamplingParams
from engine.settings import Settings
from tests.simulated import expected_reply

LIMITS = Limits(context_length=1024, pages=1024, page_size=16, rows=8, step_tokens=256)
INSTANT = Link(latency=0.0, bandwidth=1e18)
ONE = Workers("null", 1, LIMITS, FlatCosts(step=0.1), link=INSTANT)


def drafting(drafts, acceptance=1.0, adapts=False, costs=ONE.costs):
    settings = Settings.of(speculative_algorithm="NGRAM", speculative_num_steps=None if adapts else drafts)
    workers = replace(ONE, limits=replace(LIMITS, drafts=drafts), costs=costs)
    return Layout((workers,), settings, acceptance=acceptance, vocab_size=VOCAB)


def prompt(token, length=4):
    return [token] * length


def serve(cluster, prompts, new_tokens):
    """Send them all at once. Gives each one's record, and the time since then and the size of each of its outputs."""
    began, records, outputs = cluster.clock.now, {}, {id: [] for id in prompts}

    def on_change(record):
        records[record.id] = record
        if fresh := len(record.tokens) - sum(size for _, size in outputs[record.id]):
            outputs[record.id].append((cluster.clock.now - began, fresh))

    for id, tokens in prompts.items():
        cluster.router.submit(Submission(id, tokens, SamplingParams(new_tokens)), on_change, pytest.fail)
    assert cluster.clock.run(lambda: sum(bool(each.finish) for each in records.values()) == len(prompts), began + 600)
    return records, outputs


def times(layout, prompts, new_tokens):
    with Cluster(layout) as cluster:
        return {id: [time for time, _ in each] for id, each in serve(cluster, prompts, new_tokens)[1].items()}


def test_three_outputs_of_three_keep_their_order_and_the_step_lists_each_request_once_and_sorted():
    steps, prompts = [], {"c": prompt(1), "a": prompt(2), "b": prompt(3)}
    with Cluster(drafting(2), checked=True, hooks=Hooks(steps.append)) as cluster:
        records, outputs = serve(cluster, prompts, new_tokens=10)
    together = [step for step in steps if step.batch.lengths == [3, 3, 3]]
    assert len(together) >= 2 and all(step.requests == ["a#1.0", "b#2.0", "c#0.0"] for step in together)
    for id, tokens in prompts.items():
        assert [size for _, size in outputs[id]] == [1, 3, 3, 3]
        assert records[id].tokens == expected_reply(tokens, SamplingParams(10), LIMITS.context_length).tokens


def calls_made(layout, requests, new_tokens):
    """Of Python functions, with the steps and the requests that those listed."""
    counts = Counter()

    def count_call(frame, event, argument):
        counts["calls"] += event == "call" and frame.f_code.co_filename != __file__

    with Cluster(layout, hooks=Hooks(lambda step: counts.update(steps=1, listed=len(step.requests)))) as cluster:
        sys.setprofile(count_call)
        try:
            serve(cluster, {str(index): [index % VOCAB, index // VOCAB] for index in range(requests)}, new_tokens)
        finally:
            sys.setprofile(None)
    return counts


def test_the_cost_of_a_replay_follows_steps_and_requests_and_not_tokens():
    def layout(drafts):
        large_pages = replace(LIMITS, drafts=drafts, page_size=512)
        return replace(drafting(drafts), workers=(replace(ONE, limits=large_pages, costs=FlatCosts(1e-4)),))

    few, many = calls_made(layout(1), 8, 1 + 2 * 30), calls_made(layout(15), 8, 1 + 16 * 30)
    assert (many["steps"], many["listed"]) == (few["steps"], few["listed"])
    assert many["calls"] < 1.05 * few["calls"]
    assert 8 * few["calls"] < calls_made(layout(1), 80, 1 + 2 * 30)["calls"] < 10.5 * few["calls"]


@pytest.mark.parametrize(
    ("overlaps", "shares_core", "period"), [(True, False, 0.1), (False, False, 0.13), (True, True, 0.13)]
)
def test_overlap_hides_the_host_unless_it_shares_the_core(overlaps, shares_core, period):
    workers = replace(ONE, costs=FlatCosts(step=0.1, turn=0.03), shares_core=shares_core)
    moments = times(Layout((workers,), Settings.of(disable_overlap_schedule=not overlaps)), {"a": prompt(1)}, 12)["a"]
    assert moments[9] - moments[1] == pytest.approx(8 * period)


def test_a_prompt_costs_its_chunks_and_a_cached_one_only_its_tail():
    with Cluster(Layout((replace(ONE, costs=FlatCosts(step=0.1, token=0.001)),))) as cluster:
        (cold, _), (warm, _) = (serve(cluster, {id: prompt(1, 600)}, 1)[1][id][0] for id in "ab")
        assert (cold, warm) == pytest.approx((3 * 0.1 + 0.6, 0.1 + 0.008))
        assert [rank.host.group.spent for rank in cluster.ranks.values()] == pytest.approx([cold + warm])


def test_a_small_pool_retracts_and_takes_longer():
    prompts = {id: prompt(index) for index, id in enumerate("abc")}
    with Cluster(Layout((replace(ONE, limits=replace(LIMITS, context_length=128, pages=8)),))) as cluster:
        records, outputs = serve(cluster, prompts, 100)
    assert (records["a"].stats.retractions, records["c"].stats.retractions > 0) == (0, True)
    assert outputs["c"][-1][0] > 1.5 * times(Layout((ONE,)), prompts, 100)["c"][-1]


@pytest.mark.parametrize("dp_attention", [False, True])
def test_ranks_that_share_the_mlp_wait_for_the_slowest(dp_attention):
    workers = replace(ONE, costs=FlatCosts(step=0.1, token=0.01), dp_size=2, dp_attention=dp_attention)
    short = times(Layout((workers,)), {"short": prompt(1), "long": prompt(2, 200)}, 4)["short"]
    assert short[-1] == pytest.approx(0.14 + 3 * 0.11 + (1.99 if dp_attention else 0), abs=0.031)


@pytest.mark.parametrize(("prefills", "decodes"), [(1, 2), (2, 1)])
def test_pages_queue_for_a_link_at_either_end(prefills, decodes):
    slow = replace(ONE, costs=FlatCosts(step=1e-4), link=Link(0.0, 10 << 20))
    layout = Layout((replace(slow, role="prefill", count=prefills), replace(slow, role="decode", count=decodes)))
    with Cluster(layout) as cluster:
        outputs = serve(cluster, {id: prompt(index, 161) for index, id in enumerate("ab")}, 1)[1]
        assert max(each[0][0] for each in outputs.values()) == pytest.approx(2.0, abs=0.01)  # 20 pages of 1 MiB
        assert cluster.counters()["kv_transfer_bytes"] == 20 << 20
        for rank in cluster.ranks.values():
            link, ranks = (rank.node.outward, prefills) if rank.info.role == "prefill" else (rank.node.inward, decodes)
            assert link.spent == pytest.approx(2.0 / ranks, abs=0.01)


def test_a_router_that_cannot_keep_up_sets_the_pace():
    prompts = {str(index): prompt(index) for index in range(8)}
    with Cluster(Layout((replace(ONE, costs=FlatCosts(1e-4)),), router=RouterCosts(0, 0, 0, 0, 0, 0.01))) as cluster:
        work = 8 * 21 * 0.01  # a request has an output without tokens, and then one for each token
        assert max(each[-1][0] for each in serve(cluster, prompts, 20)[1].values()) == pytest.approx(work, abs=0.01)
        assert cluster.router.thread.spent == pytest.approx(work)


def test_drafts_are_accepted_at_the_given_rate():
    with Cluster(drafting(1, acceptance=0.3)) as cluster:
        stats = serve(cluster, {"a": prompt(1)}, 1000)[0]["a"].stats
    assert stats.accepted_tokens / stats.drafted_tokens == pytest.approx(0.3, abs=0.05)


@dataclass(frozen=True)
class DearDrafts(FlatCosts):
    def draft(self, batch):
        return 2 * self.step * batch.draft_steps


@pytest.mark.parametrize(("costs", "usual"), [(FlatCosts(), 3), (DearDrafts(), 0)])
def test_the_real_policy_finds_the_draft_length_that_the_costs_favour(costs, usual):
    lengths = Counter()
    with Cluster(
        drafting(3, acceptance=0.9, adapts=True, costs=costs),
        hooks=Hooks(lambda step: lengths.update([step.batch.draft_steps])),
    ) as cluster:
        serve(cluster, {"a": prompt(1)}, 400)
    assert len(lengths) > 1 and lengths[usual] > 0.8 * lengths.total()


def test_an_idle_fleet_sends_only_heartbeats_and_takes_no_step():
    sent = Counter()
    hooks = Hooks(tamper=lambda sender, receiver, message: sent.update([type(message).__name__]) or (0.0,))
    with Cluster(
        Layout((replace(ONE, role="prefill", count=4), replace(ONE, role="decode", count=4))), hooks=hooks
    ) as cluster:
        cluster.clock.run(deadline=1.1)
        sent.clear()
        cluster.clock.run(deadline=21.1)
        assert len(cluster.fleet.membership.ready()) == 8
        assert not any(rank.host.group.spent or rank.host.busy for rank in cluster.ranks.values())
    assert sent.keys() == {"Heartbeat", "Report"} and sent["Report"] <= sent["Heartbeat"] == 8 * 4 * 20


def test_it_loads_neither_torch_nor_zmq():
    code = "import sys; from baton.sim.faults.trial import Trial; Trial(0).run(); "
    code += "print({'torch', 'zmq'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "set()\n"


def test_an_old_heartbeat_that_comes_again_is_not_obeyed():
    def repeat_the_pause(sender, receiver, message):
        return (0.0, 0.5) if isinstance(message, wire.Heartbeat) and message.state.paused else (0.0,)

    with Cluster(Layout((replace(ONE, link=Link(latency=0.01)),)), hooks=Hooks(tamper=repeat_the_pause)) as cluster:
        control, scheduler = cluster.fleet.control, cluster.ranks["null-0.0"].engine.scheduler
        cluster.fleet.call(Call(control.pause("in_place"), print)), cluster.fleet.call(Call(control.resume(), print))
        assert cluster.clock.run(lambda: not control.calls, deadline=0.4)
        assert not cluster.clock.run(lambda: scheduler.paused, deadline=2.0)
        assert cluster.fleet.membership.ready()[0].registration.session == 2
