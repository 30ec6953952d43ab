"""The suffix drafter's kernels. Ranks that share a batch must draft alike, so no result depends on timing."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

from engine.device.buffers import Batch, Futures, IntParam, RealParam, Rows, Samples, Span, Spans, Suffixes
from engine.device.reference.sampling import gumbel_noise, mix

_ID_BITS, _CERTAIN = Suffixes.ID_BITS, Suffixes.CERTAIN
_ID_MASK = (1 << _ID_BITS) - 1


def learn_suffixes(memory: Suffixes, samples: Samples, batch: Batch, futures: Futures) -> None:
    for output, index in enumerate(batch.output_index[: int(batch.output_count)].tolist()):
        row, end = int(batch.token_rows[index]), int(batch.positions[index]) + 1
        is_kept = batch.rows.ints[row, IntParam.PROMPT_LENGTH] <= end <= futures.lengths[row]
        if not is_kept or samples.logprobs[output].isnan():
            continue
        ids = samples.top_ids[output, : Suffixes.GUESSES] & _ID_MASK
        shares = (samples.top_logprobs[output, : Suffixes.GUESSES].exp() * _CERTAIN).int()
        for entry, key in _entries(memory, batch.rows, row, end):
            if entry[:2].tolist() != key:
                entry[:] = [*key, 0, *[0] * Suffixes.GUESSES]
            entry[2] = seen = min(int(entry[2]) + 1, Suffixes.MOST_SEEN)
            sums = Counter({token: share * (seen - 1) for token, share in _guesses(entry)})
            sums.update(dict(zip(ids.tolist(), shares.tolist(), strict=True)))
            words = [total // seen << _ID_BITS | token for token, total in sums.items() if total >= seen]
            entry[3:] = sorted(words + [0] * Suffixes.GUESSES, reverse=True)[: Suffixes.GUESSES]


def draft_suffixes(memory: Suffixes, rows: Rows, spans: Spans, futures: Futures, most: int) -> None:
    for span in spans.table[: int(spans.count)].tolist():
        if not span[Span.SAMPLES]:
            continue
        row, first, chance = span[Span.ROW], span[Span.END], 1.0
        tokens = rows.tokens[row].numpy()
        matches = _matches(tokens, first)
        for end in range(first, first + most):
            token, its_chance = _guess(memory, rows, row, end, matches)
            chance *= its_chance
            if token < 0 or not chance >= memory.floor:
                break
            tokens[end], futures.ends[row] = token, end + 1
            matches = [(min(size + 1, Suffixes.LONGEST_MATCH), at + 1) for size, at in matches if tokens[at] == token]


def _entries(memory: Suffixes, rows: Rows, row: int, end: int) -> Iterator[tuple[np.ndarray, list[int]]]:
    """In each table, the place for the run of tokens before `end`, and its key."""
    tables = memory.entries.numpy().reshape(Suffixes.TABLES, -1, Suffixes.ENTRY_WORDS)
    scopes = memory.scopes[row].numpy().view(np.uint32).reshape(2, 2, 1)
    for table, (scope, length) in zip(tables, memory.tables.tolist(), strict=True):
        run = rows.tokens[row, max(0, end - length) : end].numpy()[::-1].astype(np.uint32)
        terms = mix(mix(run ^ scopes[scope]) + np.arange(len(run), dtype=np.uint32) + scopes[scope][::-1])
        key = terms.sum(1, dtype=np.uint32)
        yield table[int(key[0]) % len(table)], key.view(np.int32).tolist()


def _guesses(entry: np.ndarray) -> list[tuple[int, int]]:
    return [(word & _ID_MASK, word >> _ID_BITS) for word in entry[3:].tolist() if word]


def _matches(tokens: np.ndarray, end: int) -> list[tuple[int, int]]:
    """Earlier occurrences of the last tokens, as their lengths and ends: for each place the longest, then latest."""
    best: dict[int, tuple[int, int]] = {}
    for at in range(max(1, end - Suffixes.WINDOW), end):
        size = 0
        while size < min(Suffixes.LONGEST_MATCH, at) and tokens[at - 1 - size] == tokens[end - 1 - size]:
            size += 1
        if size:
            place = at % Suffixes.PLACES
            best[place] = max((size, at), best.get(place, (0, 0)))
    return list(best.values())


def _guess(memory: Suffixes, rows: Rows, row: int, end: int, matches: list[tuple[int, int]]) -> tuple[int, float]:
    """The token that the row's own noise draws from the evidence, and the chance that the model draws it too."""
    votes, evidence = Counter[int](), int(memory.match_weights[0])
    for size, at in matches:
        evidence += int(memory.match_weights[size])
        votes[int(rows.tokens[row, at])] += int(memory.match_weights[size]) * _CERTAIN
    for weights, (entry, key) in zip(memory.entry_weights.tolist(), _entries(memory, rows, row, end), strict=True):
        if entry[:2].tolist() == key:
            evidence += weights[entry[2]]
            votes.update({token: share * weights[entry[2]] for token, share in _guesses(entry)})
    if not (ids := sorted(+votes)):
        return -1, 0.0
    ints, draws = rows.ints[row].tolist(), bool(rows.reals[row, RealParam.TEMPERATURE])
    noise = draws * gumbel_noise(ints[IntParam.NOISE_LOW], ints[IntParam.NOISE_HIGH], end, torch.tensor(ids)).numpy()
    shares = np.array([votes[token] / (evidence * _CERTAIN) for token in ids])
    scores = Suffixes.SHARPNESS * np.log(shares) + noise
    winner = int(scores.argmax())
    lead = min(scores[winner] - np.delete(scores, winner).max(initial=-math.inf), Suffixes.WIDEST_LEAD)
    signs = 1, math.log(evidence), math.log(shares[winner]), math.log(1 - shares[winner]), noise[winner], lead
    return ids[winner], 1 / (1 + math.exp(-np.dot(memory.trust[int(draws)].numpy(), signs)))
