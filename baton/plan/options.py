"""The flags and config keys that the planning commands share: serve's own, the hardware's and the load's."""

from dataclasses import fields
from functools import cache, partial

from baton.bench.load.generate import LOAD_OPTIONS, build_load, make_requests
from baton.bench.load.results import Targets
from baton.options import Given
from baton.options.option import SETTINGS, options_of
from baton.plan.cost import CostModel, costed_settings, read_costs
from baton.plan.roofline import CARDS, Card, estimate
from baton.plan.scenario import DRAFTER_SETTINGS, Scenario
from disagg.sockets.lookup import MOST_ROUTERS
from engine.errors import LaunchError
from engine.limits import GPU_DEFAULTS
from engine.settings import SECRETS, Settings, SettingsGroup, flag_of, setting

# Keys are left out, so that no file that these commands write can hold one, or silently lack one.
SERVE_OPTIONS = [each for each in SETTINGS if each.name.removesuffix("_file") not in SECRETS]
FLEET_SETTINGS = (
    *costed_settings(Settings()),
    *("prefill_workers", "decode_workers", "dp_size", "prefill_tp_size", "local_prefill_tokens", "context_length"),
    *("max_total_tokens", "mem_fraction_static", "host_memory", "workers_per_host", "weight_sharers", "page_size"),
    *("max_running_requests", "max_queued_requests", "chunked_prefill_size", "disable_overlap_schedule"),
    *("disable_radix_cache", "speculative_num_steps", "speculative_num_draft_tokens", "speculative_cache_megabytes"),
)
OTHER_SETTINGS = [each.name for each in SERVE_OPTIONS if each.name not in FLEET_SETTINGS]


class Gpu(SettingsGroup):
    gpu: str | None = setting(None, f"Estimate for this card: {', '.join(CARDS)}, or another with its figures.")
    gpu_memory_gb: float | None = setting(None, "The card's memory.", low=0.001, high=1e6)
    gpu_bandwidth_gb_s: float | None = setting(None, "The card's memory bandwidth.", low=0.1, high=1e6)
    gpu_tflops: float | None = setting(None, "The card's bfloat16 TFLOPS, without sparsity.", low=0.01, high=1e6)
    gpu_interconnect_gb_s: float | None = setting(
        None, "Between a worker's cards, in one direction. Default for another card: 32.", low=0.1, high=1e6
    )
    gpu_efficiency: float = setting(0.7, "The share of each of the card's figures that is reached.", low=0.01, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.gpu and (given := [name for name, value in vars(self).items() if value != getattr(Gpu, name)]):
            raise LaunchError(f"{flag_of(given[0])} needs --gpu, the card's name")

    def card(self) -> Card:
        figures = {name: value for name in Card._fields[1:] if (value := getattr(self, f"gpu_{name}"))}
        if known := CARDS.get((self.gpu or "").strip().lower()):
            return known._replace(name=f"{known.name} (altered)" if figures else known.name, **figures)
        figures = {"interconnect_gb_s": CARDS["l4"].interconnect_gb_s} | figures
        if missing := [flag_of(f"gpu_{name}") for name in Card._fields[1:] if name not in figures]:
            raise LaunchError(f"--gpu must be one of {', '.join(CARDS)}; another card needs {', '.join(missing)}")
        return Card(self.gpu or "", **figures)


class Simulation(SettingsGroup):
    cost_model: str | None = setting(None, "A file from `baton profile`, in place of --gpu.")
    network_gbit_s: float | None = setting(
        None, "Each rank's link, if workers are on separate hosts. Default: they share one.", low=0.001, high=1e6
    )
    draft_acceptance: float | None = setting(
        None, "The chance that a draft is accepted, once those before it were.", low=0, high=1
    )
    routers: int = setting(1, "Routers, of which each request goes to one at random.", low=1, high=MOST_ROUTERS)


SCENARIO_OPTIONS = [
    *options_of(Simulation, cost_model=tuple(each.name for each in fields(Gpu))),
    *options_of(Gpu, gpu=("cost_model",)),
    *LOAD_OPTIONS,
    *SERVE_OPTIONS,
]


def build_scenario(given: Given) -> Scenario:
    gpu, simulation = given.build(Gpu), given.build(Simulation)
    with given.blaming():
        if bool(gpu.gpu) == bool(simulation.cost_model):
            raise LaunchError("give either --cost-model, a file from `baton profile`, or --gpu and --model-path")
        from_file = read_costs(given.path("cost_model")) if simulation.cost_model else None
    on_gpus = not from_file or from_file.settings.get("device") == "cuda"
    completed = _with_settings_of(from_file, given) if from_file else given
    settings = completed.with_defaults(GPU_DEFAULTS if on_gpus else {}).settings()
    with given.blaming():
        if settings.fleet.disaggregation_mode != "null":
            raise LaunchError("--disaggregation-mode is for `baton worker`; a fleet takes --prefill-workers")
        if settings.speculation.speculative_algorithm and simulation.draft_acceptance is None:
            raise LaunchError("--speculative-algorithm needs --draft-acceptance, such as 0.7")
        if simulation.draft_acceptance is not None and not settings.speculation.speculative_algorithm:
            raise LaunchError("--draft-acceptance needs --speculative-algorithm, even if a drafter was profiled")
        costs_of = (lambda _: from_file) if from_file else cache(partial(estimate, gpu.card(), gpu.gpu_efficiency))
    load, targets = build_load(given), given.build(Targets)
    requests, acceptance = make_requests(load), simulation.draft_acceptance or 0.0
    return Scenario(
        settings, costs_of, load, requests, targets, simulation.network_gbit_s, acceptance, simulation.routers
    )


def _with_settings_of(costs: CostModel, given: Given) -> Given:
    """What the user leaves out is as it was profiled. A drafter is used only if it is asked for."""
    drafts, defaults = given.values.get("speculative_algorithm") == costs.settings.get("speculative_algorithm"), {}
    for option in SERVE_OPTIONS:
        value = costs.settings.get(option.name)
        if value is not None and (drafts or option.name not in DRAFTER_SETTINGS):
            defaults[option.name] = option.parse(str(value), f"{given.path('cost_model')}: settings.{option.name}")
    return given.with_defaults(defaults)
