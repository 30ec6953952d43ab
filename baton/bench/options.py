"""The flags and config keys that describe a load and its targets, for every command that takes one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace

from baton.bench.load.description import Lengths, Load, LoadError
from baton.bench.load.results import Targets
from baton.options import Given
from baton.options.option import flag_of, options_of
from engine.errors import LaunchError

LOAD_OPTIONS = [
    *(
        replace(each, kind=str, default=str(each.default)) if each.kind is Lengths else each
        for each in options_of(Load)
    ),
    *options_of(Targets),
]


def build_load(given: Given) -> Load:
    values = {each.name: given.values.get(each.name) for each in fields(Load)}
    if values["trace"]:
        values["trace"] = str(given.path("trace"))
    with as_flags(given):
        return Load.parse(values)


def build_targets(given: Given) -> Targets:
    with as_flags(given):
        return Targets.parse({each.name: given.values.get(each.name) for each in fields(Targets)})


@contextmanager
def as_flags(given: Given) -> Iterator[None]:
    """Spells the field of a LoadError as the user did: as a flag, or as a key on its line."""
    with given.blaming():
        try:
            yield
        except LoadError as error:
            raise LaunchError(f"{flag_of(error.field)} {error.problem}") from None
