"""Searches the fleets that some devices can form for the one with the best goodput."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from baton.plan.predict import Prediction, predict
from baton.plan.scenario import Scenario
from engine.errors import LaunchError
from engine.settings import Settings, SpeculationSettings

LEAST_GAIN = 1.02  # a smaller lead is within the luck of one load, and does not pay for a second kind of worker
_POINTS = 7  # tried at a time along one axis


class Candidate(NamedTuple):
    workers: tuple[int, int]  # prefill and decode
    chunk: int
    drafts: int

    @property
    def is_colocated(self) -> bool:
        return not self.workers[0]

    def applied_to(self, settings: Settings) -> Settings:
        prefill, decode = self.workers
        settings = settings.replace(prefill_workers=prefill, decode_workers=decode, chunked_prefill_size=self.chunk)
        if self.drafts:
            return settings.replace(speculative_num_steps=self.drafts, speculative_num_draft_tokens=None)
        return replace(settings, speculation=SpeculationSettings())


class Search:
    """Colocated fleets and the others are climbed apart, one axis at a time, until no axis offers a gain."""

    def __init__(self, scenario: Scenario, on_result: Callable[[Candidate, Prediction | LaunchError], object]) -> None:
        self.tried: dict[Candidate, Prediction] = {}
        self.unfit: dict[Candidate, LaunchError] = {}
        self._scenario, self._on_result = scenario, on_result

    def run(self, devices: int, chunks: Sequence[int], drafts: Sequence[int]) -> Candidate:
        ranks, prefill_ranks = self._scenario.settings.parallel.ranks, self._scenario.settings.fleet.prefill_tp_size
        if not (most := devices // ranks):
            raise LaunchError(f"--devices is {devices}, but one worker takes {ranks}")
        splits = [((devices - each * ranks) // prefill_ranks, each) for each in range(1, most + 1)]
        best = self._climb([(0, most)], chunks, drafts)
        if splits := [split for split in splits if split[0]]:
            rival = self._climb(splits, chunks, drafts)
            best = rival if self._score(rival)[0] > LEAST_GAIN * self._score(best)[0] else best
        if best not in self.tried:
            raise self.unfit[best]
        return best

    def _climb(self, splits: Sequence[tuple[int, int]], chunks: Sequence[int], drafts: Sequence[int]) -> Candidate:
        best, before = Candidate(splits[0], chunks[len(chunks) // 2], drafts[0]), None
        while best != before:
            before = best
            best = self._best_of([best._replace(workers=each) for each in splits], best)
            best = self._best_of([best._replace(chunk=each) for each in chunks], best)
            best = self._best_of([best._replace(drafts=each) for each in drafts], best)
        return best

    def _best_of(self, line: list[Candidate], best: Candidate) -> Candidate:
        """A long line is sampled, and then searched around its best sample."""
        while len(line) > _POINTS:
            places = [round(point * (len(line) - 1) / (_POINTS - 1)) for point in range(_POINTS)]
            top = max(range(_POINTS), key=lambda point: self._score(line[places[point]]))
            line = line[places[max(top - 1, 0)] : places[min(top + 1, _POINTS - 1)] + 1]
        return max([best, *line], key=self._score)

    def _score(self, candidate: Candidate) -> tuple[float, float]:
        """Where no request meets the targets, throughput shows the way."""
        if candidate not in self.tried and candidate not in self.unfit:
            scenario = replace(self._scenario, settings=candidate.applied_to(self._scenario.settings))
            try:
                self.tried[candidate] = predict(scenario)
            except LaunchError as error:
                self.unfit[candidate] = error
            self._on_result(candidate, self.tried.get(candidate) or self.unfit[candidate])
        found = self.tried.get(candidate)
        return (found.summary.goodput, found.summary.output_tokens_per_second) if found else (-1.0, 0.0)
