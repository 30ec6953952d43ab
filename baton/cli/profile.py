"""`baton profile`: writes a cost model, measured on this machine or estimated for a GPU."""

import signal

from baton.console import Progress
from baton.options import Given, parse_options
from baton.options.gpus import settings_for_this_host
from baton.options.option import options_of
from baton.outputs import check_outputs, write_text
from baton.plan.cost import CostModel, format_costs
from baton.plan.options import OTHER_SETTINGS, SERVE_OPTIONS, Gpu
from baton.plan.report import cost_table, heading
from baton.plan.roofline import estimate
from disagg.logs import start_logging
from engine.settings import Settings, SettingsGroup, setting


class Profiling(SettingsGroup):
    output: str = setting("cost-model.json", "The file to write.")
    seconds: float = setting(40.0, "How long to time steps. Each shape is timed once at least.", low=0.1, high=86400)


def parse(arguments: list[str]) -> tuple[Given, Profiling, Gpu, Settings]:
    options = [*options_of(Profiling), *options_of(Gpu), *SERVE_OPTIONS]
    given = parse_options("profile", arguments, options, unlisted=OTHER_SETTINGS)
    profiling, gpu = given.build(Profiling), given.build(Gpu)
    settings = given.settings() if gpu.gpu else settings_for_this_host(given)
    check_outputs(given, output=profiling.output)
    return given, profiling, gpu, settings


def run(arguments: list[str]) -> None:
    given, profiling, gpu, settings = parse(arguments)
    with given.blaming():
        if gpu.gpu:
            costs, fit = estimate(gpu.card(), gpu.gpu_efficiency, settings), ""
        else:
            costs, fit = _measure(settings, profiling.seconds)
    write_text(profiling.output, format_costs(costs))
    print(*filter(None, [heading(costs), cost_table(costs), fit, f"Wrote {profiling.output}"]), sep="\n\n")


def _measure(settings: Settings, seconds: float) -> tuple[CostModel, str]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it also stops the router that is timed
    start_logging(settings.observability.log_level, "profile")
    from baton.plan.measure import measure  # it imports torch

    with Progress(settings.model.model_path, "Measuring") as progress:
        return measure(settings, seconds, progress.show)
