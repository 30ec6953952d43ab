"""`baton recommend`: searches for the best fleet, and writes its config for `baton serve`."""

import sys

import yaml

from baton.bench.load.results import Targets
from baton.bench.plot import check_plot_path, draw
from baton.bench.report import figure
from baton.console import say
from baton.options import Given, parse_options
from baton.options.config_file import FORMAT_VERSION
from baton.options.option import options_of
from baton.outputs import check_outputs, write_text
from baton.plan.options import OTHER_SETTINGS, SCENARIO_OPTIONS, build_scenario
from baton.plan.predict import Prediction
from baton.plan.recommend import LEAST_GAIN, Candidate, Search
from baton.plan.report import candidate_name, failure_notes, heading, search_panels, search_table
from baton.plan.scenario import Scenario
from engine.errors import LaunchError
from engine.limits import GPU_DEFAULTS
from engine.settings import Settings, SettingsGroup, flag_of, setting

_SEARCHED = ("prefill_workers", "decode_workers")
_CHUNK_SIZES = [128, 512, 2048]
_DRAFT_LENGTHS = [0, 1, 2, 4]


class Searching(SettingsGroup):
    devices: int | None = setting(None, "The budget: GPUs, or CPU workers like the one profiled.", low=1, high=4096)
    chunk_sizes: list[int] | None = setting(
        None, f"Values of --chunked-prefill-size to try. Default: {str(_CHUNK_SIZES)[1:-1]}.", low=1, high=65536
    )
    draft_lengths: list[int] | None = setting(
        None, f"Drafts per step to try; 0 is no drafter. Default: {str(_DRAFT_LENGTHS)[1:-1]}.", low=0, high=16
    )
    output: str = setting("recommended.yaml", "The config to write for `baton serve`.")
    plot: str = setting("recommended.png", "The plot to write: .png, .svg or .pdf.")


_Space = tuple[int, list[int], list[int]]  # the devices, the chunk sizes and the draft lengths


def parse(arguments: list[str]) -> tuple[Given, Searching, Scenario, _Space]:
    options = [*options_of(Searching), *SCENARIO_OPTIONS]
    given = parse_options("recommend", arguments, options, unlisted=[*OTHER_SETTINGS, *_SEARCHED])
    searching, scenario = given.build(Searching), build_scenario(given)
    with given.blaming():
        space = _space(searching, given, scenario.settings)
        check_plot_path(searching.plot)
    check_outputs(given, output=searching.output, plot=searching.plot)
    return given, searching, scenario, space


def run(arguments: list[str]) -> None:
    given, searching, scenario, space = parse(arguments)
    search, title, output = Search(scenario, _show_progress), heading(scenario.costs), searching.output
    with given.blaming():
        best = search.run(*space)
    print(title, search_table(search.tried), sep="\n\n", end="\n\n")
    if not search.tried[best].summary.goodput:
        why = ", ".join(search.tried[best].summary.failures) or "lower the load or ease them"
        raise LaunchError(f"no fleet serves any request within the targets: {why}")
    verdict = _verdict(search, best, scenario)
    write_text(output, _serve_config(best.applied_to(scenario.settings), [title, *verdict]))
    draw(searching.plot, title, search_panels(search.tried, best, scenario.targets))
    print(*verdict, f"Wrote {searching.plot}, and a config: baton serve --config {output}", sep="\n")


def _space(searching: Searching, given: Given, settings: Settings) -> _Space:
    """Each axis has the values that were listed, or else the one that is set, or else the usual ones."""
    if not searching.devices:
        raise LaunchError("--devices must be given: how many there are to share out")
    if fixed := [name for name in _SEARCHED if name in given.values]:
        raise LaunchError(f"{flag_of(fixed[0])} is what this command chooses; give only --devices")
    if searching.draft_lengths and not settings.speculation.speculative_algorithm:
        raise LaunchError("--draft-lengths needs --speculative-algorithm")
    chunks = [settings.schedule.chunked_prefill_size] if "chunked_prefill_size" in given.values else _CHUNK_SIZES
    steps = settings.speculation.draft_steps
    drafts = [steps or 0] if steps or not settings.speculation.speculative_algorithm else _DRAFT_LENGTHS
    chunks, drafts = searching.chunk_sizes or chunks, searching.draft_lengths or drafts
    return searching.devices, sorted(set(chunks)), sorted(set(drafts))


def _show_progress(candidate: Candidate, found: Prediction | LaunchError) -> None:
    outcome = found if isinstance(found, LaunchError) else f"goodput {figure(found.summary.goodput)}"
    say(f"Tried {candidate_name(candidate)}: {outcome}")


def _verdict(search: Search, best: Candidate, scenario: Scenario) -> list[str]:
    summary, advice = search.tried[best].summary, "colocate" if best.is_colocated else "disaggregate"
    lines = [f"Recommendation: {advice}. {candidate_name(best)}: {figure(summary.goodput)} good requests a second."]
    rivals = [each.summary.goodput for fleet, each in search.tried.items() if fleet.is_colocated != best.is_colocated]
    refusals = [error for fleet, error in search.unfit.items() if fleet.is_colocated != best.is_colocated]
    kind = "disaggregated" if best.is_colocated else "colocated"
    if rivals:
        is_close = max(rivals) > summary.goodput
        why = f", a lead of under {LEAST_GAIN - 1:.0%}" if is_close else ""
        lines.append(f"The best {kind} fleet has {figure(max(rivals))}{why}.")
    else:
        lines.append(f"No {kind} fleet could be compared: {refusals[0] if refusals else 'there are too few devices'}.")
    lines += failure_notes(summary)
    if scenario.targets == Targets():
        lines.append("No targets were given, so every reply is good, however late. See --ttft-ms and --tpot-ms.")
    elif summary.good_share == 1 and scenario.load.rate:
        lines.append(
            "The recommended fleet serves this whole load within the targets. To find its limit, raise --rate."
        )
    return lines


def _serve_config(settings: Settings, comments: list[str]) -> str:
    chosen = (*_SEARCHED, *GPU_DEFAULTS)  # their defaults depend on the host
    values, defaults = settings.public(), Settings().public()
    values = {name: value for name, value in values.items() if name in chosen or value != defaults[name]}
    text = yaml.safe_dump({"version": FORMAT_VERSION} | values, sort_keys=False, width=sys.maxsize, allow_unicode=True)
    return "".join(f"# {' '.join(line.split())}\n" for line in comments) + text
