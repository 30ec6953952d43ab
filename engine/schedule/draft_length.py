"""How many drafts to propose: a fixed number, or whatever is measured to give the most tokens a second."""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from engine.schedule.plan import Plan, Result

_MEMORY = 64  # observations that an estimate mostly rests on
_PROBE_EVERY = 16  # steps between tries of a neighbouring length; twice that while drafting is off
_WARM_UP = 8  # observations of a batch size during which every other step is a probe


class DraftLength:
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


@dataclass
class _Cost:
    """A step's seconds at one batch size, as a line in the drafts per row: least squares over recent steps."""

    assumed_ratio: float  # what a draft is taken to cost, as a share of a plain step, until steps have differed
    observations: int = 0
    mean_drafts: float = 0.0
    mean_seconds: float = 0.0
    variance: float = 0.0
    covariance: float = 0.0

    def add(self, drafts: float, seconds: float) -> None:
        if self.observations >= _WARM_UP:  # a step that was descheduled says little
            expected = self.mean_seconds * (1 + self.ratio * drafts) / (1 + self.ratio * self.mean_drafts)
            seconds = min(seconds, 2 * expected)
        self.observations += 1
        share = 1 / min(self.observations, _MEMORY)
        more_drafts, more_seconds = drafts - self.mean_drafts, seconds - self.mean_seconds
        self.mean_drafts += share * more_drafts
        self.mean_seconds += share * more_seconds
        self.variance = (1 - share) * (self.variance + share * more_drafts**2)
        self.covariance = (1 - share) * (self.covariance + share * more_drafts * more_seconds)

    @property
    def ratio(self) -> float:
        """What one more draft for each row costs, as a share of a step with none."""
        if self.mean_seconds <= 0:
            return self.assumed_ratio
        doubt = 0.5 / min(self.observations, _MEMORY)
        assumed_slope = self.mean_seconds * self.assumed_ratio / (1 + self.assumed_ratio * self.mean_drafts)
        slope = (self.covariance + doubt * assumed_slope) / (self.variance + doubt)
        plain = max(self.mean_seconds - slope * self.mean_drafts, self.mean_seconds / (1 + 2 * self.mean_drafts))
        return max(slope / plain, 0.01)


class AdaptiveDraftLength(DraftLength):
    """A drafter may stop short of the length, so both offers and acceptances are counted for each depth."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._offered = [_Rate(1.0) for _ in range(most)]  # given that the draft before was offered
        self._accepted = [_Rate(0.6) for _ in range(most)]  # given that the draft before was accepted
        self._costs: dict[int, _Cost] = {}
        self._ratio = 0.1
        self._drafted = 0  # the length asked of the step before the one to be observed
        self._choices = 0

    def choose(self, rows: int) -> int:
        cost = self._cost(rows)
        self._ratio = cost.ratio
        tokens = accumulate(accumulate((rate.value for rate in self._accepted), mul), initial=1.0)
        drafts = accumulate(accumulate((rate.value for rate in self._offered), mul), initial=0.0)
        speeds = [gain / (1 + self._ratio * offered) for gain, offered in zip(tokens, drafts, strict=True)]
        best = speeds.index(max(speeds))
        self._choices += 1
        probes, wait = divmod(self._choices, 2 if cost.observations < _WARM_UP else _PROBE_EVERY * (1 if best else 2))
        if wait:
            return best
        return best + 1 if best == 0 or (probes % 2 and best < self._most) else best - 1

    def observe(self, plan: Plan, result: Result) -> None:
        drafted, self._drafted = self._drafted, plan.draft_steps
        verified = [
            (work, outcome) for work, outcome in zip(plan.work, result.outcomes, strict=True) if work.start is None
        ]
        # Rows at the end of their reply, or of the token budget, say nothing about the drafter.
        roomy = [outcome for work, outcome in verified if work.length > drafted]
        offers, accepts = [each.drafted for each in roomy], [len(each.tokens) - 1 for each in roomy]
        for rates, lengths in ((self._offered, offers), (self._accepted, accepts)):
            for depth in range(drafted):
                rates[depth].add(sum(each > depth for each in lengths), sum(each >= depth for each in lengths))
        if verified and len(verified) == len(plan.work):
            self._cost(len(verified)).add(sum(each.drafted for _, each in verified) / len(verified), result.seconds)

    def _cost(self, rows: int) -> _Cost:
        similar_sizes = round(math.log(max(rows, 1), 1.25))
        return self._costs.setdefault(similar_sizes, _Cost(self._ratio))
