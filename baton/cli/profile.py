"""`baton profile`: writes a cost model, measured on this machine or estimated for a GPU."""

import signal
from pathlib import Path

from baton.bench.report import columns, figure
from baton.console import Progress
from baton.options import Given, parse_options
from baton.options.gpus import settings_for_this_host
from baton.options.option import options_of
from baton.plan.cost import CostModel, format_costs
from baton.plan.options import OTHER_SETTINGS, SERVE_OPTIONS, Gpu
from baton.plan.report import cost_table, heading
from baton.plan.roofline import estimate
from disagg.logs import start_logging
from engine.settings import Settings, SettingsGroup, setting
from baton.outputs import check_outputs, write_text


class Profiling(SettingsGroup):
    output: str = setting("cost-model.json", "The file to write.")
    seconds: float = setting(40.0, "How long to time steps. Each shape is timed once at least.", low=0.1, high=86400)


def parse(arguments: list[str]) -> tuple[Given, Profiling, Gpu, Settings]:
    options = [*options_of(Profiling), *options_of(Gpu), *SERVE_OPTIONS]
    given = parse_options("profile", arguments, options, unlisted=OTHER_SETTINGS)
    profiling, gpu = given.build(Profiling), given.build(Gpu)
    settings = given.settings() if gpu.gpu else settings_for_this_host(given)
    with given.blaming():
        check_outputs({"--output": Path(profiling.output)}, filter(None, [given.config]))
    return given, profiling, gpu, settings


def run(arguments: list[str]) -> None:
    given, profiling, gpu, settings = parse(arguments)
    with given.blaming():
        fit: list[str] = []
        if gpu.gpu:
            costs = estimate(gpu.card(), gpu.gpu_efficiency, settings)
        else:
            costs, fit = _measure(settings, profiling.seconds)
    write_text(Path(profiling.output), format_costs(costs))
    print(heading(costs), cost_table(costs), *fit, f"Wrote {profiling.output}", sep="\n\n")


def _measure(settings: Settings, seconds: float) -> tuple[CostModel, list[str]]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it also stops the router that is timed
    start_logging(settings.observability.log_level, "profile")
    from baton.plan.measure import measure  # it imports torch

    with Progress(settings.model.model_path, "Measuring") as progress:
        costs, fits = measure(settings, seconds, progress.show)
    rows = [["The fit, against steps", "Shapes", "Measured, ms", "Median error", "Worst error"]]
    for fit in fits:
        span = f"{figure(1000 * fit.shortest)} to {figure(1000 * fit.longest)}"
        rows.append([f"  {fit.kind}", str(fit.shapes), span, f"{fit.median_error:.1%}", f"{fit.worst_error:.1%}"])
    return costs, [columns(rows)]
