"""Replays a scenario's load against its simulated fleet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import fmean

from baton.bench.load.request import Pacer, Request
from baton.bench.load.results import Result, Summary, summarize
from baton.plan.scenario import Scenario
from baton.sim.cluster import Cluster
from disagg.routing.fleet import Overloaded
from disagg.routing.record import Record, Submission
from engine.errors import PromptTooLong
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
    router: float  # the share of the time that the busiest is busy
    roles: dict[str, RoleUse]
    counters: dict[str, float]


def predict(scenario: Scenario, progress: Callable[[float], object] = lambda fraction: None) -> Prediction:
    with Cluster(scenario.layout()) as cluster:
        summary = summarize(_replay(scenario, cluster, progress), scenario.targets)
        seconds, roles = cluster.clock.now or 1.0, dict[str, RoleUse]()
        for workers in cluster.layout.workers:
            ranks, limits = [rank for rank in cluster.ranks.values() if rank.workers is workers], workers.limits
            roles["colocated" if workers.role == "null" else workers.role] = RoleUse(
                ranks=len(ranks),
                pool_tokens=limits.pages * limits.page_size,
                context_length=limits.context_length,
                device=_share([rank.host.group.spent / seconds for rank in ranks]),
                host=_share([rank.host.busy / seconds for rank in ranks]),
                kv_link=_share([max(rank.node.inward.spent, rank.node.outward.spent) / seconds for rank in ranks]),
                pool_peak=_share([rank.engine.peak_usage for rank in ranks]),
            )
        counters = {name: round(value, _PLACES) for name, value in cluster.counters().items()}
        router = _share([each.thread.spent / seconds for each in cluster.routers]).max
        return Prediction(summary, router, roles, counters)


def _share(shares: list[float]) -> Share:
    return Share(round(fmean(shares), _PLACES), round(max(shares), _PLACES))


def _replay(scenario: Scenario, cluster: Cluster, progress: Callable[[float], object]) -> list[Result]:
    """Plays the load's clients, until each of its requests has ended."""
    clock, began, pacer = cluster.clock, cluster.clock.now, Pacer(scenario.requests, scenario.load.concurrency)
    context = f"the context of {cluster.fleet.membership.context_length:,} tokens"
    results: list[Result] = []
    ended, balancer = 0, Random(scenario.load.seed)

    def schedule(at: float, request: Request, history: list[int]) -> None:
        clock.at(began + at, partial(send, request, history if request.turn else []))

    def send(request: Request, history: list[int]) -> None:
        prompt = history + request.tokens(range(cluster.layout.vocab_size))
        result, seen = Result(clock.now, len(prompt)), 0
        results.append(result)

        def on_change(record: Record) -> None:
            nonlocal seen
            if len(record.tokens) > seen:
                result.add(clock.now, len(record.tokens) - seen)
                seen = len(record.tokens)
            if record.finish:
                result.cached_tokens = record.stats.cached_tokens
                if record.finish.reason != "length":
                    result.fail(clock.now, record.finish.message)
                elif seen < request.output_tokens:  # or a fleet would gain by having too little memory for the load
                    result.fail(clock.now, f"the reply is cut short by {context}")
                end(request, record.all_tokens())

        def on_refusal(error: Exception) -> None:
            reasons = {Overloaded: "the queue is full", PromptTooLong: f"the prompt is longer than {context}"}
            result.fail(clock.now, reasons.get(type(error), str(error)))
            end(request, prompt)

        params = SamplingParams(max_new_tokens=request.output_tokens, seed=len(results))  # so that replies differ
        balancer.choice(cluster.routers).submit(Submission(str(len(results)), prompt, params), on_change, on_refusal)

    def end(request: Request, history: list[int]) -> None:
        nonlocal ended
        ended += 1
        progress(ended / len(scenario.requests))
        if following := pacer.after(request, clock.now - began):
            schedule(*following, history)

    for due in pacer.opening():
        schedule(*due, [])
    clock.run(until=lambda: ended == len(scenario.requests))
    return results
