"""How many drafts to propose: a fixed number, or whatever is measured to give the most tokens a second."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from statistics import median

from engine.schedule.plan import Plan, Result

MOST_ADAPTIVE_STEPS, MOST_STEPS = 8, 16

_MEMORY = 64  # trials that a rate mostly rests on
_COST_SAMPLES = 15
_PROBE_EVERY = 16  # steps between tries of a neighbouring length
_MOST_PATIENCE = 4  # times the usual wait for a probe, after several in a row that did not pay
_LEAST_GAIN = 1.05  # drafting must promise this much: estimates are noisy, and a batch waits for its slowest row

_RECENT = 0.99  # what a step leaves of the averages over earlier ones
_FADING = 0.95  # and of the longest draft
_STRAGGLING = 0.4  # drafts spread a batch's rows apart, and the steps of those left behind are less efficient
_HIGHEST_FLOOR = 0.9  # where drafts cost more than this, it only probes
_CREDIT = 4.0  # plain steps' worth of time that drafts may lose before their chances are doubted
_FORGIVENESS = 0.0005  # of what they lost, in each step


def most_suffix_steps(recurrent: bool) -> int:
    """Only a row that is sure of them gets so many. A recurrent model sets much memory aside for each."""
    return MOST_ADAPTIVE_STEPS if recurrent else MOST_STEPS


class DraftLength:
    floor = 0.1  # for the step just chosen: the least chance of being accepted that makes a draft worth verifying

    def __init__(self, steps: int = 0) -> None:
        self._steps = steps

    def choose(self, rows: int) -> int:
        return self._steps

    def observe(self, plan: Plan, result: Result) -> None:
        pass


@dataclass
class _Rate:
    """The recent share of trials that succeeded."""

    value: float
    weight: float = 2.0

    def add(self, successes: int, trials: int) -> None:
        if trials:
            self.value += (successes - trials * self.value) / (self.weight + trials)
            self.weight = min(self.weight + trials, _MEMORY)


class _DraftCost:
    """What one more draft for each row costs, as a share of a step with none, by batch size.

    Only consecutive steps are compared, since a step's time drifts with the contexts' lengths and the machine's load.
    """

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}  # by the logarithm of the rows
        self._previous = 0, 0.0, 0.0

    def ratio(self, rows: int) -> float:
        size = self._size(rows)
        samples = self._samples.get(size, ())
        return median([*samples, *[self._guess(size)] * (2 - len(samples) // 3)])

    def is_new(self, rows: int) -> bool:
        return len(self._samples.get(self._size(rows), ())) < 4

    def observe(self, plan: Plan, result: Result) -> None:
        """A step that computes a prompt cannot be compared."""
        rows = len(plan.work) if all(work.start is None for work in plan.work) else 0
        drafts, seconds = sum(each.drafted for each in result.outcomes) / max(rows, 1), result.seconds
        (last_rows, last_drafts, last_seconds), self._previous = self._previous, (rows, drafts, seconds)
        if not rows or rows != last_rows or abs(drafts - last_drafts) < 0.25:
            return
        (few, few_seconds), (many, many_seconds) = sorted([(drafts, seconds), (last_drafts, last_seconds)])
        slope = (many_seconds - few_seconds) / (many - few)
        plain = few_seconds - slope * few
        ratio = max(slope / plain, 0.01) if plain > max(slope / 2, 0) else 2.0
        self._samples.setdefault(self._size(rows), deque(maxlen=_COST_SAMPLES)).append(ratio)

    def _guess(self, size: int) -> float:
        """From the nearest size measured. Drafts get dearer with more rows, as compute takes over from memory."""
        nearest = min(self._samples.keys() - {size}, key=lambda other: abs(other - size), default=None)
        ratio = 0.1 if nearest is None else median(self._samples[nearest])
        return min(1.0, ratio * 1.25 ** max(0, size - (nearest or 0)))

    @staticmethod
    def _size(rows: int) -> int:
        return round(math.log(max(rows, 1), 1.5))


class AdaptiveDraftLength(DraftLength):
    """A drafter may stop short of the length, so both offers and acceptances are counted for each depth."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._offered = [_Rate(1.0) for _ in range(most)]  # given that the draft before was offered
        self._accepted = [_Rate(0.6) for _ in range(most)]  # given that the draft before was accepted
        self._cost = _DraftCost()
        self._drafted = 0  # the length asked of the step before the one to be observed
        self._since_probe = self._probes = 0
        self._patience = 1.0
        self._ratio = 0.0  # as of the latest choice

    def choose(self, rows: int) -> int:
        ratio = self._ratio = self._cost.ratio(rows)
        tokens = accumulate(accumulate((rate.value for rate in self._accepted), mul), initial=1.0)
        drafts = accumulate(accumulate((rate.value for rate in self._offered), mul), initial=0.0)
        speeds = [gain / (1 + ratio * offered) for gain, offered in zip(tokens, drafts, strict=True)]
        best = speeds.index(max(speeds)) if max(speeds) > _LEAST_GAIN else 0
        self._since_probe += 1
        # While drafting is off, probes are all that it costs, so the dearer they are the rarer.
        interval = 4 if self._cost.is_new(rows) else _PROBE_EVERY * (1 if best else (2 + 4 * ratio) * self._patience)
        if self._since_probe < interval:
            return best
        self._since_probe, self._probes = 0, self._probes + 1
        return best + 1 if best == 0 or (self._probes % 2 and best < self._most) else best - 1

    def observe(self, plan: Plan, result: Result) -> None:
        drafted, self._drafted = self._drafted, plan.draft_steps
        pairs = zip(plan.work, result.outcomes, strict=True)
        # Rows at the end of their reply, or of the token budget, say nothing about the drafter.
        roomy = [outcome for work, outcome in pairs if work.start is None and work.length > drafted]
        offers, accepts = [each.drafted for each in roomy], [len(each.tokens) - 1 for each in roomy]
        for rates, lengths in ((self._offered, offers), (self._accepted, accepts)):
            for depth in range(drafted):
                rates[depth].add(sum(each > depth for each in lengths), sum(each >= depth for each in lengths))
        if any(offers):
            has_paid = sum(accepts) > sum(offers) * self._ratio
            self._patience = 1 / _PROBE_EVERY if has_paid else min(2 * self._patience, _MOST_PATIENCE)
        self._cost.observe(plan, result)


class AdaptiveDraftFloor(DraftLength):
    """For a drafter that costs nothing and knows each draft's chance, so that each row can find its own length.

    The floor is the tokens that decoding would give in the time that verifying one draft takes. The length only
    reserves room.
    """

    def __init__(self, most: int, step_tokens: int) -> None:
        self._most, self._room = most, step_tokens // 2  # the rest is for prompts
        self._cost = _DraftCost()
        self._offered = self._accepted = 0.0  # lately, for each row and step
        self._longest = 1.0  # of any row's drafts, fading
        self._ratio = 0.0  # as of the latest choice
        self._lost = -_CREDIT
        self._since_probe = self._chosen = 0

    def choose(self, rows: int) -> int:
        ratio = self._ratio = min(self._cost.ratio(rows), 1.0)
        price = ratio * (1 + _STRAGGLING * (1 - 1 / max(rows, 1)))
        floor = min(price * (1 + self._accepted) / (1 + ratio * self._offered), _HIGHEST_FLOOR)
        self._since_probe, self._chosen = self._since_probe + 1, self._chosen + 1
        if probes := self._since_probe >= (4 if self._cost.is_new(rows) else 4 * _PROBE_EVERY):
            self._since_probe, floor = 0, floor / 3
        # It never reaches 1, so the surest drafts can still win the time back.
        self.floor = 1 - (1 - floor) * math.exp(-max(0.0, self._lost))
        if not probes and (price >= _HIGHEST_FLOOR or (self._longest < 0.1 and self._chosen % 4)):
            return 0
        return max(0, min(self._most, 4 + 2 * int(self._longest), self._room // max(rows, 1) - 1))

    def observe(self, plan: Plan, result: Result) -> None:
        self._cost.observe(plan, result)
        verified = [outcome for work, outcome in zip(plan.work, result.outcomes, strict=True) if work.start is None]
        if not verified:
            return
        offers = [each.drafted for each in verified]
        offered, accepted = sum(offers) / len(verified), sum(len(each.tokens) for each in verified) / len(verified) - 1
        self._offered = _RECENT * self._offered + (1 - _RECENT) * offered
        self._accepted = _RECENT * self._accepted + (1 - _RECENT) * accepted
        self._longest = max(_FADING * self._longest, *offers)
        self._lost = max(-_CREDIT, self._lost * (1 - _FORGIVENESS) + self._ratio * offered - accepted)
