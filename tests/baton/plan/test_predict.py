"""Costs here are simple enough to work the answers out by hand."""

import pytest
from msgspec.structs import replace

from baton.bench.load.generate import make_requests
from baton.bench.load.results import Targets
from baton.plan.cost import CostModel, Host, Network, Rolling, Transfer, Window
from baton.plan.predict import predict
from baton.plan.recommend import Candidate, Search
from baton.plan.scenario import Scenario
from baton.sim.layout import RouterCosts
from engine.errors import LaunchError
from engine.settings import Settings
from tests.baton.loads import load_of

# A step takes 20 ms, and 1 ms for each token. A drafter's pass takes 1 ms.
COSTS = CostModel(
    version=1,
    estimate=False,
    hardware="made up",
    settings={},
    vocab_size=1000,
    max_positions=1024,
    memory_bytes=1 << 26,
    activation_bytes_per_token=0,
    target=Network(0, 1000, [(1, 0.021), (101, 0.121)], [], 0, 0),
    host=Host(0, 0),
    transfer=Transfer(1e15, 1e12, 1e12, 0),
    router=RouterCosts(0, 0, 0, 0, 0, 0),
    drafter=Network(0, 0, [(1, 0.001), (2, 0.001)], [], 0, 0),
    most_drafts=4,
)
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_cache_megabytes": 1}


def scenario(load, costs=COSTS, extras=(), **settings):
    load = load_of({"requests": 1, "input_tokens": 100, "output_tokens": 11} | load)
    settings = Settings.of(**{"prefill_workers": 0} | settings)
    return Scenario(settings, lambda _: costs, load, make_requests(load), **dict(extras))


def test_one_request_takes_its_steps():
    found = predict(scenario({}))
    assert found.summary.ttft_ms.p50 == pytest.approx(120, abs=0.5)
    assert found.summary.itl_ms.p50 == pytest.approx(21, abs=0.01)
    assert found.summary.output_tokens == 11
    assert found.roles["colocated"].device.mean == pytest.approx(1, abs=0.01)
    assert predict(scenario({}, chunked_prefill_size=25)).summary.ttft_ms.p50 == pytest.approx(180, abs=0.5)


def test_pages_take_their_time_on_the_link():
    fast, slow = (predict(scenario({}, extras={"network_gbit_s": each}, prefill_workers=1)) for each in (None, 0.008))
    assert fast.counters["kv_transfer_bytes"] == 96_000
    assert fast.summary.ttft_ms.p50 == pytest.approx(116 + 24, abs=1)
    assert slow.summary.ttft_ms.p50 - fast.summary.ttft_ms.p50 == pytest.approx(96, abs=3)
    assert slow.roles["prefill"].kv_link.max == pytest.approx(0.096 / slow.summary.seconds, abs=0.01)


def test_a_slow_router_bounds_throughput():
    costs = replace(COSTS, router=RouterCosts(0, 0, 0, 0, 0, per_burst=0.01))
    found = predict(scenario({"requests": 16, "input_tokens": 1, "output_tokens": 50}, costs))
    assert found.router > 0.98
    assert found.summary.output_tokens_per_second == pytest.approx(100, rel=0.03)


def test_a_second_router_takes_about_half_of_the_requests():
    costs = replace(COSTS, router=RouterCosts(0, 0, 0, 0, 0, per_burst=0.01))
    found = predict(scenario({"requests": 64, "input_tokens": 1, "output_tokens": 20}, costs, {"routers": 2}))
    assert 150 < found.summary.output_tokens_per_second <= 200


@pytest.mark.parametrize(("disabled", "cached"), [(False, 112 + 224), (True, 0)])
def test_later_turns_find_the_earlier_ones_in_the_cache(disabled, cached):
    load = {"kind": "multi-turn", "turns": 3, "requests": 3, "output_tokens": 20}
    summary = predict(scenario(load, disable_radix_cache=disabled)).summary
    assert (summary.input_tokens, summary.cached_tokens) == (100 + 220 + 340, cached)


def test_a_small_pool_retracts_and_a_long_prompt_fails():
    found = predict(scenario({"requests": 4, "input_tokens": 40, "output_tokens": 100}, max_total_tokens=256))
    assert found.counters["rebootstraps"] > 0 and found.summary.output_tokens == 400
    failures = predict(scenario({"requests": 5, "input_tokens": "1500-2500"})).summary.failures
    assert failures == {"the prompt is longer than the context of 1,024 tokens": 5}


def test_a_reply_that_the_context_cuts_short_is_not_served():
    whole, cut = (predict(scenario({"output_tokens": each}, max_total_tokens=128)).summary for each in (28, 29))
    assert (whole.good_requests, cut.good_requests) == (1, 0)
    assert cut.failures == {"the reply is cut short by the context of 128 tokens": 1}


@pytest.mark.parametrize(
    ("device", "memory", "fixed", "per_output"),
    [
        ("cuda", 1 << 27, (1 << 23) + 4 * (256 * (1024 + 64) + 1024 * 128), 16_250 + (128 << 10)),  # with its tables
        ("cpu", 1 << 28, 1 << 21, 4000),
        ("reference", 1 << 28, 1 << 23, 4000),
    ],
)
def test_memory_is_divided_as_on_the_device(device, memory, fixed, per_output):
    costs = replace(COSTS, settings={"device": device}, target=replace(COSTS.target, weight_bytes=1 << 23))
    costs = replace(costs, memory_bytes=1 << 27)
    flags = {"host_memory": 1, "workers_per_host": 4, "mem_fraction_static": 0.5}
    limits = scenario({}, costs, **flags).layout().workers[0].limits
    assert limits.pages == (memory // 2 - fixed - limits.outputs * per_output) // 16_000


def test_accepted_drafts_come_in_bursts():
    drafting = NGRAM | {"speculative_num_steps": 3}
    summary = predict(scenario({"output_tokens": 41}, extras={"draft_acceptance": 1.0}, **drafting)).summary
    assert (summary.gap_ms.p50, summary.itl_ms.p50) == pytest.approx((24 + 3, 27 / 4), abs=0.01)


def test_a_useless_drafter_rests():
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "draft"}
    itl = predict(scenario({"output_tokens": 200}, extras={"draft_acceptance": 0.0}, **drafting)).summary.itl_ms
    assert itl.p50 == pytest.approx(21, abs=0.01) and itl.mean > 21 + 1 / 16  # it still wakes once in each page


def test_the_suffix_drafters_memory_comes_out_of_the_pool():
    def pages(megabytes):
        return scenario({}, **NGRAM | {"speculative_cache_megabytes": megabytes}).layout().workers[0].limits.pages

    assert pages(1) - pages(9) == 8_000_000 // 16_000
    with pytest.raises(LaunchError, match=r"not enough memory.*--speculative-cache-megabytes"):
        pages(64)


def test_ranks_share_the_load():
    one, two = (predict(scenario({"requests": 8}, dp_size=size)) for size in (1, 2))
    assert two.roles["colocated"].ranks == 2
    assert two.summary.seconds < 0.65 * one.summary.seconds


def best_of(scenario, devices=3, chunks=(512,), drafts=(0,)):
    search = Search(scenario, lambda candidate, found: None)
    return search.run(devices, chunks, drafts), search


BUSY = {"requests": 24, "rate": 3, "input_tokens": 300, "output_tokens": 40}


def test_it_disaggregates_when_prefills_would_stall_streams_and_colocates_when_the_link_is_slow():
    targets = Targets(ttft_ms=1500, gap_ms=100)
    assert best_of(scenario(BUSY, extras={"targets": targets}))[0] == Candidate((2, 1), 512, 0)
    assert best_of(scenario(BUSY, extras={"targets": targets, "network_gbit_s": 0.001}))[0].is_colocated


def test_it_finds_the_chunk_size_and_the_draft_length():
    smooth = scenario(BUSY | {"rate": 1}, extras={"targets": Targets(gap_ms=100)})
    assert best_of(smooth, 1, chunks=(64, 512, 1024))[0].chunk == 64
    for acceptance, drafts in ((0.9, 4), (0.0, 0)):
        drafting = scenario({"output_tokens": 60}, extras={"draft_acceptance": acceptance}, **NGRAM)
        assert best_of(drafting, 1, drafts=(0, 1, 4))[0].drafts == drafts


def test_a_large_budget_is_searched_without_trying_every_split():
    class Peaked(Search):
        def _score(self, candidate):
            self.tried[candidate] = None
            return 1000 - abs(candidate.workers[0] - 77), 0

    search = Peaked(scenario({}), None)
    assert search.run(256, [512], [0]).workers == (77, 179)
    assert len(search.tried) < 30


def test_a_model_that_fits_nowhere_is_refused():
    with pytest.raises(LaunchError, match="not enough memory"):
        best_of(scenario({}, replace(COSTS, memory_bytes=1000)))


@pytest.mark.parametrize(
    ("rolling", "sent"),
    [(Rolling(bytes_per_token=750), 31 * 4000 + 2 * 12_000), (Rolling(state_bytes=64_000), 31 * 16_000 + 64_000)],
    ids=["window", "recurrent"],
)
def test_of_rolling_pages_only_the_last_cross_the_link_and_they_share_the_memory(rolling, sent):
    window = Window(32, 0.75) if rolling.bytes_per_token else None
    costs = replace(COSTS, target=replace(COSTS.target, window=window, rolling=rolling))
    found = predict(scenario({"input_tokens": 510}, costs, prefill_workers=1))
    assert found.counters["kv_transfer_bytes"] == pytest.approx(sent, rel=0.002)
    with_rolling, without = (scenario({}, each).layout().workers[0].limits for each in (costs, COSTS))
    assert with_rolling.rolling_pages and (with_rolling.pages > without.pages) == bool(window)
