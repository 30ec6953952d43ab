"""An engine's sampling masks and probed logprobs, against a definition that shares no code with it."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from engine.device.cpu.library import available_tiers
from engine.request import Grammar, SamplingParams
from tests.checkpoints import EOS, VOCAB, byte_tokenizer
from tests.engines import SAMPLINGS, generate, replies_of, running

PROMPT = list(range(40, 61))
DIGITS = [byte_tokenizer().token_to_id(digit) for digit in "0123456789"]
ASKING = {"max_new_tokens": 12, "mask": "support", "probe_ids": tuple(range(VOCAB))}
CONSTRAINED = {"grammar": Grammar("regex", "[0-9]{30}", (EOS,)), "stop_token_ids": (EOS,)}
MORE = [{"top_k": 3}, {"top_k": 50, "top_p": 0.8}, {"min_p": 0.3}, CONSTRAINED, CONSTRAINED | {"top_p": 0.6}]
MORE += [{"repetition_penalty": 1.4, "repetition_counts_prompt": False, "presence_penalty": 0.3}]
JOBS = [(PROMPT, SamplingParams(seed=seed, **ASKING, **each)) for seed, each in enumerate(SAMPLINGS + MORE)]


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores)


def processed(logits, params, output):
    scores = logits.copy()
    if params.grammar:
        scores[np.setdiff1d(range(VOCAB), DIGITS)] = -np.inf
    for id in {*PROMPT, *output} if params.repetition_counts_prompt else set(output):
        scores[id] *= params.repetition_penalty ** (-1 if scores[id] > 0 else 1)
    for id, times in Counter(output).items():
        scores[id] -= times * params.frequency_penalty + params.presence_penalty
    for id, bias in params.logit_bias.items():
        scores[id] += bias
    if len(output) < params.min_new_tokens:
        scores[list(params.stop_token_ids)] = -np.inf
    return log_softmax(scores / (params.temperature or 1))


def support(logprobs, params):
    ranked = sorted(np.flatnonzero(np.isfinite(logprobs)), key=lambda id: -logprobs[id])
    ranked = ranked[: params.top_k or None] if params.temperature else ranked[:1]
    if params.top_p < 1:
        ranked = ranked[: 1 + np.searchsorted(np.exp(log_softmax(logprobs[ranked])).cumsum(), params.top_p)]
    return sorted(id for id in ranked if np.exp(logprobs[id] - logprobs[ranked[0]]) >= params.min_p)


def reals(data):
    return np.frombuffer(data, np.float32).astype(float)


def assert_mask_follows(token, logprobs, params):
    mask = np.frombuffer(token.mask, np.int32).tolist()
    assert mask == support(logprobs, params) and token.id in mask
    np.testing.assert_allclose(reals(token.mask_logprobs), log_softmax(logprobs[mask]), atol=5e-5)


def test_every_logprob_and_mask_follows_from_the_models_logits(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    replies = replies_of(tiny, JOBS, device="reference", dtype="float32")
    for reply, (_, params) in zip(replies, JOBS, strict=True):
        logits = model(torch.tensor([PROMPT + reply.ids])).logits[0].detach().double().numpy()
        for position, score in enumerate(reply.scores):
            np.testing.assert_allclose(reals(score.probes), log_softmax(logits[position]), atol=5e-5)
            assert score.mask == score.mask_logprobs == b""
        for count, token in enumerate(reply.tokens):
            logprobs = processed(logits[len(PROMPT) + count - 1], params, reply.ids[:count])
            np.testing.assert_allclose(reals(token.probes), logprobs, atol=5e-5)
            assert_mask_follows(token, logprobs, params)
    sizes = {len(token.mask) // 4 for reply in replies for token in reply.tokens}
    assert {1, 3, len(DIGITS), VOCAB - 1, VOCAB} <= sizes
    assert any(reply.scores for reply in replies)


@pytest.mark.parametrize("tier", available_tiers())
def test_each_tiers_masks_follow_from_its_own_logprobs(tiny, tier, monkeypatch):
    monkeypatch.setenv("BATON_CPU_TIER", tier)
    with running(tiny) as engine:
        assert engine.device.description == f"cpu/{tier}"
        whole = generate(engine, JOBS)
        selected = generate(engine, [(PROMPT, replace(params, mask="selected", probe_ids=())) for _, params in JOBS])
    for reply, other, (_, params) in zip(whole, selected, JOBS, strict=True):
        for token, short in zip(reply.tokens, other.tokens, strict=True):
            assert_mask_follows(token, reals(token.probes), params)
            assert reals(token.probes)[token.id] == token.logprob
            place = np.frombuffer(token.mask, np.int32).tolist().index(token.id)
            assert short == replace(token, mask_logprobs=token.mask_logprobs[4 * place :][:4], probes=b"")


def test_rows_that_ask_for_nothing_get_the_same_tokens_and_copy_nothing(tiny):
    plain = [(prompt, replace(params, mask=None, probe_ids=())) for prompt, params in JOBS]
    with running(tiny, max_running_requests=3) as engine:
        copies, collect = [], engine.executor.collect
        engine.executor.collect = lambda step: copies.append(step.details) or collect(step)
        asking = generate(engine, JOBS)
        assert any(copies)
        copies.clear()
        replies = generate(engine, plain)  # in rows that have just asked
    assert set(copies) == {None}
    for reply, other in zip(replies, asking, strict=True):
        assert reply.tokens == [replace(token, mask=b"", mask_logprobs=b"", probes=b"") for token in other.tokens]


def test_a_request_with_no_token_to_choose_has_no_mask_and_fails_alone(tiny):
    banned = SamplingParams(min_new_tokens=2, **ASKING, **CONSTRAINED | {"stop_token_ids": tuple(DIGITS)})
    failed, neighbour = replies_of(tiny, [(PROMPT, banned), JOBS[1]])
    assert (failed.finish.reason, failed.tokens) == ("error", [])
    assert [neighbour] == replies_of(tiny, [JOBS[1]])
