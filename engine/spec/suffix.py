"""NGRAM, or SUFFIX: drafts what the model said after the same last tokens, in this request and in others.

It remembers the model's top probabilities, and not only its choices. A row's noise is known ahead for every position,
so the drafter draws from them as the model will, and foresees even a token that no earlier reply chose.
"""

import hashlib
import struct
from array import array
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from engine.cache.future_map import FutureMap
from engine.cache.workspace import Workspace
from engine.device.buffers import INT, REAL, IntParam, Suffixes
from engine.device.interface import Device
from engine.layers.decoder import Decoder
from engine.limits import Limits
from engine.schedule.draft_length import AdaptiveDraftFloor, DraftLength, most_suffix_steps
from engine.schedule.plan import Binding, Plan
from engine.spec.drafter import Drafter, DrafterSource, Pass
from engine.weights.loader import upload

_SALT, _PROMPT = range(2)  # a table is shared by all rows with a salt, or by those that also have one prompt
# The weights were fitted to replies of SmolLM2-135M, on the loads of benchmarks/suffix.py.
_TABLES = (  # its scope, the length of its runs, and the weight of an entry that was seen once
    (_SALT, 1, 2.3),
    (_SALT, 2, 2.4),
    (_SALT, 3, 23),
    (_SALT, 6, 77),
    (_SALT, 16, 635),
    (_PROMPT, 1, 5.6),
    (_PROMPT, 2, 19),
    (_PROMPT, 4, 107),
)
_MATCH, _IGNORANCE = 2.15, 3  # the weights of one token's match in the row's own text, and of all that is unknown
_BY_COUNT, _BY_LENGTH = 0.5, 2.5  # the powers by which weights grow. Their sum, times CERTAIN, must fit in an int32.
_TRUST = (-1.4, 0.18, 0.82, -0.79, 0.0, 0.11), (-1.5, 0.15, 0.48, -0.8, 0.17, 0.18)
_FLOOR_STEP = 0.05  # so that most steps need no copy


def open_memory(device: Device, rows: int, slots: int) -> Suffixes:
    memory = Suffixes(device.zeros, rows, slots)
    by_count = [[round(weight * seen**_BY_COUNT) for seen in range(1 + Suffixes.MOST_SEEN)] for *_, weight in _TABLES]
    by_length = [round(_MATCH * size**_BY_LENGTH) for size in range(1, 1 + Suffixes.LONGEST_MATCH)]
    upload(device, torch.tensor([table[:2] for table in _TABLES], dtype=INT), memory.tables)
    upload(device, torch.tensor(by_count, dtype=INT), memory.entry_weights)
    upload(device, torch.tensor([_IGNORANCE, *by_length], dtype=INT), memory.match_weights)
    upload(device, torch.tensor(_TRUST), memory.trust)
    return memory


class SuffixDrafter(Drafter):
    def __init__(self, space: Workspace, memory: Suffixes) -> None:
        self._space, self._memory, self._floor = space, memory, 0.0

    def row_writes(self, plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
        for binding in plan.bindings:
            yield self._memory.scopes[binding.row], torch.tensor(_scopes(binding), dtype=INT)
            if binding.params.top_logprobs < Suffixes.GUESSES:  # the host reads only as many as were asked for
                listed = self._space.batch.rows.ints[binding.row, IntParam.TOP_LOGPROBS, None]
                yield listed, torch.tensor([Suffixes.GUESSES], dtype=INT)
        if plan.draft_steps and abs(plan.draft_floor - self._floor) > _FLOOR_STEP * (1 - plan.draft_floor):
            self._floor = plan.draft_floor
            yield self._memory.floor, torch.tensor([self._floor], dtype=REAL)

    def learning(self, futures: FutureMap) -> list[Pass]:
        space = self._space
        return [partial(space.device.learn_suffixes, self._memory, space.samples, space.batch, futures.slots)]

    def passes(self, futures: FutureMap, steps: int) -> list[Pass]:
        draft, batch = self._space.device.draft_suffixes, self._space.batch
        return [partial(draft, self._memory, batch.rows, batch.spans, futures.slots, steps)] if steps else []


def _scopes(binding: Binding) -> tuple[int, ...]:
    """Keys and slots both follow from these, so without the salt nobody can tell which slots a text takes."""
    of_salt = hashlib.blake2b(binding.salt.encode(errors="surrogatepass"), digest_size=8).digest()
    prompt = array("i", binding.tokens[: binding.prompt_length])
    return struct.unpack("<4i", of_salt + hashlib.blake2b(prompt, key=of_salt, digest_size=8).digest())


class SuffixSource(DrafterSource):
    def __init__(self, steps: int | None, size: int = 10**6, recurrent: bool = False) -> None:
        """`size` is the bytes of its memory."""
        super().__init__(steps, most_suffix_steps(recurrent))
        self._slots = size // (Suffixes.TABLES * Suffixes.ENTRY_WORDS * INT.itemsize)

    def draft_length(self, limits: Limits) -> DraftLength:
        return AdaptiveDraftFloor(self.most_steps, limits.step_tokens) if self.adapts else super().draft_length(limits)

    def load(self, target: Decoder) -> Drafter:
        space = target.space
        return SuffixDrafter(space, open_memory(space.device, space.limits.rows, self._slots))
