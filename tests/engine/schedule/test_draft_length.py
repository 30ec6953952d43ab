"""The adaptive length against made-up machines, whose best length is known."""

import random
from itertools import takewhile

import pytest

from engine.schedule.draft_length import AdaptiveDraftLength
from engine.schedule.plan import Outcome, Plan, Result, Work

MOST = 8


def speed(policy, acceptance, draft_cost, rows=1, steps=1500, seed=0, drift=0):
    """Tokens per row in the time of a plain step, as a share of the best that a fixed length gives."""
    rng, drafted, tokens, seconds = random.Random(seed), 0, 0, 0.0
    for step in range(steps):
        plan = Plan([Work(row, None, 1 + drafted, 1 + drafted, True) for row in range(rows)])
        plan.draft_steps = policy.choose(rows)
        accepted = [len(list(takewhile(lambda _: rng.random() < acceptance, range(drafted)))) for _ in range(rows)]
        cost = 1 + draft_cost * drafted
        noise = rng.uniform(0.85, 1.15) * (5 if rng.random() < 0.01 else 1) * (1 + drift * (step % 100) / 100)
        policy.observe(plan, Result([Outcome([0] * (1 + each), [], drafted) for each in accepted], cost * noise / 100))
        tokens, seconds, drafted = tokens + 1 + sum(accepted) / rows, seconds + cost, plan.draft_steps
    best = max(sum(acceptance**depth for depth in range(k + 1)) / (1 + draft_cost * k) for k in range(MOST + 1))
    return tokens / seconds / best


@pytest.mark.parametrize(
    ("acceptance", "draft_cost", "rows"),
    [(0.0, 0.1, 1), (0.3, 0.6, 32), (0.5, 0.08, 1), (0.73, 0.1, 1), (0.95, 0.03, 4), (0.5, 1.0, 32)],
)
def test_it_comes_near_the_best_fixed_length(acceptance, draft_cost, rows):
    assert speed(AdaptiveDraftLength(MOST), acceptance, draft_cost, rows) > 0.92


@pytest.mark.parametrize("seed", range(5))
def test_steps_that_slow_down_by_themselves_do_not_make_drafts_look_cheap(seed):
    assert speed(AdaptiveDraftLength(MOST), 0.55, 0.8, rows=32, steps=300, seed=seed, drift=1) > 0.95


def test_it_takes_drafting_up_again_when_drafts_get_better():
    policy = AdaptiveDraftLength(MOST)
    speed(policy, 0.0, 0.1)
    speed(policy, 0.8, 0.1, steps=800)
    assert speed(policy, 0.8, 0.1) > 0.92


@pytest.mark.parametrize("draft_cost", [0.1, 0.5, 1.0])
def test_trying_a_useless_drafter_again_costs_under_half_a_percent(draft_cost):
    policy = AdaptiveDraftLength(MOST)
    speed(policy, 0.0, draft_cost, steps=200)
    assert 0.995 < speed(policy, 0.0, draft_cost) < 1
