"""BATON_ variables: how users set options, and how a launcher hands settings to a child."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from baton.options.option import HTTP_KEYS, NEVER_EMPTY, SETTINGS, Option, by_name
from engine.errors import suggestion
from engine.settings import Settings

CONFIG_VARIABLE = "BATON_CONFIG"


def variable_of(name: str) -> str:
    return "BATON_" + name.upper()


def from_environment(environment: Mapping[str, str], options: Iterable[Option] = SETTINGS) -> dict[str, Any]:
    known = by_name(options)
    variables = {variable_of(name): option for name, option in known.items()}
    for name in environment:
        # Other parts of Baton have variables of their own, so only a near miss is worth a word.
        if name.startswith("BATON_") and name not in variables:
            hint = suggestion(name.removeprefix("BATON_").lower(), known, cutoff=0.85)
            if hint:
                print(f"baton: ignoring {name}; did you mean {variable_of(hint)}?", file=sys.stderr)
    return {
        option.name: option.parse(environment[name], name)
        for name, option in variables.items()
        if environment.get(name) or (name in environment and option.name in NEVER_EMPTY)
    }


def to_environment(settings: Settings) -> dict[str, str]:
    """This process's environment, changed so that a worker reads these settings from it, less the HTTP keys."""
    ours = {CONFIG_VARIABLE, *map(variable_of, by_name(SETTINGS))}
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    for option, value in zip(SETTINGS, settings.flat().values(), strict=True):
        if value != option.default and option.name not in HTTP_KEYS:
            environment[variable_of(option.name)] = str(value)
    return environment
