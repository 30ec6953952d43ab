"""Makes a cost model by measuring this machine."""

import gc
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import median

from baton.bench.report import columns, figure
from baton.plan.cost import VERSION, CostModel, RankCosts, costed_settings
from baton.plan.router_costs import time_router
from baton.plan.step_costs import Timing, choose_shapes, fit_drafter, fit_target, time_host, time_shapes
from baton.plan.transfer_costs import time_transfer
from engine.assemble import assemble
from engine.budget import scratch_bytes, step_token_bytes
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.machine.cores import usable_cores
from engine.machine.memory import available_memory
from engine.settings import Settings
from engine.spec.choose import choose_drafter
from engine.weights.files import model_folder

_CONTEXT_LENGTH = 2048
_POOL_CONTEXTS = 8
_CPU_ROWS = 64  # beyond this its time is a straight line
_FULL_SECONDS = 30  # with less, the router's loads are shortened too


def measure(settings: Settings, seconds: float, progress: Callable[[float], object]) -> tuple[CostModel, str]:
    """Also gives a table of how well the costs fit the steps that were timed."""
    if settings.parallel.group_size > 1:
        flag = "--enable-dp-attention" if settings.parallel.pools_tokens else "--tp-size"
        raise LaunchError(f"{flag} cannot be measured, only estimated with --gpu")
    folder, host_memory = model_folder(settings.model.model_path), available_memory()
    config = load_config(folder)
    source = choose_drafter(settings.speculation, config, folder)
    router = time_router(folder, min(1, seconds / _FULL_SECONDS), lambda done: progress(0.1 * done))
    context_length = settings.model.context_length or min(_CONTEXT_LENGTH, config.max_positions)
    pool = settings.cache.max_total_tokens or _POOL_CONTEXTS * max(context_length, _CONTEXT_LENGTH)
    timed = settings.replace(context_length=context_length, max_total_tokens=pool)
    with closing(assemble(timed, lambda done: progress(0.1 + 0.05 * done), source)) as engine:
        gc.freeze()  # as a worker does
        device, limits, cores = engine.device, engine.limits, usable_cores()
        on_cpu, threads = device.own_memory is None, settings.compute.threads or cores
        shapes = choose_shapes(replace(limits, rows=min(limits.rows, _CPU_ROWS)) if on_cpu else limits)
        one_thread = device.name.startswith("cpu") and threads == 1
        timings = time_shapes(engine, shapes, seconds, one_thread, lambda done: progress(0.15 + 0.85 * done))
        target = fit_target(engine, timings, engine.weights.loader.weight_bytes())
        draft_bytes = engine.weights.loader.drafter_bytes(source.checkpoints)
        algorithm = settings.speculation.speculative_algorithm
        drafter = fit_drafter(engine, timings, draft_bytes, algorithm) if algorithm else None
        host, transfer = time_host(engine, shares_core=on_cpu and threads >= cores), time_transfer(engine)
    costs = CostModel(
        version=VERSION,
        estimate=False,
        hardware=device.description + (f", {threads} of {cores} cores" if on_cpu else ""),
        settings=costed_settings(settings)
        | {"device": device.name.partition("/")[0], "threads": threads if on_cpu else None},
        vocab_size=config.vocab_size,
        max_positions=config.max_positions,
        memory_bytes=device.own_memory[0] if device.own_memory else host_memory,
        activation_bytes_per_token=step_token_bytes(config, settings, on_gpu=not on_cpu),
        scratch_bytes=scratch_bytes(config, on_gpu=not on_cpu),
        target=target,
        host=host,
        transfer=transfer,
        router=router,
        drafter=drafter,
        most_drafts=source.most_steps,
    )
    return costs, _fit_table(RankCosts(costs), timings)


def _fit_table(costs: RankCosts, timings: list[Timing]) -> str:
    rows = [["The fit, against steps", "Shapes", "Measured, ms", "Median error", "Worst error"]]
    for kind in dict.fromkeys(each.shape.kind for each in timings):
        steps = [(each.shape.batch, each.forward + each.draft) for each in timings if each.shape.kind == kind]
        errors = [abs((costs.forward(batch) + costs.draft(batch)) / seconds - 1) for batch, seconds in steps]
        span = " to ".join(figure(1000 * end(seconds for _, seconds in steps)) for end in (min, max))
        rows.append([f"  {kind}", str(len(steps)), span, f"{median(errors):.1%}", f"{max(errors):.1%}"])
    return columns(rows)
