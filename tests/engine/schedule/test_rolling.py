"""Which rolling pages are kept, freed and found again. Their safety is tested at random, in the fault seeds."""

import random
from dataclasses import replace

import pytest

from baton.sim.models import VOCAB
from engine.limits import Limits
from engine.request import Request, SamplingParams
from engine.schedule import rolling_pages
from tests.engines import Reply
from tests.simulated import expected_reply, simulated_engine

RECURRENT = Limits(400, pages=600, page_size=8, rows=16, step_tokens=20, rolling_pages=80)
WINDOWED = replace(RECURRENT, window=19)
both = pytest.mark.parametrize("limits", [WINDOWED, RECURRENT], ids=["window", "recurrent"])


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


class Run:
    """Each reply is compared with the model's definition, and each step checks every page that it reads."""

    def __init__(self, limits, seed=0):
        self.engine = simulated_engine(limits, seed)
        self.scheduler, self.pool = self.engine.scheduler, self.engine.scheduler.cache.rolling.pool
        self.peak, self._open = 0, {}

    def add(self, prompt, new_tokens=1, **params):
        params, id = SamplingParams(new_tokens, **params), len(self._open)
        self.scheduler.add(Request(str(id), prompt, len(prompt), params, arrival=id))
        self._open[str(id)] = (reply := Reply()), expected_reply(prompt, params, self.engine.limits.context_length)
        return reply

    def step(self):
        is_busy = self.engine.loop.step()
        self.peak = max(self.peak, self.pool.in_use)
        for output in self.scheduler.take_outputs():
            self._open[output.id][0].take(output)
        return is_busy

    def finish(self):
        """Gives the tokens that it took to compute the prompts."""
        assert not all(self.step() for _ in range(20_000))
        assert all(reply == expected for reply, expected in self._open.values()) and not self.pool.in_use
        return self.scheduler.counters.pop("prefill_tokens")

    def ask(self, prompt, new_tokens=1, **params):
        reply = self.add(prompt, new_tokens, **params)
        self.finish()
        return reply


@pytest.mark.parametrize(("limits", "most"), [(WINDOWED, 9), (RECURRENT, 4)], ids=["window", "recurrent"])
@pytest.mark.parametrize("length", [100, 300])
def test_what_a_request_holds_does_not_grow_with_it(limits, most, length):
    run = Run(limits)
    run.ask(text(length), 400 - length)
    assert run.peak <= most


@both
@pytest.mark.parametrize("drafts", [0, 3])
def test_the_fewest_pages_that_are_allowed_serve_many_requests_of_full_length(limits, drafts):
    limits = replace(limits, drafts=drafts)
    run = Run(replace(limits, rolling_pages=limits.rolling_per_row))
    for seed in range(3):
        run.add(text(150, seed), None)
    run.finish()


def test_a_long_prompt_and_its_reply_leave_a_few_snapshots_and_touch_little_memory(monkeypatch):
    monkeypatch.setattr(rolling_pages, "STOP_TOKENS", 128)
    run = Run(RECURRENT)
    run.ask(text(301), 90)
    assert run.pool.cached == 4  # after 128 and 256 tokens, after the prompt, and after the reply
    assert sum(state != [0] for state in run.engine.model.rolling) <= 7
    assert run.ask(text(270) + text(9, 1)).stats.cached_tokens == 256


@both
@pytest.mark.parametrize("drafts", [0, 3])
def test_the_next_turn_goes_on_from_the_last_reply(limits, drafts):
    run, history = Run(replace(limits, drafts=drafts)), []
    for turn in range(5):
        reply = run.ask(prompt := history + text(21, turn), 37)
        assert reply.stats.cached_tokens == max(0, len(history) - 1) // 8 * 8
        history = prompt + reply.ids


@both
@pytest.mark.parametrize("length", range(96, 104))
def test_a_template_that_rewrites_the_end_of_a_prompt_or_of_a_reply_costs_a_page_at_most(limits, length):
    run = Run(replace(limits, rolling_pages=16))
    whole = (prompt := text(length)) + run.ask(prompt, 200).ids
    for kept in (prompt[:-3], whole[:-4]):
        assert run.ask([*kept, (whole[len(kept)] + 1) % VOCAB, *text(9)]).stats.cached_tokens > len(kept) - 16


@both
def test_requests_that_branch_leave_what_the_next_one_needs(limits):
    run = Run(replace(limits, rolling_pages=14))
    cached = [run.ask(text(100) + text(150, seed), 20).stats.cached_tokens for seed in (1, 2, 3)]
    assert cached[2] == 96


@both
def test_a_first_branch_goes_on_from_a_regular_stop_though_the_pool_is_full(limits, monkeypatch):
    monkeypatch.setattr(rolling_pages, "STOP_TOKENS", 160)
    run = Run(replace(limits, rolling_pages=24))
    for seed in range(1, 30):
        run.ask(text(20, seed))
    run.ask(text(300), 20)
    assert run.ask(text(200) + text(9, 1)).stats.cached_tokens == 160


@both
def test_a_burst_computes_its_system_prompt_once_and_samples_their_whole_prompt(limits):
    run = Run(limits)
    for seed in range(1, 7):
        run.add(text(104) + text(30, seed), 5)
    assert run.finish() == 104 + 6 * 30
    for seed in range(6):
        run.add(text(203, 9), 5, seed=seed)
    assert run.finish() == 200 + 6 * 3


def test_a_request_that_comes_too_late_for_a_snapshot_waits_for_nothing():
    run = Run(RECURRENT)
    run.add(text(300))
    for _ in range(6):
        run.step()
    late = run.add(text(104) + text(30, 1))
    assert run.finish() == 300 + 134 and not late.stats.retractions


@both
def test_those_who_wait_outlive_their_writer(limits):
    run = Run(limits)
    run.scheduler.add(Request("writer", text(200), 200, SamplingParams(1), arrival=-1))
    replies = [run.add(text(200), 3, seed=seed) for seed in range(3)]
    for _ in range(5):
        run.step()
    run.scheduler.abort("writer")
    assert run.finish() <= 80 + 192 + 3 * 8
    assert not any(reply.stats.retractions for reply in replies)


@both
def test_a_shortage_retracts_the_youngest(limits):
    run = Run(replace(limits, rolling_pages=11 if limits.window else 7, drafts=3, step_tokens=64))
    replies = [run.add(text(3, seed), 100) for seed in range(3)]
    run.finish()
    assert not replies[0].stats.retractions and replies[2].stats.retractions


@both
def test_a_flush_and_new_weights_leave_nothing_to_find(limits):
    for drop in (lambda scheduler: scheduler.cache.forget(), lambda scheduler: scheduler.change_weights("other")):
        run = Run(limits)
        run.ask(text(50), 20)
        assert run.pool.cached
        drop(run.scheduler)
        assert (run.pool.cached, run.pool.findable(), run.ask(text(50)).stats.cached_tokens) == (0, [], 0)


@both
def test_a_row_that_decodes_across_an_update_leaves_nothing_to_find(limits):
    run = Run(limits)
    run.add(text(20), 60)
    for _ in range(9):
        run.step()
    run.engine.loop.settle()
    run.engine.replace_weights(None, "1", None)
    assert not all(run.step() for _ in range(100))
    assert run.scheduler.counters["steps"] == 60 and run.pool.blank == run.pool.total


@pytest.mark.parametrize("window", [0, 5, 30])
@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_under_any_load_the_oldest_request_advances_and_no_reply_changes(window, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        limits = Limits(90, 0, rng.choice((1, 4, 16)), 8, rng.choice((3, 16, 100)), rng.choice((0, 2)), window=window)
        pages, rolling = limits.pages_for(limits.row_length), limits.rolling_per_row
        limits = replace(limits, pages=pages * rng.choice((1, 5)), rolling_pages=rolling + rng.choice((0, 2, rolling)))
        run = Run(limits, seed)
        for _ in range(8):
            prompt = text(rng.randint(0, 60), rng.randrange(2)) + text(rng.randint(1, 12), rng.randrange(3))
            score_from = rng.choice((None, None, None, rng.randint(1, len(prompt))))
            run.add(prompt, rng.choice((0, 1, 30)), score_from=score_from, seed=rng.randrange(2))
            for _ in range(rng.choice((0, 0, 5))):
                oldest = min(run.scheduler.seqs.values(), key=lambda seq: seq.priority, default=None)
                table = oldest and oldest.table
                waits = oldest and oldest.vain_waits
                run.step()
                assert not table or oldest.table in (table, None) or oldest.vain_waits > waits, f"seed {seed}"
        run.finish()
