"""`baton predict`: simulates one fleet under one load."""

import json
from dataclasses import asdict

from baton.console import Progress
from baton.options import Given, parse_options
from baton.options.option import options_of
from baton.outputs import check_outputs, write_text
from baton.plan.options import FLEET_SETTINGS, OTHER_SETTINGS, SCENARIO_OPTIONS, build_scenario
from baton.plan.predict import predict
from baton.plan.report import fleet_name, heading, prediction_table
from baton.plan.scenario import Scenario
from engine.settings import SettingsGroup, setting

PREDICTION_VERSION = 1  #: A prediction (`version`)


class Predicting(SettingsGroup):
    output: str = setting("prediction.json", "The file to write.")


def parse(arguments: list[str]) -> tuple[Given, Scenario, str]:
    given = parse_options("predict", arguments, [*options_of(Predicting), *SCENARIO_OPTIONS], unlisted=OTHER_SETTINGS)
    scenario, output = build_scenario(given), given.build(Predicting).output
    check_outputs(given, output=output)
    return given, scenario, output


def run(arguments: list[str]) -> None:
    given, scenario, output = parse(arguments)
    settings = scenario.settings
    name = fleet_name(settings.fleet.prefill_workers, settings.fleet.decode_workers)
    with given.blaming(), Progress(name, "Simulating") as progress:
        prediction = predict(scenario, progress.show)
    load = scenario.load.as_json()
    document = {
        "version": PREDICTION_VERSION,
        "estimate": scenario.costs.estimate,
        "hardware": scenario.costs.hardware,
        "settings": {name: settings.flat()[name] for name in FLEET_SETTINGS},
        "routers": scenario.routers,
        "network_gbit_s": scenario.network_gbit_s,
        "draft_acceptance": given.values.get("draft_acceptance"),
        "load": load | {"trace": given.values["trace"]} if "trace" in load else load,  # the same from any folder
        "targets": asdict(scenario.targets),
        "summary": asdict(prediction.summary),
        "utilisation": {"router": prediction.router} | {role: asdict(use) for role, use in prediction.roles.items()},
        "counters": prediction.counters,
    }
    write_text(output, json.dumps(document, indent=2) + "\n")
    print(heading(scenario.costs), prediction_table(name, prediction), f"Wrote {output}", sep="\n\n")
