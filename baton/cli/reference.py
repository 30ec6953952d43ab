"""Rewrites the table of settings in a Markdown page: `python -m baton.cli.reference docs/configuration.md`."""

import sys
from pathlib import Path

from baton.options.option import SETTINGS, Option, flag_of

_HEADER = "| Flag | Value | Default | Meaning |\n|---|---|---|---|\n"
_KINDS = {bool: "switch", int: "integer", float: "number", str: "text", list: "list"}


def with_current_table(page: str) -> str:
    """The table is the last thing on the page."""
    return page[: page.index(_HEADER)] + _HEADER + "".join(map(_row, SETTINGS))


def _row(option: Option) -> str:
    flags = ", ".join(f"`{flag_of(name)}`" for name in (option.name, *option.aliases))
    value = ", ".join(f"`{choice}`" for choice in option.choices) or _KINDS[option.kind]
    default = "" if option.default in (None, "") or option.default is False else f"`{option.default}`"
    meaning = option.help.replace("|", r"\|")
    return f"| {flags} | {value} | {default} | {meaning} |\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_table(path.read_text()))
