"""The adaptive length against made-up machines, whose best length is known."""

import random
from itertools import takewhile

import pytest

from engine.schedule.draft_length import AdaptiveDraftFloor, AdaptiveDraftLength, DraftLength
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


def speed_with_chances(policy, draft_cost, rows=8, steps=1000, honesty=1.0, floor=None):
    """Tokens per row in the time of a plain step. Each draft comes with a chance, of which `honesty` is true."""
    rng, tokens, seconds, length, least = random.Random(0), 0, 0.0, 0, 1.0
    for _ in range(steps):
        outcomes = []
        for _ in range(rows):
            chance, offered, accepted = 1.0, 0, 0
            while offered < length and (chance := chance * (own := rng.random() ** 0.5)) >= least:
                accepted += accepted == offered and rng.random() < own * honesty
                offered += 1
            outcomes.append(Outcome([0] * (1 + accepted), [], offered))
        plan = Plan([Work(row, None, 1 + length, 1 + length, True) for row in range(rows)])
        length, least = policy.choose(rows), floor or policy.floor
        cost = 1 + draft_cost * sum(each.drafted for each in outcomes) / rows
        policy.observe(plan, Result(outcomes, cost * rng.uniform(0.95, 1.05)))
        tokens, seconds = tokens + sum(len(each.tokens) for each in outcomes) / rows, seconds + cost
    return tokens / seconds


@pytest.mark.parametrize(("draft_cost", "rows"), [(0.05, 8), (0.3, 8), (0.1, 1), (0.5, 1)])
def test_the_floor_comes_near_the_best_fixed_one(draft_cost, rows):
    best = max(speed_with_chances(DraftLength(MOST), draft_cost, rows, floor=each) for each in (0.1, 0.3, 0.5, 0.75))
    assert speed_with_chances(AdaptiveDraftFloor(MOST, 512), draft_cost, rows) > 0.97 * best


@pytest.mark.parametrize(("draft_cost", "rows"), [(0.1, 1), (0.5, 8)])
def test_drafts_that_are_sure_and_wrong_cost_little_and_are_forgiven(draft_cost, rows):
    policy = AdaptiveDraftFloor(MOST, 512)
    speed_with_chances(policy, draft_cost, rows, honesty=0)
    assert speed_with_chances(policy, draft_cost, rows, honesty=0) > 0.995
    fresh = speed_with_chances(AdaptiveDraftFloor(MOST, 512), draft_cost, rows)
    speed_with_chances(policy, draft_cost, rows)
    assert speed_with_chances(policy, draft_cost, rows) > 0.97 * fresh > 1


@pytest.mark.parametrize("draft_cost", [0.8, 1.0])
def test_drafts_that_cost_nearly_a_step_are_only_probed(draft_cost):
    policy = AdaptiveDraftFloor(MOST, 512)
    speed_with_chances(policy, draft_cost, steps=200)
    assert 0.99 < speed_with_chances(policy, draft_cost) < 1.02


def test_long_misses_do_not_keep_sure_drafts_out():
    policy = AdaptiveDraftFloor(16, 512)
    for accepted in [16] * 20 + [0] * 4:
        policy.choose(1)
        policy.observe(Plan([Work(0, None, 17, 17, True)]), Result([Outcome([0] * (1 + accepted), [], 16)], 0.03))
    assert policy.choose(1) == 16 and policy.floor < 0.98


def test_room_for_drafts_leaves_half_of_a_step_to_prompts():
    assert [AdaptiveDraftFloor(16, 16).choose(rows) for rows in (2, 4, 5)] == [3, 1, 0]
