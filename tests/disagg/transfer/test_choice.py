"""The choice of a prefill worker: alone, and in a simulated fleet."""

import random
from collections import Counter

import pytest

from benchmarks.prefill_choice import LeastBacklog, OwnBacklog, simulate
from disagg.transfer import choice
from disagg.transfer.choice import PrefillChoice

ENDPOINTS = [f"p{index}" for index in range(8)]


def names(seed, pages=16):
    rng = random.Random(seed)
    return [rng.randbytes(16) for _ in range(pages)]


def chosen(prompt, first=0, **backlogs):
    """By a decode rank that has asked for nothing yet."""
    rank = PrefillChoice()
    rank.hear(backlogs)
    return rank.choose(ENDPOINTS, prompt, first)


def test_ranks_that_miss_the_same_pages_meet_at_one_worker_unless_it_is_far_behind():
    home = chosen(names(0))
    assert chosen(names(0) + names(1, 4)) == chosen(names(0), **{home: 4}) == home
    assert chosen(names(0), **{home: 17}) != home


def test_ranks_that_hear_of_one_idle_worker_do_not_all_go_there():
    backlogs, system = dict.fromkeys(ENDPOINTS[1:], 100), names("system", 2)
    picks = Counter(chosen(system + names(seed), **backlogs) for seed in range(400))
    assert picks.keys() == set(ENDPOINTS) and 400 / 4 < picks["p0"] < 400 / 2


def test_a_conversation_returns_to_the_worker_of_its_last_turn_for_as_long_as_that_is_remembered(monkeypatch):
    monkeypatch.setattr(choice, "MOST_REMEMBERED_PROMPTS", 20)
    rank = PrefillChoice()
    first_turns = [rank.choose(ENDPOINTS, names(seed), 0) for seed in range(10)]
    assert [rank.choose(ENDPOINTS, names(seed) + names(-seed - 99), 18) for seed in range(10)] == first_turns
    rank.choose(ENDPOINTS, names("one more"), 0)
    assert len(rank._served_by) == 20


@pytest.mark.slow
def test_a_fleet_answers_sooner_than_by_each_ranks_own_backlog_or_by_the_least():
    ours, own, least = (
        simulate(rule, "one system prompt", 8, 200) for rule in (PrefillChoice, OwnBacklog, LeastBacklog)
    )
    assert 1.5 * ours.mean < own.mean and ours.mean < least.mean


@pytest.mark.slow
def test_a_fleet_computes_shared_documents_no_more_often_than_if_all_prompts_of_one_prefix_met():
    ours, own = (simulate(rule, "shared documents", 8, 100) for rule in (PrefillChoice, OwnBacklog))
    assert ours.computed <= own.computed
