"""Sampling by position: a token is argmax(processed logits + noise), and the noise has no state."""

import math

import numpy as np
import torch
from torch import Tensor

from engine.device.buffers import INT, Batch, Details, IntParam, MaskMode, RealParam, Rows, Samples


def restrict(logits: Tensor, allowed: Tensor, outputs: Tensor, count: Tensor) -> None:
    ids = torch.arange(logits.shape[1])
    for i in range(int(count)):
        logits[outputs[i], (allowed[i, ids // 32] >> ids % 32) & 1 == 0] = -math.inf


def sample(out: Samples, logits: Tensor, batch: Batch, details: Details | None = None) -> None:
    """An output with a NaN, +inf or no finite logit gets token 0 and a NaN logprob."""
    rows, recorded = batch.rows, 0
    for i, index in enumerate(batch.output_index[: int(batch.output_count)].tolist()):
        row, position = int(batch.token_rows[index]), int(batch.positions[index]) + 1
        ints, reals = rows.ints[row].tolist(), rows.reals[row].tolist()
        in_prompt = position < ints[IntParam.PROMPT_LENGTH]
        scores = logits[i] if in_prompt else _processed(logits[i], rows, row, position)
        if not scores.max().isfinite():
            out.ids[i], out.logprobs[i] = 0, math.nan
            continue
        scores = scores - scores.max()
        if not in_prompt and reals[RealParam.TEMPERATURE]:
            scores = scores / reals[RealParam.TEMPERATURE]
        logprobs = torch.log_softmax(scores.double(), dim=0)
        ranked = torch.sort(scores, descending=True, stable=True).indices  # ties go to the lowest id
        if in_prompt:
            token = int(rows.tokens[row, position])
        elif reals[RealParam.TEMPERATURE] == 0:
            token, support = int(ranked[0]), ranked[:1]
        else:
            support = _truncated(ranked, logprobs, ints, reals).sort().values
            noise = gumbel_noise(ints[IntParam.NOISE_LOW], ints[IntParam.NOISE_HIGH], position, support)
            token = int(support[(scores[support] + noise).argmax()])
        out.ids[i], out.logprobs[i] = token, logprobs[token]
        top = ranked[: ints[IntParam.TOP_LOGPROBS]]
        out.top_ids[i, : len(top)] = top
        out.top_logprobs[i, : len(top)] = logprobs[top]
        masked = ints[IntParam.MASK_MODE] and not in_prompt
        if details and (masked or ints[IntParam.PROBE_COUNT]):
            record = _words(logprobs[rows.probe_ids[row, : ints[IntParam.PROBE_COUNT]]])
            if masked:
                record = torch.cat([record, *_mask(scores, support, token, ints[IntParam.MASK_MODE], details)])
            details.starts[i], details.words[recorded : recorded + len(record)] = recorded, record
            recorded += len(record)


def gumbel_noise(low: int, high: int, position: int, token_ids: Tensor) -> Tensor:
    """The noise for each of `token_ids` as the token at `position`, under the key (low, high)."""
    key_low, key_high, at = np.array([[low], [high], [position]]).astype(np.uint32)
    first = mix(mix(at ^ key_low) + key_high)
    second = mix(mix(at ^ key_high) + first) ^ key_low
    bits = mix(mix(token_ids.numpy().astype(np.uint32) ^ first) + second)
    # Floats are finest near 0, so small uniforms make the large noise that gives rare tokens their chance.
    uniform = np.minimum((bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-32), np.float32(1 - 2**-24))
    return torch.from_numpy(-np.log(-np.log1p(-uniform.astype(np.float64)))).float()


def mix(x: np.ndarray) -> np.ndarray:
    """A bijection on 32 bits in which each input bit flips half of the output (Wellons's lowbias32)."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _processed(logits: Tensor, rows: Rows, row: int, position: int) -> Tensor:
    ints, reals = rows.ints[row].tolist(), rows.reals[row].tolist()
    scores = logits.clone()
    # Earlier drafts are in the row already, so they are counted too.
    history = rows.tokens[row, :position].long()
    seen, penalty = history[ints[IntParam.REPETITION_START] :].unique(), reals[RealParam.REPETITION_PENALTY]
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    emitted, counts = history[ints[IntParam.PROMPT_LENGTH] :].unique(return_counts=True)
    scores[emitted] -= counts * reals[RealParam.FREQUENCY_PENALTY] + reals[RealParam.PRESENCE_PENALTY]
    biased = ints[IntParam.BIAS_COUNT]
    scores[rows.bias_ids[row, :biased]] += rows.bias_values[row, :biased]
    if position < ints[IntParam.MIN_LENGTH]:
        scores[rows.stop_ids[row, : ints[IntParam.STOP_COUNT]]] = -math.inf
    return scores


def _truncated(ranked: Tensor, logprobs: Tensor, ints: list[int], reals: list[float]) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. The likeliest token always stays."""
    ranked = ranked[: ints[IntParam.TOP_K] or None]
    probabilities = logprobs[ranked].exp()
    keep = probabilities >= reals[RealParam.MIN_P] * probabilities[0]
    if reals[RealParam.TOP_P] < 1:
        mass_before = probabilities.cumsum(0) - probabilities
        keep &= mass_before < reals[RealParam.TOP_P] * probabilities.sum()
    keep &= logprobs[ranked] > -math.inf
    keep[0] = True
    return ranked[keep]


def _mask(scores: Tensor, support: Tensor, token: int, mode: int, details: Details) -> list[Tensor]:
    members = support.to(INT)
    if len(support) > details.bitmap_words:
        bits = np.isin(np.arange(32 * details.bitmap_words), support.numpy())
        members = torch.from_numpy(np.packbits(bits, bitorder="little").view(np.int32))
    logprobs = torch.log_softmax(scores[support].double(), dim=0)
    reported = logprobs if mode == MaskMode.SUPPORT else logprobs[support == token]
    return [torch.tensor([len(support)], dtype=INT), members, _words(reported)]


def _words(reals: Tensor) -> Tensor:
    return reals.float().view(INT)
