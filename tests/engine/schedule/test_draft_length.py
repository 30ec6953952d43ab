"""The adaptive length against made-up machines, whose best length is known."""

import random
from itertools import takewhile
from statistics import harmonic_mean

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


def serve(policy, acceptance, requests, prompt, per_position, reply=100):
    """One request after another, whose prompts come from a prefill worker. Gives the speed-up of each."""
    rng, speeds = random.Random(0), []
    for _ in range(requests):
        backlog, drafted, tokens, seconds = prompt, 0, 0, 0.0
        while tokens < reply:
            plan = Plan([Work(0, None, 1 + drafted, 1 + drafted, True)], draft_steps=policy.choose(1, backlog))
            made_up = min(backlog, 512) if plan.draft_steps else 0
            plan.backlog, backlog = [Work(0, 0, made_up, 0, False)] * bool(made_up), backlog - made_up
            plan.draft_steps *= not backlog
            gain = 1 + len(list(takewhile(lambda _: rng.random() < acceptance, range(drafted))))
            result = Result([Outcome([0] * gain, [], drafted)], 1 + 0.1 * drafted, made_up * per_position)
            policy.observe(plan, result)
            tokens, seconds = tokens + gain, seconds + result.seconds + result.backlog_seconds
            drafted, backlog = plan.draft_steps, backlog + gain * (not plan.draft_steps)
        speeds.append(tokens / seconds)
    return speeds


@pytest.mark.parametrize(("prompt", "per_position"), [(30, 0.008), (2000, 0.008), (30, 0.1), (1000, 0.001)])
def test_a_useless_drafter_costs_under_a_hundredth_and_is_found_again_when_it_improves(prompt, per_position):
    policy = AdaptiveDraftLength(MOST)
    serve(policy, 0.0, 1, prompt, per_position)
    assert 0.99 < harmonic_mean(serve(policy, 0.0, 100, prompt, per_position)) < 1
    assert min(serve(policy, 0.8, 60, prompt, per_position)[-10:]) > 1.3


@pytest.mark.parametrize(("offers", "reports"), [((1,), False), ((1, 2, 3), True)])
def test_a_dear_drafter_rests_even_if_its_time_does_not_follow_its_offers(offers, reports):
    """It stops short of the length by itself. A pass costs half a step, and gains under a third of one."""
    policy, rng, drafted, tokens, seconds = AdaptiveDraftLength(MOST), random.Random(0), 0, 0, 0.0
    for _ in range(1500):
        plan = Plan([Work(0, None, 1 + drafted, 1 + drafted, True)], draft_steps=policy.choose(1))
        offered, drafting = min(drafted, rng.choice(offers)), 0.5 * bool(drafted)
        gain = 1 + len(list(takewhile(lambda _: rng.random() < 0.22, range(offered))))
        result = Result([Outcome([0] * gain, [], offered)], 1 + 0.02 * offered + drafting, 0, drafting * reports)
        policy.observe(plan, result)
        tokens, seconds, drafted = tokens + gain, seconds + result.seconds, plan.draft_steps
    assert tokens / seconds > 0.98


def test_early_bad_luck_does_not_put_a_good_drafter_to_rest():
    policy = AdaptiveDraftLength(MOST)
    speed(policy, 0.0, 0.25, steps=8)
    assert speed(policy, 0.65, 0.25, steps=150) > 0.9
