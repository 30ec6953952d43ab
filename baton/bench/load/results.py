"""What happened to each request, and the figures for a whole run. The work follows bursts, never tokens."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.settings import SettingsGroup, setting

Floats = NDArray[np.float64]


class Result:
    """Times are seconds on any one clock."""

    __slots__ = ("cached_tokens", "counts", "ended", "error", "input_tokens", "sent", "times")

    def __init__(self, sent: float, input_tokens: int) -> None:
        self.sent = self.ended = sent
        self.input_tokens = input_tokens
        self.cached_tokens = 0
        self.times = array("d")
        self.counts = array("i")
        self.error: str | None = None

    def add(self, now: float, tokens: int) -> None:
        """A burst: one or more tokens that arrived together."""
        self.times.append(now)
        self.counts.append(tokens)
        self.ended = now

    def fail(self, now: float, reason: str) -> None:
        self.ended, self.error = now, reason

    @property
    def output_tokens(self) -> int:
        return sum(self.counts)


class Targets(SettingsGroup):
    """A request is good if it completes within every target that is set."""

    ttft_ms: float | None = setting(None, "Goodput target: a request's time to its first token.", positive=True)
    tpot_ms: float | None = setting(None, "Goodput target: a request's mean time for each later token.", positive=True)
    gap_ms: float | None = setting(None, "Goodput target: a request's longest wait between tokens.", positive=True)
    e2e_ms: float | None = setting(None, "Goodput target: a request's time to its last token.", positive=True)


@dataclass(frozen=True)
class Spread:
    """A percentile is the least value that so many of the samples do not exceed, so it was really seen."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Floats, weights: NDArray[Any] | None = None) -> "Spread | None":
        if not len(values):
            return None
        weights = np.ones(len(values), np.int64) if weights is None else weights
        order = np.argsort(values)
        reached = np.cumsum(weights[order], dtype=np.int64)
        places = np.searchsorted(100 * reached, reached[-1] * np.array([50, 90, 99, 100]))
        mean = math.fsum((values * weights).tolist()) / int(reached[-1])  # exact, so the same in any order
        return cls(*(_rounded(each) for each in (mean, *values[order[places]].tolist())))


@dataclass(frozen=True)
class Summary:
    """Tokens and latencies are those of completed requests. A failed one adds only its time."""

    requests: int
    completed: int
    failed: int
    failures: dict[str, int]
    seconds: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    good_requests: int
    good_share: float
    goodput: float  # good requests a second
    ttft_ms: Spread | None
    itl_ms: Spread | None  # over tokens: those of a burst share the wait for it
    gap_ms: Spread | None  # over the waits between bursts
    tpot_ms: Spread | None  # over requests
    e2e_ms: Spread | None


def summarize(results: Sequence[Result], targets: Targets | None = None) -> Summary:
    done = [each for each in results if each.error is None and each.times]
    failures = Counter(each.error or "no tokens" for each in results if each.error is not None or not each.times)
    seconds = max(each.ended for each in results) - min(each.sent for each in results) if results else 0.0
    latencies, gaps, counts = _latencies(done)
    good = np.ones(len(done), bool)
    for name, values in latencies.items():
        if (target := getattr(targets, name, None)) is not None:
            good &= ~(values > target)  # a reply of one burst has NaN between its tokens, which misses no target
    input_tokens, output_tokens = sum(each.input_tokens for each in done), sum(each.output_tokens for each in done)
    good_requests = int(good.sum())

    def per_second(count: int) -> float:
        return _rounded(count / seconds) if seconds else 0.0

    return Summary(
        requests=len(results),
        completed=len(done),
        failed=len(results) - len(done),
        failures=dict(sorted(failures.items())),
        seconds=_rounded(seconds),
        input_tokens=input_tokens,
        cached_tokens=sum(each.cached_tokens for each in done),
        output_tokens=output_tokens,
        requests_per_second=per_second(len(done)),
        input_tokens_per_second=per_second(input_tokens),
        output_tokens_per_second=per_second(output_tokens),
        good_requests=good_requests,
        good_share=_rounded(good_requests / len(results)) if results else 0.0,
        goodput=per_second(good_requests),
        ttft_ms=Spread.of(latencies["ttft_ms"]),
        itl_ms=Spread.of(gaps / counts, counts),
        gap_ms=Spread.of(gaps),
        tpot_ms=Spread.of(latencies["tpot_ms"][~np.isnan(latencies["tpot_ms"])]),
        e2e_ms=Spread.of(latencies["e2e_ms"]),
    )


def _latencies(done: list[Result]) -> tuple[dict[str, Floats], Floats, NDArray[np.intc]]:
    """Each request's figure for each target; and for every burst but a request's first, its wait and its size."""
    times = 1000 * np.frombuffer(b"".join(each.times for each in done), np.float64)
    counts = np.frombuffer(b"".join(each.counts for each in done), np.intc)
    sent = 1000 * np.array([each.sent for each in done], np.float64)
    bursts = np.array([len(each.times) for each in done], np.int64)
    first = np.cumsum(bursts) - bursts
    last = first + bursts - 1
    gaps = np.diff(times, prepend=0.0)
    gaps[first] = np.nan
    later_tokens = np.add.reduceat(counts, first) - counts[first]
    latencies = {
        "ttft_ms": times[first] - sent,
        "tpot_ms": (times[last] - times[first]) / np.where(later_tokens, later_tokens, np.nan),
        "gap_ms": np.fmax.reduceat(gaps, first),
        "e2e_ms": times[last] - sent,
    }
    return latencies, np.delete(gaps, first), np.delete(counts, first)


def _rounded(value: float) -> float:
    return round(value, 6)
