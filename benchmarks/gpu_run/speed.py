"""Speed through the real loop, beside the GPU's limits, and where each step loses its time."""

import json
import random
import statistics
import time
from typing import Any, NamedTuple

from baton.plan.cost import read_costs
from benchmarks.gpu_run.models import KINDS, TOY, engine_of, model
from benchmarks.gpu_run.profile import Profile
from benchmarks.gpu_run.stage import Stage
from benchmarks.gpu_run.timing import Ceilings, Timer
from engine.assemble import Engine
from engine.device.cuda import CudaDevice
from engine.request import Request, SamplingParams
from tests.fleet import Command

_SLOWEST = 4  # operations of each load, in the summary
_PREFILL_ROUNDS = 5
_COMMAND_SECONDS = 600  # the stage's own limit ends a hang


class Load(NamedTuple):
    name: str
    streams: int
    prompt: int
    steps: int  # that are timed; with none, the prefill is
    against: str
    aim: float | None  # for the dense model


_LOADS = [
    Load("one stream", 1, 128, 200, "bandwidth", 0.85),
    Load("one long stream", 1, 8192, 200, "bandwidth", None),
    Load("64 streams", 64, 256, 100, "roofline", 0.80),
    Load("prefill", 1, 2048, 0, "cuBLAS", 0.75),
]
_TOY_LOADS = [Load("two streams", 2, 4, 2, "roofline", 0.80), Load("prefill", 1, 8, 0, "cuBLAS", 0.75)]


def run(stage: Stage) -> None:
    for kind in KINDS:
        with stage.check(kind):
            measure(stage, kind)
    with stage.check("baton profile measures the device, and baton predict takes its costs"):
        _check_cost_model(stage)


def measure(stage: Stage, kind: str) -> None:
    folder, began = model(stage, kind, 2 if stage.rehearses else None), time.monotonic()
    with engine_of(folder, max_total_tokens=256 if stage.rehearses else 1 << 15, disable_radix_cache=True) as engine:
        assert isinstance(engine.device, CudaDevice)
        loaded, timer = time.monotonic() - began, Timer(engine.device, stage.rehearses)
        ceilings = timer.ceilings()
        rates = {"copy GB/s": ceilings.bytes_per_second / 1e9, "cuBLAS TFLOP/s": ceilings.flops / 1e12}
        stage.add("the GPU", {"model": kind, "seconds to load": loaded, **rates})
        for load in _TOY_LOADS if stage.rehearses else _LOADS:
            seconds = _step_seconds(engine, load) if load.steps else _prefill_seconds(engine, load, stage.rehearses)
            rows, which = Profile(engine, timer, ceilings).rows(), {"model": kind, "load": load.name}
            _clear(engine)
            share, aim = _least_seconds(load, rows, ceilings) / seconds, load.aim if kind == "dense" else None
            figures = {"step ms": 1e3 * seconds, "kernels ms": sum(row["us"] * row["calls"] for row in rows) / 1e3}
            figures |= {"tokens/s": (load.streams if load.steps else load.prompt) / seconds}
            stage.add("speed", which | figures | {"share": share, "of": load.against, "aim": aim})
            stage.add("all operations", *(which | row for row in rows))
            shown = ({key: value for key, value in row.items() if key not in ("bytes", "flops")} for row in rows)
            stage.add(f"the slowest operations: {kind}", *({"load": load.name} | row for row in list(shown)[:_SLOWEST]))
        kernels = engine.device.runtime.kernels.values()
        spills = {(each.name, each.n_regs, each.n_spills) for each in kernels if each.n_spills}
        for name, registers, words in sorted(spills):
            stage.add("kernels that spill", {"model": kind, "kernel": name, "registers": registers, "words": words})
        assert not (spills and kind in KINDS), "these shapes compile without spills in the tests"


def _check_cost_model(stage: Stage) -> None:
    path, prediction = stage.work / "cost-model.json", stage.work / "prediction.json"
    toy = "--context-length", 16, "--max-total-tokens", 64, "--max-running-requests", 1, "--chunked-prefill-size", 4
    timing = ("--seconds", 0.1, *toy) if stage.rehearses else ("--seconds", 3)
    load = "--requests", 3, "--input-tokens", 4, "--output-tokens", 4
    for arguments in (
        ("profile", "--model-path", model(stage, TOY), "--device", "cuda", *timing, "--output", path),
        ("predict", "--cost-model", path, *load, "--output", prediction),
    ):
        with Command(*arguments) as command:
            assert command.process.wait(_COMMAND_SECONDS) == 0, command.log()
    costs = read_costs(path)
    assert (costs.estimate, costs.settings["device"]) == (False, "cuda") and costs.target.by_tokens[-1][1] > 0, costs
    assert json.loads(prediction.read_text())["summary"]["completed"] == 3


def _least_seconds(load: Load, rows: list[dict[str, Any]], ceilings: Ceilings) -> float:
    """Only weights and KV count: activations need not pass through memory."""
    heavy = [row for row in rows if row["flops"]]
    if load.against == "cuBLAS":  # it has no figure for experts and attention, so they count at their limit
        return sum(row["calls"] * (row["cuBLAS us"] or row["limit us"]) for row in heavy) / 1e6
    return ceilings.seconds(*(sum(row["calls"] * row[key] for row in heavy) for key in ("bytes", "flops")))


def _start(engine: Engine, load: Load, new_tokens: int) -> None:
    """Run until each stream has its first token."""
    tokens, params = range(engine.config.vocab_size), SamplingParams(new_tokens, temperature=0)
    for index in range(load.streams):
        engine.scheduler.add(Request(str(index), random.choices(tokens, k=load.prompt), load.prompt, params, index))
    started: set[str] = set()
    while len(started) < load.streams:
        assert engine.loop.step(), "the engine stopped"
        for output in engine.scheduler.take_outputs():
            assert not output.finish or output.finish.reason == "length", output.finish
            started |= {output.id} if output.tokens else set()


def _step_seconds(engine: Engine, load: Load) -> float:
    _start(engine, load, load.steps + load.streams + 8)
    began, emitted = time.perf_counter(), 0
    for _ in range(load.steps):
        engine.loop.step()
        emitted += sum(len(output.tokens) for output in engine.scheduler.take_outputs())
    seconds = time.perf_counter() - began
    engine.loop.settle()
    assert emitted == load.steps * load.streams, f"{emitted} tokens came in {load.steps} steps"
    return seconds / load.steps


def _prefill_seconds(engine: Engine, load: Load, rehearses: bool) -> float:
    times = []
    for _ in range(1 if rehearses else _PREFILL_ROUNDS):
        _clear(engine)
        began, steps = time.perf_counter(), engine.scheduler.counters["steps"]
        _start(engine, load, 1)
        times.append(time.perf_counter() - began)
        engine.loop.settle()
        assert engine.scheduler.counters["steps"] == steps + 1, "the prompt should be one step, and the last"
    return statistics.median(times)


def _clear(engine: Engine) -> None:
    for id in list(engine.scheduler.seqs):
        engine.scheduler.abort(id)
    while engine.loop.step():
        engine.scheduler.take_outputs()
