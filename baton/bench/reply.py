"""Reads one streamed reply in OpenAI's format, and counts its tokens. It does no I/O."""

import math
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from baton.bench.load.results import Result

_LONGEST_LINE = 1 << 26


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Reply:
    """`result` grows as the stream is fed, and is final after `close` or `fail`."""

    def __init__(self, result: Result, max_tokens: int | None = None) -> None:
        self.result = result
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.detail = ""  # of a failure, in the server's words
        self.counted_chunks = False  # the server gave no way to count tokens
        self._max_tokens = max_tokens
        self._texts: list[str] = []
        self._unread = b""
        self._finished_at: float | None = None
        self._counted = self._total = 0
        self._guesses: list[tuple[float, int]] = []  # the time and text length of each chunk of unknown size

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def feed(self, now: float, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _LONGEST_LINE:
            self.fail(now, "malformed event", "a line without an end")
        for line in lines:
            if line.startswith(b"data:"):
                self._event(now, line[5:].strip())
            elif line.startswith(b"error:"):
                self.fail(now, "error event", line[6:].decode(errors="replace"))

    def close(self, now: float) -> None:
        if self._unread.rstrip().endswith((b"}", b"[DONE]")):
            self.feed(now, b"\n")
        if self._finished_at is None:
            self.fail(now, "cut stream", "it ended with neither a finish_reason nor [DONE]")
        elif self.result.error is None:
            self._settle(self._finished_at)

    def fail(self, now: float, reason: str, detail: str = "") -> None:
        if self.result.error is None:
            self.result.fail(now, reason)
            self.detail = detail

    def _event(self, now: float, data: bytes) -> None:
        if data == b"[DONE]":
            self._finished_at = now if self._finished_at is None else self._finished_at
        elif data:
            try:
                chunk = _decode(data)
                if chunk.error or chunk.object == "error":
                    self.fail(now, "error event", error_message(data))
                else:
                    self._chunk(now, chunk)
            except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                self.fail(now, "malformed event", str(error))

    def _chunk(self, now: float, chunk: _Chunk) -> None:
        running = 0
        if usage := chunk.usage:
            running = usage.completion_tokens or 0
            self._total = max(self._total, running)
            self.result.input_tokens = usage.prompt_tokens or self.result.input_tokens
            if usage.prompt_tokens_details:
                self.result.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        text = written = choice.text or ""
        if delta := choice.delta:
            text = delta.content or ""
            written = text + (delta.reasoning_content or delta.reasoning or "")
        self._texts.append(text)
        self.token_ids += choice.token_ids or ()
        if (running or choice.token_ids) and not self._guesses:
            self._add(now, (running or len(self.token_ids)) - self._counted)
        elif written or (choice.text is not None and not choice.finish_reason and not usage):  # a token may be blank
            self._guesses.append((now, len(written)))
            self._add(now, 1)
        if choice.finish_reason:
            self.finish_reason, self._finished_at = choice.finish_reason, now
            if choice.finish_reason in ("abort", "error"):
                self.fail(now, "aborted", f"its finish_reason is {choice.finish_reason}")

    def _add(self, now: float, tokens: int) -> None:
        """Chunks that one read delivers are one burst."""
        if tokens > 0:
            self._counted += tokens
            if self.result.times and self.result.times[-1] == now:
                self.result.counts[-1] += tokens
            else:
                self.result.add(now, tokens)

    def _settle(self, finished_at: float) -> None:
        """Makes the bursts add up to the server's own count."""
        total = self._total or (self._max_tokens if self.finish_reason == "length" else None)
        if not total:
            self.counted_chunks = bool(self._guesses)
        elif total >= 1 << 31:
            self.fail(finished_at, "malformed event", f"its usage has {total} tokens")
        elif not self._guesses:
            self._add(finished_at, total - self._counted)
        elif total != self._counted:
            del self.result.times[:], self.result.counts[:]
            times, lengths = zip(*self._guesses, strict=True)
            for time, tokens in zip(times, _divide(total, lengths), strict=True):
                self._add(time, tokens)


def _divide(total: int, lengths: tuple[int, ...]) -> list[int]:
    """A token for each chunk, and the rest by the length of its text. If they are too few, the first text gets one."""
    least, rounded = (1, round) if total > len(lengths) else (0, math.ceil)
    reached = list(accumulate(lengths if any(lengths) else [1] * len(lengths), initial=0))
    bounds = (rounded((total - least * len(lengths)) * each / reached[-1]) for each in reached)
    return [least + after - before for before, after in pairwise(bounds)]


def error_message(body: bytes) -> str:
    """From OpenAI's envelope, or else the body as it is."""
    try:
        found = msgspec.json.decode(body)
        for key in ("error", "message", "detail"):
            found = found.get(key, found) if isinstance(found, dict) else found
        return str(found)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return body.decode(errors="replace")
