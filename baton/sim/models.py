"""What stands in for a model: one that does as little as it can, and one that checks every page that it reads."""

import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from engine.grammar.errors import MatcherLostError
from engine.limits import Limits
from engine.request import Token
from engine.schedule.plan import Binding, Masks, Outcome, Plan, Work

VOCAB = 12  # of the checked model
_DRAFT = -1  # in a slot whose token was never committed


class Violation(AssertionError):
    """One of the engine's promises was broken."""


class Resolved(NamedTuple):
    """What only the device knows about each of a plan's rows."""

    starts: list[int]
    lengths: list[int]
    accepted: list[int]


class BlankModel:
    """Its pages hold nothing, and every token of a reply is the request's seed."""

    weights = 0

    def __init__(self, vocab_size: int, page_bytes: int = 1, rolling_page_bytes: int = 0) -> None:
        self.page_bytes, self.rolling_page_bytes = page_bytes, rolling_page_bytes
        self._vocab_size = vocab_size
        self._plain: dict[int, Outcome] = {}  # each row's outcome of a step without drafts

    def run(self, plan: Plan, rows: Resolved, masks: Masks) -> list[Outcome]:
        plain = self._plain
        for binding in plan.bindings:
            plain[binding.row] = Outcome([Token(binding.params.seed % self._vocab_size, 0.0)], [], 0)
        return [
            plain[work.row] if length == 1 and work.start is None else self._outcome(work, length, accepted)
            for work, length, accepted in zip(plan.work, rows.lengths, rows.accepted, strict=True)
        ]

    def read_pages(self, pages: Sequence[int], rolling: bool) -> memoryview:
        return memoryview(bytes(len(pages) * (self.rolling_page_bytes if rolling else self.page_bytes)))

    def write_pages(self, pages: Sequence[int], data: memoryview, rolling: bool) -> None:
        pass

    def lose_pages(self) -> None:
        pass

    def _outcome(self, work: Work, length: int, accepted: int) -> Outcome:
        token = self._plain[work.row].tokens
        if work.start is None:
            return Outcome(token * (1 + accepted), [], length - 1)
        return Outcome(token * work.samples, token * (work.outputs - work.samples), 0)


def hash_on(state: int, token: int) -> int:
    return zlib.crc32(bytes((token,)), state)


def hashes_of(tokens: Iterable[int], adapter: str = "") -> list[int]:
    """One for each prefix. An adapter's id is a number, and changes them all."""
    return list(accumulate(tokens, hash_on, initial=1 + int(adapter or 0)))[1:]


def token_after(prefix_hash: int, seed: int, weights: int = 0) -> Token:
    return Token((prefix_hash // 7 + seed + weights) % VOCAB, -float(prefix_hash % 1000 + 1000 * weights))


def experts_of(prefix_hash: int, weights: int = 0) -> bytes:
    """The row of a prefix's last token."""
    return (prefix_hash ^ weights).to_bytes(4, "little")


@dataclass
class _Row:
    binding: Binding
    tokens: list[int]
    hashes: list[int]
    slots: list[int]  # what its pages must hold, as far as it has been given any
    table: list[int] = field(default_factory=list)
    rolling: dict[int, int] = field(default_factory=dict)


def _state(row: _Row, slot: int) -> int:
    """The recurrent state after a slot's token. It remembers if the row began under other weights."""
    return slot if slot >> 32 == row.slots[0] >> 32 else ~slot


class CheckedModel:
    """A KV slot holds a hash of the tokens up to it and the number of the weights, and a token follows from both.

    Each step compares all that a row reads with what it should be, so a page that is missing, stale, shared wrongly or
    overwritten fails there, before it becomes a wrong token. A window's pages hold the same, and a recurrent state is
    the slot of its last token.
    """

    def __init__(self, limits: Limits) -> None:
        self.page_bytes = 8 * limits.page_size
        self.weights = 0
        self.kv = [[0] * limits.page_size for _ in range(limits.pages)]
        rolling_slots = limits.page_size if limits.window else limits.recurrent
        self.rolling_page_bytes = 8 * rolling_slots
        self.rolling = [[0] * rolling_slots for _ in range(limits.rolling_pages)]
        self._limits = limits
        self._rows: dict[int, _Row] = {}

    def run(self, plan: Plan, rows: Resolved, masks: Masks) -> list[Outcome]:
        if plan.tokens > self._limits.step_tokens or sum(work.outputs for work in plan.work) > self._limits.outputs:
            raise Violation("a step is larger than the device's buffers")
        for binding in plan.bindings:
            hashes = hashes_of(binding.tokens, binding.params.adapter)
            slots = [self.weights << 32 | each for each in hashes]
            self._rows[binding.row] = _Row(binding, list(binding.tokens), hashes, slots)
        for row, offset, pages in plan.mappings:
            if offset != len(self._rows[row].table):
                raise Violation(f"row {row}'s page table has a gap")
            self._rows[row].table += pages
        for row, offset, pages in plan.rolling_mappings:
            self._rows[row].rolling.update(enumerate(pages, offset))
        if [self._rows[work.row].binding.params.adapter for work in plan.work] != (
            plan.adapters or [""] * len(plan.work)
        ):
            raise Violation("a row is computed with another adapter than its request's")
        return [
            self._work(work, start, length, accepted, plan.draft_steps, masks.get(index))
            for index, (work, start, length, accepted) in enumerate(zip(plan.work, *rows, strict=True))
        ]

    def read_pages(self, pages: Sequence[int], rolling: bool) -> memoryview:
        memory = self.rolling if rolling else self.kv
        return memoryview(array("q", chain.from_iterable(map(memory.__getitem__, pages))).tobytes())

    def write_pages(self, pages: Sequence[int], data: memoryview, rolling: bool) -> None:
        memory, slots = self.rolling if rolling else self.kv, data.cast("q").tolist()
        size = len(memory[0])
        for index, page in enumerate(pages):
            memory[page] = slots[index * size : (index + 1) * size]

    def lose_pages(self) -> None:
        for page in chain(self.kv, self.rolling):
            page[:] = [0] * len(page)

    def _work(self, work: Work, start: int, length: int, accepted: int, drafts: int, mask: bytes | None) -> Outcome:
        row, end = self._rows[work.row], start + length
        if self._slots(row.table)[:start] != row.slots[:start]:
            raise Violation(f"row {work.row} reads a page that is not its prefix's, or not of its weights")
        self._read_rolling(row, start)
        if mask and mask[:4] != zlib.crc32(bytes(row.tokens[row.binding.prompt_length :])).to_bytes(4, "little"):
            raise Violation(f"row {work.row}'s matcher has not consumed each committed token once")
        new = [self._sample(row) for _ in range(1 + accepted if work.samples else 0)]
        final = start + len(new) if work.start is None else end
        # A drafter writes as far as its last draft.
        reach = max(end, final + 1 + drafts) if work.samples and self._limits.drafts else end
        row.slots[start:] = [self.weights << 32 | each for each in row.hashes[start:]]
        self._write(row, start, row.slots[start:final] + [_DRAFT] * (reach - final))
        self._write_rolling(row, start, row.slots[start:final] + [_DRAFT] * (end - final), final)
        routed = row.hashes[start:final] if row.binding.params.experts_from is not None else ()
        experts = tuple(experts_of(each, self.weights) for each in routed)
        if work.start is None:
            return Outcome(new, [], length - 1, experts)
        scored = range(end - work.outputs, end - work.samples)
        scores = [Token(row.tokens[at + 1], token_after(row.hashes[at], 0, self.weights).logprob) for at in scored]
        return Outcome(new, scores, 0, experts)

    def _sample(self, row: _Row) -> Token:
        token = token_after(row.hashes[-1], row.binding.params.seed, self.weights)
        row.tokens.append(token.id)
        row.hashes.append(hash_on(row.hashes[-1], token.id))
        return token

    def _write(self, row: _Row, start: int, slots: list[int]) -> None:
        size = self._limits.page_size
        if start + len(slots) > min(len(row.table) * size, self._limits.row_length):
            raise Violation(f"row {row.binding.row} writes past the pages that were reserved for it")
        for position, slot in enumerate(slots, start):
            self.kv[row.table[position // size]][position % size] = slot

    def _read_rolling(self, row: _Row, start: int) -> None:
        size, window = self._limits.page_size, self._limits.window
        if window:
            seen = range(max(0, start + 1 - window), start)
            if [self._rolling_page(row, at // size)[at % size] for at in seen] != row.slots[seen.start : start]:
                raise Violation(f"row {row.binding.row} reads a window that was freed, or is not its own")
        elif row.binding.state and start:
            slot, first = row.binding.state
            state = self._rolling_page(row, start // size - 1) if start == first else self.rolling[slot]
            if state != [_state(row, row.slots[start - 1])]:
                raise Violation(f"row {row.binding.row} goes on from a recurrent state that is not its prefix's")

    def _write_rolling(self, row: _Row, start: int, slots: list[int], final: int) -> None:
        size = self._limits.page_size
        if self._limits.window:
            for position, slot in enumerate(slots, start):
                self._rolling_page(row, position // size)[position % size] = slot
        elif row.binding.state:
            self.rolling[row.binding.state[0]] = [_state(row, row.slots[final - 1])]
            for after, slot in enumerate(slots, start + 1):
                if after % size == 0 and row.rolling.get(after // size - 1) != -1:
                    self._rolling_page(row, after // size - 1)[0] = _state(row, slot)

    def _rolling_page(self, row: _Row, index: int) -> list[int]:
        if row.rolling.get(index, -1) < 0:
            raise Violation(f"row {row.binding.row} touches a rolling page that it was never given")
        return self.rolling[row.rolling[index]]

    def _slots(self, pages: Sequence[int]) -> list[int]:
        return list(chain.from_iterable(map(self.kv.__getitem__, pages)))


Model = BlankModel | CheckedModel


class HashingMatcher:
    """Its mask is a hash of the tokens that it has consumed, for the checked model to compare with the reply."""

    def __init__(self, is_lost: Callable[[], bool] = lambda: False) -> None:
        self._hash, self._is_lost, self._has_masked = 0, is_lost, False

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens and self._has_masked and self._is_lost():
            raise MatcherLostError
        self._hash = zlib.crc32(bytes([token % 256 for token in tokens]), self._hash)

    def fill(self, masks: np.ndarray, drafts: Sequence[int]) -> None:
        masks.view(np.uint32)[0, 0], self._has_masked = self._hash, True
