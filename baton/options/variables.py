"""How a launcher hands settings to a child: in BATON_ variables, out of sight of `ps`."""

import os
from collections.abc import Mapping
from typing import Any

from baton.options import parse_options
from baton.options.option import CONFIG_VARIABLE, HTTP_KEYS, SETTINGS, by_name, variable_of
from engine.settings import Settings


def from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    return parse_options("worker", [], SETTINGS, environment).values


def to_environment(settings: Settings) -> dict[str, str]:
    """This process's environment, changed so that a worker reads these settings from it, less the HTTP keys."""
    ours, defaults = {CONFIG_VARIABLE, *map(variable_of, by_name(SETTINGS))}, Settings().flat()
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    for name, value in settings.flat().items():
        if value != defaults[name] and name not in HTTP_KEYS:
            environment[variable_of(name)] = str(value)
    return environment
