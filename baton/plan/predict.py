"""Replays a scenario's load against its simulated fleet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from baton.bench.load.request import Pacer, Request
from baton.bench.load.results import Result, Summary, summarize
from baton.plan.scenario import Scenario
from baton.sim.cluster import Cluster
from baton.sim.layout import Workers
from disagg.routing.fleet import Overloaded
from disagg.routing.record import Record, Submission
from engine.errors import RequestError
from engine.request import SamplingParams

_PLACES = 4


@dataclass(frozen=True)
class Share:
    """Of the run's time, or of a pool: over a role's ranks, and on the busiest."""

    mean: float
    max: float


@dataclass(frozen=True)
class RoleUse:
    ranks: int
    pool_tokens: int
    context_length: int
    device: Share
    host: Share
    kv_link: Share  # in its busier direction
    pool_peak: Share


@dataclass(frozen=True)
class Prediction:
    summary: Summary
    router: float  # the share of the time that it is busy
    roles: dict[str, RoleUse]
    counters: dict[str, float]


def predict(scenario: Scenario, progress: Callable[[float], object] = lambda fraction: None) -> Prediction:
    layout = scenario.layout()
    with Cluster(layout) as cluster:
        replay = _Replay(scenario, cluster, range(layout.vocab_size), progress)
        cluster.clock.run(until=lambda: replay.ended == len(scenario.requests))
        summary, usage = summarize(replay.results, scenario.targets), cluster.usage()
        seconds = cluster.clock.now or 1.0

        def use_of(workers: Workers) -> RoleUse:
            ranks, limits = [rank for rank in usage.ranks if rank.role == workers.role], workers.limits
            return RoleUse(
                ranks=len(ranks),
                pool_tokens=limits.pages * limits.page_size,
                context_length=limits.context_length,
                device=_share([rank.device / seconds for rank in ranks]),
                host=_share([rank.host / seconds for rank in ranks]),
                kv_link=_share([max(rank.link_in, rank.link_out) / seconds for rank in ranks]),
                pool_peak=_share([rank.peak_pages / limits.pages for rank in ranks]),
            )

        roles = {"colocated" if each.role == "null" else each.role: use_of(each) for each in layout.workers}
        counters = {name: round(value, _PLACES) for name, value in cluster.counters().items()}
        return Prediction(summary, round(usage.router / seconds, _PLACES), roles, counters)


def _share(shares: list[float]) -> Share:
    return Share(round(fmean(shares), _PLACES), round(max(shares), _PLACES))


class _Replay:
    """The load's clients."""

    def __init__(self, scenario: Scenario, cluster: Cluster, ids: range, progress: Callable[[float], object]) -> None:
        self.results: list[Result] = []
        self.ended = 0
        self._cluster, self._clock, self._ids, self._progress = cluster, cluster.clock, ids, progress
        self._began, self._total = cluster.clock.now, len(scenario.requests)
        self._pacer = Pacer(scenario.requests, scenario.load.concurrency)
        self._context = f"the context of {cluster.fleet.membership.context_length:,} tokens"
        self._histories: dict[int, list[int]] = {}
        for at, request in self._pacer.opening():
            self._schedule(at, request)

    def _schedule(self, at: float, request: Request) -> None:
        self._clock.at(max(self._began + at, self._clock.now), partial(self._send, request))

    def _send(self, request: Request) -> None:
        prompt = self._histories.pop(request.conversation, []) + request.tokens(self._ids)
        result, seen = Result(self._clock.now, len(prompt)), 0
        self.results.append(result)

        def on_change(record: Record) -> None:
            nonlocal seen
            if len(record.tokens) > seen:
                result.add(self._clock.now, len(record.tokens) - seen)
                seen = len(record.tokens)
            if record.finish:
                result.cached_tokens = record.stats.cached_tokens
                if record.finish.reason != "length":
                    result.fail(self._clock.now, record.finish.message)
                elif seen < request.output_tokens:  # or a fleet would gain by having too little memory for the load
                    result.fail(self._clock.now, f"the reply is cut short by {self._context}")
                self._end(request, record.all_tokens())

        def on_refusal(error: Exception) -> None:
            reasons = {Overloaded: "the queue is full", RequestError: f"the prompt is longer than {self._context}"}
            result.fail(self._clock.now, reasons.get(type(error), str(error)))
            self._end(request, prompt)

        number = len(self.results)  # as a seed, it makes replies differ
        params = SamplingParams(max_new_tokens=request.output_tokens, seed=number)
        self._cluster.router.submit(Submission(str(number), prompt, params), on_change, on_refusal)

    def _end(self, request: Request, history: list[int]) -> None:
        self.ended += 1
        self._progress(self.ended / self._total)
        if following := self._pacer.after(request, self._clock.now - self._began):
            if following[1].turn:
                self._histories[request.conversation] = history
            self._schedule(*following)
