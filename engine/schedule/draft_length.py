"""How many drafts to propose: a fixed number, or whatever is measured to give the most tokens a second."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from engine.schedule.plan import Plan, Result

MOST_ADAPTIVE_STEPS = 8

_COST_SAMPLES = 63
_PROBE_EVERY = 16  # steps between tries of a neighbouring length
_LEAST_GAIN = 1.05  # drafting must promise this much: estimates are noisy, and a batch waits for its slowest row
_NEARLY = 0.99  # a shorter length that promises so much of the best speed is taken instead
_LEAST_EVIDENCE = 24  # first drafts, before a drafter may rest; trials are too rare to undo early bad luck soon
_PROMISING = 0.3  # a first draft that is accepted this often is worth timing at every new batch size
_TRIAL_SHARE = 0.005  # of the time, which a drafter that does not pay may lose in trying again
_TRIAL_STEPS = 4  # the fewest that a trial can afford, so that one miss does not end it


class DraftLength:
    def __init__(self, steps: int = 0, has_kv: bool = True) -> None:
        self._steps, self.has_kv = steps, has_kv

    def choose(self, rows: int, backlog: int = 0) -> int:
        """`backlog` is how many positions the drafter must compute first."""
        return self._steps

    def observe(self, plan: Plan, result: Result) -> None:
        pass


@dataclass
class _Rate:
    """A recent mean, such as the share of drafts that were accepted."""

    value: float
    weight: float = 2.0
    memory: int = 64  # cases that it mostly rests on

    def add(self, total: float, cases: int) -> None:
        if cases:
            self.value += (total - cases * self.value) / (self.weight + cases)
            self.weight = min(self.weight + cases, self.memory)


def _median(weighted: Iterable[tuple[float, float]]) -> float:
    values, weights = zip(*sorted(weighted), strict=True)
    totals = list(accumulate(weights))
    return values[bisect_left(totals, totals[-1] / 2)]


class _DraftCost:
    """What one more draft for each row costs, as a share of a step with none, by batch size.

    Only consecutive steps are compared, since a step's time drifts with the contexts' lengths and the machine's load.
    """

    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[float, float]]] = {}  # with their weights, by the logarithm of the rows
        self._previous = 0, 0.0, 0.0

    def ratio(self, rows: int) -> float:
        size = self._size(rows)
        samples = self._samples.get(size, ())
        guesses = 2 - len(samples) // 3
        return _median([*samples, *[(self._guess(size), 1.0)] * guesses] if guesses > 0 else samples)

    def is_new(self, rows: int) -> bool:
        return len(self._samples.get(self._size(rows), ())) < 8

    def add(self, rows: int, drafts: float, seconds: float) -> bool:
        """Whether that gave a sample. With no rows, it is a step that cannot be compared."""
        (last_rows, last_drafts, last_seconds), self._previous = self._previous, (rows, drafts, seconds)
        if not rows or rows != last_rows or abs(drafts - last_drafts) < 0.25:
            return False
        (few, few_seconds), (many, many_seconds) = sorted([(drafts, seconds), (last_drafts, last_seconds)])
        slope = (many_seconds - few_seconds) / (many - few)
        plain = few_seconds - slope * few
        ratio = max(slope / plain, 0.01) if plain > max(slope / 2, 0) else 2.0
        # The further apart the two lengths are, the less the noise of either time matters.
        self._samples.setdefault(self._size(rows), deque(maxlen=_COST_SAMPLES)).append((ratio, many - few))
        return True

    def _guess(self, size: int) -> float:
        """From the nearest size measured. Drafts get dearer with more rows, as compute takes over from memory."""
        nearest = min(self._samples.keys() - {size}, key=lambda other: abs(other - size), default=None)
        ratio = 0.1 if nearest is None else _median(self._samples[nearest])
        return min(1.0, ratio * 1.25 ** max(0, size - (nearest or 0)))

    @staticmethod
    def _size(rows: int) -> int:
        return round(math.log(max(rows, 1), 1.5))


class _Trials:
    """When to try a drafter that does not pay. Trials spend a share of all time, and what their accepted drafts save.

    So a drafter that has become useful keeps its own trial going, until the rates show it.
    """

    def __init__(self) -> None:
        self._credit = self._plain = 0.0  # in seconds; the second is of a decode step with no drafts
        self._per_position = _Rate(0.0, weight=0.0, memory=1024)  # the drafter's seconds
        self._price: float | None = None  # of the trial that is on

    def affords(self, ratio: float, backlog: int) -> bool:
        least = backlog * self._per_position.value
        price = least + _TRIAL_STEPS * ratio * self._plain
        if self._credit <= (price if self._price is None else least):
            self._price = None
            return False
        self._price = self._price or price
        self._credit = min(self._credit, self._price)  # or it would go on long after its drafts had stopped paying
        return True

    def time(self, plan: Plan, result: Result, plain: float | None) -> None:
        self._plain = plain or self._plain or result.seconds
        self._per_position.add(result.backlog_seconds, plan.backlog_tokens)

    def book(self, plan: Plan, result: Result, saved_steps: float) -> None:
        prompts = sum([work.length for work in plan.work if work.start is not None]) if plan.draft_steps else 0
        spent = result.backlog_seconds + prompts * self._per_position.value
        self._credit += _TRIAL_SHARE * result.seconds + saved_steps * self._plain - spent


class _Choice(NamedTuple):
    best: int
    shorter: int  # the next length down that offers enough fewer drafts for its time to be compared
    ratio: float


class AdaptiveDraftLength(DraftLength):
    """A drafter may stop short of the length, so both offers and acceptances are counted for each depth."""

    def __init__(self, most: int, has_kv: bool = True) -> None:
        super().__init__(most, has_kv)
        self._offered = [_Rate(1.0) for _ in range(most)]  # given that the draft before was offered
        self._accepted = [_Rate(0.6) for _ in range(most)]  # given that the draft before was accepted
        self._cost, self._trials = _DraftCost(), _Trials()
        # Its time over the forward pass's. It may spend that however few drafts it offers, which no ratio shows.
        self._drafting = _Rate(0.0, weight=8.0, memory=8)
        self._best: dict[int, _Choice] = {}  # by rows, until more is learnt
        self._drafted = 0  # the length asked of the step before the one to be observed
        self._since_probe = self._probes = self._rested = 0
        self._rests = False

    def choose(self, rows: int, backlog: int = 0) -> int:
        best, shorter, ratio = self._best_for(rows)
        first = self._accepted[0]
        best = best or int(first.weight < _LEAST_EVIDENCE)
        explores = first.value > _PROMISING and self._cost.is_new(rows)
        self._rests = not (best or explores)
        if self._rests:
            return int(self._trials.affords(max(ratio, self._drafting.value), backlog))
        self._since_probe += 1
        if self._since_probe < (4 if explores else _PROBE_EVERY):
            return best
        self._since_probe, self._probes = 0, self._probes + 1
        return best + 1 if best == 0 or (self._probes % 2 and best < self._steps) else max(shorter, 0)

    def observe(self, plan: Plan, result: Result) -> None:
        drafted, self._drafted = self._drafted, plan.draft_steps
        self._rested = self._rested + 1 if self._rests else 0
        verified = [
            (work, outcome) for work, outcome in zip(plan.work, result.outcomes, strict=True) if work.start is None
        ]
        # Rows with a backlog, or at the end of their reply or of the token budget, say nothing about the drafter.
        roomy = [outcome for work, outcome in verified if work.length > drafted]
        offers, accepts = [each.drafted for each in roomy], [len(each.tokens) - 1 for each in roomy]
        for rates, lengths in ((self._offered, offers), (self._accepted, accepts)):
            for depth in range(drafted):
                rates[depth].add(sum(each > depth for each in lengths), sum(each >= depth for each in lengths))
        rows = len(verified) or 1
        drafts = sum([each.drafted for _, each in verified]) / rows
        compares = len(verified) == len(plan.work) and 4 * len(roomy) >= 3 * rows
        if drafted and compares and result.seconds > result.draft_seconds > 0:
            self._drafting.add(min(result.draft_seconds / (result.seconds - result.draft_seconds), 2 * drafted), 1)
        if self._cost.add(rows * compares, drafts, result.seconds) or drafted:
            self._best.clear()
        extra = max(drafts * self._best_for(rows).ratio, self._drafting.value) if drafted else 0.0
        self._trials.time(plan, result, result.seconds / (1 + extra) if compares else None)
        if self._rested > 2:  # the steps that were in flight are not a trial's
            self._trials.book(plan, result, sum(accepts) / rows - extra)

    def _best_for(self, rows: int) -> _Choice:
        if rows not in self._best:
            ratio = self._cost.ratio(rows)
            tokens = list(accumulate(accumulate((rate.value for rate in self._accepted), mul), initial=1.0))
            drafts = list(accumulate(accumulate((rate.value for rate in self._offered), mul), initial=0.0))
            speeds = [gain / (1 + ratio * offered) for gain, offered in zip(tokens, drafts, strict=True)]
            enough = _NEARLY * max(speeds)
            best = next(length for length, speed in enumerate(speeds) if speed >= enough)
            if min(max(speeds), tokens[best] / (1 + self._drafting.value)) <= _LEAST_GAIN:
                best = 0
            shorter = max((length for length in range(best) if drafts[length] <= drafts[best] - 0.5), default=best - 1)
            self._best[rows] = _Choice(best, shorter, ratio)
        return self._best[rows]
