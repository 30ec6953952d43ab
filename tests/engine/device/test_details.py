"""Sampling masks and probed logprobs, as the sampler records them."""

import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import Details, IntParam, MaskMode, Samples
from engine.device.memory import lazy_zeros
from tests.engine.device.support import batch_of, finish, same_bits, scattered_rows
from tests.engine.device.test_sampling import PROBABILITIES, mixed_requests, run_sample, set_params

POSITION = 30


def asking_requests(count, vocab):
    (rows, logits), choices = mixed_requests(count, vocab), random.Random(count)
    for row in range(count):
        rows.ints[row, IntParam.MASK_MODE] = choices.choice(list(MaskMode))
        rows.ints[row, IntParam.PROBE_COUNT] = choices.choice([0, 0, 1, 7])
    rows.probe_ids[:, :7] = torch.randint(vocab, (count, 7))
    return rows, logits


def run_details(device, logits, rows, chosen):
    """The samples, and for each output its probed logprobs, its mask and the mask's logprobs."""
    samples, details = Samples(lazy_zeros, len(chosen) + 1), Details(lazy_zeros, len(chosen), logits.shape[1])
    device.sample(samples, logits, batch_of(rows, [(row, POSITION) for row in chosen]), details)
    finish(device)
    records, extents = [], []
    for output, row in enumerate(chosen):
        ints, start = rows.ints[row].tolist(), int(details.starts[output])
        valid, sampled = not samples.logprobs[output].isnan(), ints[IntParam.PROMPT_LENGTH] <= POSITION + 1
        end = start + ints[IntParam.PROBE_COUNT] * valid
        probes, members, logprobs = details.words[start:end].view(torch.float32), [], torch.empty(0)
        if ints[IntParam.MASK_MODE] and sampled and valid:
            size = int(details.words[end])
            words = details.words[end + 1 :][: min(size, details.bitmap_words)].numpy()
            bits = np.unpackbits(words.view(np.uint8), bitorder="little")
            members = (words if size == len(words) else np.flatnonzero(bits)).tolist()
            assert len(members) == size
            end += 1 + len(words)
            logprobs = details.words[end:][: size if ints[IntParam.MASK_MODE] == MaskMode.SUPPORT else 1]
            end += len(logprobs)
        records.append((probes, members, logprobs.view(torch.float32)))
        extents += range(start, end)
    assert sorted(extents) == list(range(len(extents))), "records overlap, or leave gaps"
    assert not details.words[len(extents) :].any()
    return samples, records


@pytest.mark.parametrize("vocab, count", [(1, 20), (13, 60), (257, 100), (4099, 60)])
def test_details_match_the_reference_and_change_no_sample(cpu, reference, vocab, count):
    rows, logits = asking_requests(count, vocab)
    (samples, got), (_, expected) = (run_details(each, logits, rows, range(count)) for each in (cpu, reference))
    assert [members for _, members, _ in got] == [members for _, members, _ in expected]
    for part in (0, 2):
        mine, theirs = (torch.cat([record[part] for record in each]) for each in (got, expected))
        assert len(mine)
        assert_close(mine, theirs, atol=2e-6, rtol=2e-7)
    plain = run_sample(cpu, logits, rows, [(row, POSITION) for row in range(count)])
    assert all(same_bits(values, getattr(samples, name)) for name, values in vars(plain).items())


def test_details_have_the_same_bits_in_any_batch_and_on_any_tier(open_kind, tier):
    rows, logits = asking_requests(60, 1031)
    _, whole = run_details(open_kind("portable", threads=1), logits, rows, range(60))
    for threads, live in [(2, 1), (3, 17), (5, 60)]:
        chosen = torch.randperm(60)[:live].tolist()
        _, part = run_details(open_kind(tier, threads), logits[chosen], rows, chosen)
        for row, (probes, members, logprobs) in zip(chosen, part, strict=True):
            assert same_bits(probes, whole[row][0]) and members == whole[row][1] and same_bits(logprobs, whole[row][2])


@pytest.mark.parametrize(
    "params, support",
    [
        ({}, range(10)),
        ({"top_k": 12}, range(10)),
        ({"temperature": 0}, [1]),
        ({"temperature": 0.01}, range(10)),
        ({"temperature": 0.7, "top_k": 4}, [1, 3, 5, 7]),
        ({"top_p": 0.8}, [1, 3, 5, 7, 9]),
        ({"top_p": 0}, [1]),
        ({"min_p": 0.18}, [1, 3, 5, 7, 8, 9]),
        ({"top_k": 5, "top_p": 0.7, "min_p": 0.1}, [1, 3, 5]),
    ],
    ids=str,
)
def test_a_mask_is_the_stated_support(open_kind, kind, params, support):
    rows, support = scattered_rows(3, 40), list(support)
    for row, mode in enumerate([MaskMode.SELECTED, MaskMode.SUPPORT, MaskMode.SUPPORT]):
        set_params(rows, row, mask_mode=mode, **params)
    logits = torch.full((3, 150), -math.inf)  # masks of up to five are lists, and larger ones bitmaps
    logits[:2, :10] = PROBABILITIES.log()
    samples, (selected, whole, broken) = run_details(open_kind(kind), logits, rows, range(3))
    expected = torch.log_softmax(PROBABILITIES[support].log() / (params.get("temperature") or 1), 0)
    assert (selected[1], whole[1], broken[1]) == (support, support, [])
    assert_close(whole[2], expected)
    assert selected[2].tolist() == [whole[2][support.index(samples.ids[0])]]
