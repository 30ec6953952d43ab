"""Makes flags, BATON_ variables and config keys from dataclasses of settings. Flag beats variable beats file."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from baton.options.config_file import read_config
from baton.options.flags import read_flags
from baton.options.option import KEY_FILES, Option, by_name, checked_key, flag_of
from baton.options.variables import CONFIG_VARIABLE, from_environment
from engine.errors import LaunchError
from engine.settings import GROUPS, Settings
from server.files import read_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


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
    known = by_name([*unused, *options])
    flags = read_flags(command, arguments, options, unlisted)
    config = flags.pop("config", None) or environment.get(CONFIG_VARIABLE)
    from_file, places = read_config(Path(config), known) if config else ({}, {})
    from_flags = {name: known[name].parse(text, flag_of(name)) for name, text in flags.items()}
    from_variables = from_environment(environment, options)
    values: dict[str, Any] = {}
    for layer in (from_file, from_variables, from_flags):
        replaced = {other for name in layer for other in known[name].replaces}
        values = {name: value for name, value in values.items() if name not in replaced} | layer
    for option in unused:
        values.pop(option.name, None)
    for file, key in KEY_FILES.items():
        if path := values.pop(file, None):
            if key in values:
                raise LaunchError(f"give {flag_of(key)} or {flag_of(file)}, not both")
            values[key] = _read_key(Path(path), flag_of(file))
    places = {name: places[name] for name in places.keys() & values.keys() - from_variables.keys() - from_flags.keys()}
    return Given(values, places, Path(config) if config else None)


def _read_key(path: Path, flag: str) -> str:
    if not os.path.exists(os.path.expanduser(path)):  # perhaps it is the key itself, so it is not quoted
        raise LaunchError(f"{flag} names a file that does not exist")
    return checked_key(read_text(path), f"{flag} {path}")
