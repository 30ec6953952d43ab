"""What the suffix drafter learns, and from whom. test_speculation.py checks it beside the other drafters."""

import random

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from engine.request import Request, SamplingParams
from tests.engines import Reply, generate, mixed_jobs, replies_of, running
from tests.fleet import Fleet
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, served

DRAFTER = {"speculative_algorithm": "SUFFIX", "speculative_num_steps": 4}
PROMPT = list(range(30, 50))
# The penalty keeps a reply from repeating itself, so that good drafts can come only from others.
PARAMS = SamplingParams(max_new_tokens=41, temperature=0.3, presence_penalty=2, seed=1)


def run(engine, *salts, prompt=PROMPT, params=PARAMS, apart=100):
    """One request for each salt, each starting so many steps after the last."""
    replies = [Reply() for _ in salts]
    for step in range(apart * len(salts) + 100):
        if step % apart == 0 and (index := step // apart) < len(salts):
            engine.scheduler.add(Request(str(index), prompt, len(prompt), params, cache_salt=salts[index]))
        engine.loop.step()
        for output in engine.scheduler.take_outputs():
            replies[int(output.id)].take(output)
    assert all(reply.finish for reply in replies)
    return replies


def counts(reply):
    return reply.stats.drafted_tokens, reply.stats.accepted_tokens


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.slow_except("cpu")
def test_it_learns_from_an_earlier_reply_unless_the_salt_differs(target, device):
    with running(target, **DRAFTER, device=device) as engine:
        first, stranger, again = run(engine, "a", "b", "a")
    assert first == stranger == again == replies_of(target, [(PROMPT, PARAMS)], device=device)[0]
    assert counts(stranger) == counts(first)
    assert first.stats.accepted_tokens < 5 and again.stats.accepted_tokens > 15


def test_it_learns_from_a_reply_that_is_still_running(target):
    with running(target, **DRAFTER) as engine:
        leader, follower = run(engine, "", "", apart=20)
    assert follower.stats.accepted_tokens > 12 + leader.stats.accepted_tokens


def test_without_the_radix_cache_requests_share_nothing(target):
    with running(target, **DRAFTER, disable_radix_cache=True) as engine:
        first, again = run(engine, "", "")
    assert counts(again) == counts(first)


def test_it_foresees_tokens_that_no_reply_has_chosen(target):
    """From one reply's probabilities and the next one's noise. The bias makes every position's much the same."""
    bias, foreseen = dict.fromkeys(range(10, 18), 100.0), 0
    params = SamplingParams(max_new_tokens=3, temperature=5, logit_bias=bias)
    with running(target, **DRAFTER) as engine:
        for seed in range(12):
            (taught,) = run(engine, str(seed), params=replace(params, max_new_tokens=8, seed=seed))
            (reply,) = run(engine, str(seed), params=replace(params, seed=100 + seed))
            foreseen += reply.stats.accepted_tokens and reply.ids[1] not in taught.ids
    assert foreseen


def test_it_learns_while_it_rests_and_remembers_after_an_update(target, tmp_path):
    weights = load_file(target / "model.safetensors")
    weights["model.norm.weight"] *= 1.01
    save_file(weights, path := tmp_path / "update.safetensors")
    with running(target, **DRAFTER) as engine:
        engine.scheduler._draft_length.choose = lambda rows: 0
        (before,) = run(engine, "")
        del engine.scheduler._draft_length.choose
        engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
        (after,) = run(engine, "")
    assert before != after and after.stats.cached_tokens == 0
    assert before.stats.drafted_tokens == 0 and after.stats.accepted_tokens > 15


@pytest.mark.slow
def test_a_full_memory_makes_room_for_what_is_new(target):
    rng = random.Random(0)
    flood = [([rng.randrange(256)] * 3, SamplingParams(max_new_tokens=250, seed=seed)) for seed in range(32)]
    with running(target, **DRAFTER, speculative_cache_megabytes=1) as engine:
        generate(engine, flood)
        first, again = run(engine, "", "")
        entries = engine.executor.draft_runner._drafter._memory.entries
    assert entries.nbytes <= 10**6 and entries[:, 2].count_nonzero() > 0.6 * len(entries)
    assert again.stats.accepted_tokens > 15 + first.stats.accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--tp-size", 2), ("--dp-size", 2, "--enable-dp-attention")], ids=str)
def test_ranks_draft_alike(target, flags):
    """The length adapts, so the floor changes as they go."""
    jobs = mixed_jobs(count=9, new_tokens=30) * 2
    with Fleet(target, *ALL_REMOTE, *flags, *as_flags({"speculative_algorithm": "NGRAM"})) as fleet:
        infos = served(fleet, jobs) + served(fleet, jobs)
    assert_same_bits(infos, replies_of(target, jobs) * 2)
    assert sum(info["spec_accept_token_num"] for info in infos) > 0
