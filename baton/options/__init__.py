"""Makes flags, BATON_ variables and config keys from groups of settings. Flag beats variable beats file."""

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import click

from baton.options import foreign
from baton.options.config_file import read_config
from baton.options.flags import Flag, ForeignFlag, flag_for, read_flags
from baton.options.option import CONFIG_VARIABLE, KEY_FILES, Option, by_name, checked_key, variable_of
from engine.errors import LaunchError, suggestion
from engine.settings import GROUPS, Settings, SettingsGroup, flag_of
from server.files import read_text

T = TypeVar("T", bound=SettingsGroup)
_FILE, _DEFAULT = click.ParameterSource.DEFAULT_MAP, click.ParameterSource.DEFAULT


@dataclass(frozen=True)
class Given:
    """What the user set, and for the values that came from a file, where."""

    values: dict[str, Any]
    places: dict[str, str]
    config: Path | None

    def build(self, group: type[T]) -> T:
        with self.blaming():
            return group(**{each.name: self.values[each.name] for each in fields(group) if each.name in self.values})

    def settings(self) -> Settings:
        return Settings(**{name: self.build(group) for name, group in GROUPS.items()})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Given":
        return replace(self, values={**defaults, **self.values})

    def without(self, names: Collection[str]) -> "Given":
        return replace(self, values={name: value for name, value in self.values.items() if name not in names})

    def path(self, name: str) -> Path:
        """A file to read. A config file names its neighbours from its own folder."""
        folder = self.config.expanduser().parent if self.config and name in self.places else Path()
        return folder / os.path.expanduser(self.values[name])

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Leads an error that names a flag to the line that set it."""
        try:
            yield
        except LaunchError as error:
            names = (flag.replace("-", "_") for flag in re.findall(r"--([a-z][a-z\d-]*)", str(error)))
            if name := next((each for each in names if each in self.places), None):
                raise LaunchError(f"{self.places[name]} {str(error).replace(flag_of(name), name, 1)}") from None
            raise


def parse_options(
    command: str,
    arguments: list[str],
    options: Sequence[Option],
    environment: Mapping[str, str] = os.environ,
    unlisted: Collection[str] = (),
    unused: Sequence[Option] = (),
) -> Given:
    """`unlisted` options are left out of --help. `unused` ones may be in a shared file, and are dropped."""
    own, sample = by_name([*unused, *options]), options[0].name
    theirs = by_name(each for each in foreign.OPTIONS if command in foreign.SERVING_COMMANDS and each.name not in own)
    known = own | theirs
    if theirs:
        arguments = _with_model_flag(foreign.respelled(arguments))
    places: dict[str, str] = {}

    def take_config(context: click.Context, flag: click.Parameter, path: str | None) -> Path | None:
        if path:
            context.default_map, found = read_config(Path(path), known)
            places.update(found)
        return Path(path) if path else None

    help = "A YAML file of settings."
    config = Flag(
        ["--config"], envvar=[CONFIG_VARIABLE], metavar="FILE", help=help, is_eager=True, callback=take_config
    )
    flags = {option.name: flag_for(option, option.name in unlisted) for option in options}
    flags |= {name: ForeignFlag(name) for name in theirs}
    epilog = f"Every flag is also a key of the --config file and a variable: {sample}, {variable_of(sample)}."
    context = read_flags(command, arguments, [config, *flags.values()], epilog, obj=environment)
    _warn_of_near_misses(environment, by_name(options))
    sources = {name: source for name in flags if (source := context.get_parameter_source(name)) and source != _DEFAULT}
    replaced = {old for new in sources for old in known[new].replaces if sources[new] < sources.get(old, _DEFAULT)}
    places = {name: place for name, place in places.items() if sources.get(name) == _FILE and name not in replaced}
    values = {
        name: known[name].parse(context.params[name], flags[name].variable or flag_of(name))
        for name in sources
        if name not in replaced and known[name] not in unused
    }
    if theirs:
        values = foreign.with_own_layers(_translated(values, sources, theirs))
    for file, key in KEY_FILES.items():
        if path := values.pop(file, None):
            if key in values:
                raise LaunchError(f"give {flag_of(key)} or {flag_of(file)}, not both")
            values[key] = _read_key(Path(path), flag_of(file))
    return Given(values, places, context.params["config"])


def _with_model_flag(arguments: list[str]) -> list[str]:
    """As in `vllm serve MODEL`. Only the first word can be one: a later one could be part of a key."""
    if not arguments or arguments[0].startswith("-"):
        return arguments
    if re.search("[=:]", arguments[0]) and not os.path.exists(os.path.expanduser(arguments[0])):  # a mistyped setting
        return arguments
    if any(re.match("--model([-_]path)?(=|$)", word) for word in arguments):
        raise LaunchError("give the model first or with --model-path, not both")
    return ["--model-path", *arguments]


def _translated(values: dict[str, Any], sources: Mapping[str, int], theirs: Mapping[str, Option]) -> dict[str, Any]:
    """Each of `theirs` has parsed to the settings that it stands for."""
    if ignored := [flag_of(name) for name in values if name in theirs and type(theirs[name].kind) is foreign.Ignored]:
        print(f"baton: ignoring {', '.join(ignored)}, which cannot change a reply", file=sys.stderr)
    settings: dict[str, Any] = {}
    for name in sorted(values, key=lambda name: (-sources[name], name not in theirs)):  # the strongest last
        settings |= values[name] if name in theirs else {name: values[name]}
    return settings


def _warn_of_near_misses(environment: Mapping[str, str], known: Collection[str]) -> None:
    """Other parts of Baton have variables of their own, so only a near miss is worth a word."""
    for name in sorted(environment.keys() - set(map(variable_of, known))):
        if name.startswith("BATON_") and (hint := suggestion(name.removeprefix("BATON_").lower(), known, cutoff=0.85)):
            print(f"baton: ignoring {name}; did you mean {variable_of(hint)}?", file=sys.stderr)


def _read_key(path: Path, flag: str) -> str:
    if not os.path.exists(os.path.expanduser(path)):  # perhaps it is the key itself, so it is not quoted
        raise LaunchError(f"{flag} names a file that does not exist")
    return checked_key(read_text(path), f"{flag} {path}")
