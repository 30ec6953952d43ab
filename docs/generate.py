"""Writes docs/reference.md from the code: `python -m docs.generate`.

Flags bring their help, routes their handlers' docstrings and metrics their help. A limit or a format's version is a
constant whose comment begins `#:`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from unittest.mock import MagicMock

from baton.options.foreign import ROWS, Ignored, Refused
from baton.options.option import SETTINGS
from engine.settings import GROUPS, SettingsGroup, flag_of
from server.app import ROUTES
from server.http.route import Role
from server.monitoring.metrics import Latencies, Metrics
from server.protocol.foreign import REFUSALS, WHY_IGNORED

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
TITLES = {"http": "HTTP", "lora": "LoRA"}
Row = tuple[str, ...]


def page() -> str:
    limits = [(note, amount(name, value)) for name, value, note in constants() if "VERSION" not in name]
    formats = [(note, str(value)) for name, value, note in constants() if "VERSION" in name]
    groups = "\n\n".join(
        f"### {TITLES.get(name, name.capitalize())}\n\n{table(('Flag', 'Meaning'), flags(group))}"
        for name, group in GROUPS.items()
    )
    return f"""# Reference

`python -m docs.generate` writes this page from the code.

## Flags

These are the [settings](start.md#settings) of `baton serve`, `baton router` and `baton worker`. \
`baton --help` lists the other commands.

{groups}

## Flags of vLLM and SGLang

Those that are other names for a setting are above. These are also keys of a config file, but not variables.
[Compatibility](compatibility.md#coming-from-vllm-or-sglang) has the rule.

{table(("Flag", "What happens"), foreign_flags())}

## Fields of vLLM and SGLang

{table(("Field", "What happens"), foreign_fields())}

## Routes

{table(("Route", "[Key](security.md#keys)", "What it does"), routes())}

## Metrics

Series of a single rank have the labels `worker`, `role` and `rank`.

{table(("Series", "Meaning"), metrics())}

## Limits

[Flags](#admission) set further limits.

{table(("What", "At most"), limits)}

## Formats

{table(("Format, and where its version is", "Version"), formats)}
"""


def table(header: Row, rows: Iterable[Row]) -> str:
    first, *rest = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def flags(group: type[SettingsGroup]) -> Iterator[Row]:
    own = {field.name for field in fields(group)}
    for option in (each for each in SETTINGS if each.name in own):
        names = ", ".join(f"`{flag_of(name)}`" for name in (option.name, *option.aliases))
        choices = f" Values: {', '.join(f'`{each}`' for each in option.choices)}." if option.choices else ""
        has_default = option.default not in (None, "", ()) and option.default is not False
        yield names, option.help + choices + (f" Default: `{option.default}`." if has_default else "")


def foreign_flags() -> Iterator[Row]:
    for row in ROWS:
        verb = {Ignored: "Ignored", Refused: "Refused"}.get(type(row), "Implemented")
        yield listed(row.names, "--"), f"{verb}{unless(getattr(row, 'neutral', ()))}: {row.note}."


def foreign_fields() -> Iterator[Row]:
    yield from ((listed(names), f"Ignored. {why}.") for why, names in WHY_IGNORED.items())
    yield from ((listed(row.names), f"Refused{unless(row.neutral)}: {row.instead}.") for row in REFUSALS)


def listed(names: str, prefix: str = "") -> str:
    return ", ".join(f"`{prefix}{name}`" for name in names.split())


def unless(values: tuple[object, ...]) -> str:
    return f", unless it is {' or '.join(f'`{each}`' for each in values)}" if values else ""


def routes() -> Iterator[Row]:
    """A handler without a docstring only says why Baton lacks that route."""
    found = defaultdict(list)
    for route in (route for route in ROUTES if route.description):
        found[{Role.OPEN: "none", Role.ADMIN: "admin"}.get(route.role, "API"), route.description].append(route)
    for (key, description), same in found.items():
        methods = ",".join(sorted({method for route in same for method in route.methods}))
        names = sorted(dict.fromkeys(route.path_format for route in same), key=len)
        yield f"{methods} " + ", ".join(f"`{name}`" for name in names), key, description


def metrics() -> Iterator[Row]:
    yield from (
        (f"`{name}`", help)
        for name, help in re.findall(r"# HELP (\S+) (.*)", Metrics(MagicMock(), Latencies()).page().decode())
    )


def constants() -> Iterator[tuple[str, float, str]]:
    """They are read as text, because some of their modules take seconds to import."""
    for package in ("server", "engine", "disagg", "baton"):
        for path in sorted((ROOT / package).rglob("*.py")):
            for name, arithmetic, note in re.findall(r"^(\w+) = (.*)  #: (.*)", path.read_text(), re.MULTILINE):
                yield name, eval(arithmetic, {}), note


def amount(name: str, value: float) -> str:
    if name.endswith("BYTES"):
        power = (int(value).bit_length() - 1) // 10
        return f"{value / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
    return f"{value:g} s" if name.endswith("SECONDS") else f"{value:,}"


if __name__ == "__main__":
    PAGE.write_text(page())
