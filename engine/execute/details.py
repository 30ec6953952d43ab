"""Brings sampling masks and probed logprobs to the host. A step with no row that asks for them copies nothing."""

import math

import numpy as np
import torch

from engine.cache.workspace import Workspace
from engine.device.buffers import INT, Details
from engine.request import SamplingParams, Token
from engine.schedule.plan import Plan


class DetailReader:
    def __init__(self, space: Workspace, vocab_size: int) -> None:
        self.details = Details(space.device.zeros, space.limits.outputs, vocab_size)
        self._stream, self._vocab_size = space.device.forward_stream, vocab_size
        self._asking: dict[int, SamplingParams] = {}  # by row

    def download(self, plan: Plan) -> "DetailCopy | None":
        """Call this for every plan, after its sampling is queued."""
        for binding in plan.bindings:
            self._asking.pop(binding.row, None)
            if binding.params.mask or binding.params.probe_ids:
                self._asking[binding.row] = binding.params
        if not self._asking:
            return None
        asking = {work.row: self._asking[work.row] for work in plan.work if work.row in self._asking}
        words = sum(
            work.outputs * len(params.probe_ids)
            + (work.outputs if work.start is None else work.samples) * self._most_mask_words(params)
            for work in plan.work
            if (params := asking.get(work.row))
        )
        if not words:
            return None
        copy = DetailCopy(asking, sum(work.outputs for work in plan.work), words, self.details.bitmap_words)
        self._stream.copy(copy.starts, self.details.starts[: len(copy.starts)])
        self._stream.copy(copy.words, self.details.words[:words])
        return copy

    def _most_mask_words(self, params: SamplingParams) -> int:
        if not params.mask:
            return 0
        size = min(params.top_k or self._vocab_size, self._vocab_size) if params.temperature else 1
        return 1 + min(size, self.details.bitmap_words) + (size if params.mask == "support" else 1)


class DetailCopy:
    """One step's records, valid from its `publish_ready` on."""

    def __init__(self, asking: dict[int, SamplingParams], outputs: int, words: int, bitmap_words: int) -> None:
        self.asking = asking
        self.starts, self.words = torch.empty(outputs, dtype=INT), torch.empty(words, dtype=INT)
        self._starts, self._words, self._bitmap_words = self.starts.numpy(), self.words.numpy(), bitmap_words

    def added_to(self, token: Token, row: int, output: int, sampled: bool) -> Token:
        params = self.asking[row]
        masked = sampled and params.mask
        if math.isnan(token.logprob) or not (masked or params.probe_ids):
            return token
        record = self._words[self._starts[output] :]
        probes, record = record[: len(params.probe_ids)].tobytes(), record[len(params.probe_ids) :]
        if not masked:
            return Token(token.id, token.logprob, token.top, probes=probes)
        size = int(record[0])
        end = 1 + min(size, self._bitmap_words)
        members = record[1:end] if size <= self._bitmap_words else _ids_in(record[1:end])
        logprobs = record[end : end + (size if params.mask == "support" else 1)]
        return Token(token.id, token.logprob, token.top, members.tobytes(), logprobs.tobytes(), probes)


def _ids_in(bitmap: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(bitmap.view(np.uint8), bitorder="little").view(bool)).astype(np.int32)
