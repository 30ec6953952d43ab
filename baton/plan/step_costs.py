"""Times steps of chosen shapes on the real engine, and fits the target's and the drafter's costs to them."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, pairwise
from statistics import fmean, median
from typing import NamedTuple, TypeVar

import torch

from baton.plan.cost import Host, Network, draft_sizes, forward_size, rolling_of, window_of
from baton.plan.cost_fit import FEW_TOKENS, fit_linear, fit_network
from baton.sim.layout import Batch
from disagg import wire
from engine.assemble import Engine
from engine.limits import Limits
from engine.request import Request, SamplingParams
from engine.schedule.plan import Binding, Mapping, Plan, Work

_NEAR = 48  # positions before a row whose context is meant to matter little
_HOST_STEPS = 8
_ENOUGH_SAMPLES = 15

T = TypeVar("T")


class Shape(NamedTuple):
    kind: str
    batch: Batch
    fitted: bool = True


class Timing(NamedTuple):
    shape: Shape
    forward: float
    draft: float


def choose_shapes(limits: Limits) -> list[Shape]:
    """Tokens, outputs and context each vary apart from the others. Some shapes are kept out of the fit, to judge it."""
    shapes: list[Shape] = []
    deep = limits.context_length * 3 // 4
    powers = [1 << power for power in range(limits.step_tokens.bit_length())]

    def add(kind: str, *groups: tuple[int, int, int, int], fitted: bool = True) -> None:
        """A group is rows, and the start, length and outputs of each."""
        rows = [row for count, *row in groups for _ in range(count)]
        starts, lengths, outputs = map(list, zip(*rows, strict=True))
        ends = [start + length for start, length, _ in rows]
        fits = len(rows) <= limits.rows and sum(lengths) <= limits.step_tokens and sum(outputs) <= limits.outputs
        has_room = sum(limits.pages_for(end + limits.slack + 1) for end in ends) <= limits.pages
        if fits and has_room and max(ends) < limits.context_length:
            drafts = min(limits.drafts, (0, 1, 4)[len(shapes) % 3] if kind != "decode" else (2, 0, 1)[len(shapes) % 3])
            shapes.append(Shape(kind, Batch(starts, lengths, 0, sum(outputs), drafts, sum(lengths)), fitted))

    for rows in sorted({*range(1, FEW_TOKENS), *powers}):
        add("decode", (rows, min(_NEAR, deep), 1, 1))
    for rows, start in ((1, deep), (2, deep), (8, deep), (4, deep // 4), (16, deep // 4)):
        add("decode", (rows, start, 1, 1))
    for tokens in sorted({*powers, limits.step_tokens}):
        add("prefill", (-(-tokens // deep), 0, min(tokens, deep), tokens > 64))
    for tokens, start in ((16, deep), (64, deep), (96, deep // 3)):
        add("prefill", (1, start, tokens, 1))
    for rows, tokens in ((1, 4), (6, 4)):
        add("verify", (rows, deep // 4, tokens, tokens))
    for rows, start in ((3, deep // 2), (6, deep // 8), (12, deep // 5), (24, deep // 10)):
        add("held out", (rows, start, 1, 1), fitted=False)
    add("held out", (5, deep // 6, 1, 1), (1, deep // 8, 90, 1), fitted=False)
    add("held out", (1, 0, 12, 1), fitted=False)
    return shapes


def time_shapes(
    engine: Engine, shapes: list[Shape], seconds: float, one_thread: bool, progress: Callable[[float], object]
) -> list[Timing]:
    rng = random.Random(0)
    _fill_pool(engine)
    # The first use of a size touches fresh memory, and on a GPU captures a graph.
    for shape in shapes if engine.device.own_memory else [max(shapes, key=lambda each: each.batch.pooled_tokens)]:
        _time_step(engine, shape.batch, rng, one_thread)
    steps = [partial(_time_step, engine, shape.batch, rng, one_thread) for shape in shapes]
    samples = take_samples(steps, seconds, progress)
    return [
        Timing(shape, *map(_trimmed_mean, zip(*each, strict=True))) for shape, each in zip(shapes, samples, strict=True)
    ]


def take_samples(
    jobs: Sequence[Callable[[], T]],
    seconds: float,
    progress: Callable[[float], object],
    clock: Callable[[], float] = time.monotonic,
) -> list[list[T]]:
    """Runs each job once at least, and one that takes a hundredth of another's time ten times as often.

    Short steps decide the gaps between tokens, and one stall can double them. A job's turns are spread over the whole
    time, so that a spell of noise spoils few of them.
    """
    samples: list[list[T]] = [[] for _ in jobs]
    spent, order = [0.0] * len(jobs), random.Random(0).sample(range(len(jobs)), len(jobs))
    while (fewest := min(map(len, samples))) < (_ENOUGH_SAMPLES if sum(spent) < seconds else 1):
        index, began = min(order, key=lambda each: len(samples[each]) * spent[each]), clock()
        samples[index].append(jobs[index]())
        spent[index] += clock() - began
        progress(min(sum(spent) / seconds, 1 if fewest else sum(map(bool, samples)) / len(jobs)))
    return samples


def fit_target(engine: Engine, timings: list[Timing], weight_bytes: int) -> Network:
    fitted, window = [each for each in timings if each.shape.fitted], window_of(engine.config)
    passes = [[forward_size(each.shape.batch, window)] for each in fitted]
    rolling = rolling_of(engine.executor.space.layout, engine.device.dtype.itemsize)
    return fit_network(passes, [each.forward for each in fitted], weight_bytes, _kv_bytes(engine), window, rolling)


def fit_drafter(engine: Engine, timings: list[Timing], weight_bytes: int, algorithm: str) -> Network:
    fitted = [each for each in timings if each.shape.fitted]
    passes = [list(draft_sizes(each.shape.batch, None, algorithm)) for each in fitted]
    layout = engine.executor.space.layout
    kv_bytes = (layout.page_width + layout.window_width) * engine.device.dtype.itemsize - _kv_bytes(engine)
    return fit_network(passes, [each.draft for each in fitted], weight_bytes, kv_bytes, None)


def time_host(engine: Engine, shares_core: bool) -> Host:
    """The CPU time of the real loop, with its reports to the router."""
    amounts, seconds = [], []
    params = SamplingParams(max_new_tokens=(_HOST_STEPS + 4) * (engine.limits.drafts + 1))
    for rows in (1, min(16, engine.limits.spans)):
        for row in range(rows):
            engine.scheduler.add(Request(str(row), [0], 1, params))
        clock = []
        for _ in range(_HOST_STEPS + 2):
            engine.loop.step()
            wire.encode(wire.Report(0, wire.Stats(), None, engine.scheduler.take_outputs()))
            clock.append(time.thread_time())
        for row in range(rows):
            engine.scheduler.abort(str(row))
        engine.loop.settle()
        amounts.append([1, rows])
        seconds.append(median(later - earlier for earlier, later in pairwise(clock[1:])))
    per_step, per_row = fit_linear(amounts, seconds)
    return Host(per_step, per_row, shares_core)


def _trimmed_mean(samples: Sequence[float]) -> float:
    """A median would jump between the speeds of a shared machine, and a real run gets their mean."""
    cut = (len(samples) + 2) // 5
    return fmean(sorted(samples)[cut : len(samples) - cut])


def _kv_bytes(engine: Engine) -> int:
    return engine.config.page_width * engine.device.dtype.itemsize


def _fill_pool(engine: Engine) -> None:
    """Untouched pages are all one page of zeros, which would never leave the processor's cache."""
    for rolling in (False, True):
        pages = engine.executor.space.memory(rolling).pages
        noise = torch.randn(1, pages.shape[1]).to(pages.dtype)
        for page in range(len(pages) if pages.numel() else 0):
            engine.executor.store_pages([page], noise, rolling)


def _time_step(engine: Engine, batch: Batch, rng: random.Random, one_thread: bool) -> tuple[float, float]:
    plan, limits = Plan(draft_steps=batch.draft_steps), engine.limits
    free, outputs = rng.sample(range(limits.pages), limits.pages), batch.outputs // len(batch.starts)
    rolling = cycle(rng.sample(range(limits.rolling_pages), limits.rolling_pages))
    for row, (start, length) in enumerate(zip(batch.starts, batch.lengths, strict=True)):
        start -= start % limits.page_size if limits.recurrent else 0  # where a snapshot can be
        tokens = rng.choices(range(engine.config.vocab_size), k=start + length)
        state = (next(rolling), start) if limits.recurrent else None
        plan.bindings.append(Binding(row, tokens, len(tokens), SamplingParams(temperature=0), state))
        pages = [free.pop() for _ in range(limits.pages_for(len(tokens) + limits.slack + 1))]
        plan.mappings.append(Mapping(row, 0, pages))
        if limits.window:
            plan.rolling_mappings.append(Mapping(row, 0, [next(rolling) for _ in pages]))
        elif state:  # the slot stands in for the snapshot, and none is taken
            entries = [state[0] if index < start // limits.page_size else -1 for index in range(len(pages))]
            plan.rolling_mappings.append(Mapping(row, 0, entries))
        plan.work.append(Work(row, start, length, outputs, samples=outputs > 0))
    before = _device_cpu_seconds()
    step = engine.executor.launch(plan, after_pause=True)
    step.sample({})
    step.result(lambda: None)
    engine.executor.wait_until_idle()
    forward, draft = step.publish_ready.seconds_since(step.started), step.done.seconds_since(step.publish_ready)
    # With one thread, time in which another process had the core can be told apart, and is left out.
    own_share = min(1, (_device_cpu_seconds() - before) / (forward + draft)) if one_thread else 1
    return own_share * forward, own_share * draft


def _device_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()
