"""Replies with the target's hidden states, in files that are mapped and not read: memory does not grow with them."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from baton.train.folder import Folder, State, check_ids, reading, write_tensors
from engine.parts.spec import ModelSpec

_SHARD_BYTES = 1 << 28


class Sample(NamedTuple):
    tokens: Tensor  # a prompt and its reply
    prompt_length: int
    states: Tensor  # [every position but the last, recorded layers * width]


class CorpusWriter:
    """Adds one round's shards to `state`, and deletes older rounds' to stay within its share of the disk."""

    def __init__(self, folder: Folder, state: State, most_bytes: int) -> None:
        self._folder, self._state = folder, state
        self._room = min(most_bytes, (shutil.disk_usage(folder.path).free + self._bytes(state.first_shard)) // 2)
        self._fresh_bytes = self._bytes(state.first_fresh_shard)
        self._pending: list[Sample] = []
        self._pending_bytes = 0

    @property
    def shard_is_full(self) -> bool:
        return self._pending_bytes >= min(_SHARD_BYTES, self._room // 8)

    @property
    def is_full(self) -> bool:
        return self._fresh_bytes + self._pending_bytes >= self._room

    def add(self, sample: Sample) -> None:
        self._pending.append(sample)
        self._pending_bytes += sample.states.nbytes

    def flush(self) -> None:
        state, folder, samples = self._state, self._folder, self._pending
        if not samples:
            return
        shard = {
            "lengths": torch.tensor([len(each.tokens) for each in samples]),
            "prompt_lengths": torch.tensor([each.prompt_length for each in samples]),
            "tokens": torch.cat([each.tokens for each in samples]),
            "states": torch.cat([each.states for each in samples]),
        }
        write_tensors(folder.shard(state.shards), shard)
        state.shards += 1
        self._pending, self._pending_bytes, self._fresh_bytes = [], 0, self._bytes(state.first_fresh_shard)
        while state.first_shard < state.first_fresh_shard and self._bytes(state.first_shard) > self._room:
            state.first_shard += 1
            folder.save(state)
            folder.shard(state.first_shard - 1).unlink()

    def _bytes(self, first: int) -> int:
        return sum(self._folder.shard(number).stat().st_size for number in range(first, self._state.shards))


def read_shard(path: Path, target: ModelSpec, layers: int) -> list[Sample]:
    """`layers` is how many were recorded."""
    with reading(path) as shard:
        lengths, prompts, tokens, states = (shard[key] for key in ("lengths", "prompt_lengths", "tokens", "states"))
        check_ids(lengths, target.max_positions + 1)
        check_ids(prompts, target.max_positions)
        check_ids(tokens, target.vocab_size)
        have_replies = prompts.shape == lengths.shape and ((prompts > 0) & (prompts < lengths - 1)).all()
        if not have_replies or (states.shape[1:], states.dtype) != ((layers * target.hidden_size,), torch.bfloat16):
            raise ValueError
        return list(map(Sample, tokens.split(lengths.tolist()), prompts.tolist(), states.split((lengths - 1).tolist())))
