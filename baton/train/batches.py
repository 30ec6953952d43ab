"""Packs samples end to end into batches of a head's slots. Slot p reads token p and the states of position p-1."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.train.corpus import Sample

_SIZE_STEP = 128


@dataclass(frozen=True)
class Batch:
    lengths: list[int]  # each sample's slots, which start at position 1
    sample: Tensor  # for each slot, which sample it belongs to
    positions: Tensor
    tokens: Tensor
    previous: Tensor  # the recorded states of the position before
    scored: Tensor  # the slots that hold a reply's tokens; the rest of the fields have a row for each of these
    final: Tensor  # the target's last residual, which decides the next token
    following: Tensor  # the token that did come next


def pack(samples: Sequence[Sample], width: int) -> Batch:
    lengths = [len(each.states) - 1 for each in samples]
    positions = torch.cat([torch.arange(1, length + 1) for length in lengths])
    sample = torch.repeat_interleave(torch.tensor(lengths))
    scored = (positions >= torch.tensor([each.prompt_length for each in samples])[sample]).nonzero()[:, 0]
    scored = scored[: round_size(len(scored))]
    return Batch(
        lengths=lengths,
        sample=sample,
        positions=positions,
        tokens=torch.cat([each.tokens[1:-1] for each in samples]),
        previous=torch.cat([each.states[:-1] for each in samples]),
        scored=scored,
        final=torch.cat([each.states[1:, -width:] for each in samples])[scored],
        following=torch.cat([each.tokens[2:] for each in samples])[scored],
    )


def round_size(rows: int) -> int:
    """torch compiles and keeps a matrix product for every shape that it meets, so we use few."""
    return rows if rows < 4 * _SIZE_STEP else rows - rows % _SIZE_STEP


def batches(samples: Sequence[Sample], slots: int, width: int, seed: int) -> Iterator[Batch]:
    """Shuffled epochs without end. `slots` must hold any one sample; a batch's last sample is cut to fit."""
    shuffler, room = random.Random(seed), slots
    chosen: list[Sample] = []
    while True:
        for tokens, prompt_length, states in shuffler.sample(samples, len(samples)):
            chosen.append(Sample(tokens[: room + 2], prompt_length, states[: room + 1]))
            room -= len(chosen[-1].states) - 1
            if not room:
                yield pack(chosen, width)
                chosen, room = [], slots
