"""The flags and config keys that describe a load and its targets, for every command that takes one."""

from dataclasses import replace

from baton.bench.load.description import Load
from baton.bench.load.results import Targets
from baton.options import Given
from baton.options.option import options_of

LOAD_OPTIONS = [*options_of(Load), *options_of(Targets)]


def build_load(given: Given) -> Load:
    """Naming a trace is enough to choose that kind."""
    if given.values.get("trace"):
        given = replace(given, values={"kind": "trace"} | given.values | {"trace": str(given.path("trace"))})
    return given.build(Load)
