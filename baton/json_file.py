"""Reads the JSON and the JSON Lines that users give us. A fault is reported with its line and its field."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from engine.errors import LaunchError, suggestion

T = TypeVar("T")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. Where files were joined, any line may begin with a byte order mark."""
    lines = (line.strip().lstrip("\ufeff") for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(lines, start=1) if line]


@contextmanager
def at_line(path: Path, line: int = 1) -> Iterator[None]:
    """Gives its place to an error about the text that starts on this line."""
    try:
        yield
    except json.JSONDecodeError as error:
        advice = "" if "\n" in error.doc else "; each line must be one whole JSON value"
        problem = f"not valid JSON ({error.msg}, column {error.colno}){advice}"
        raise LaunchError(f"{path}, line {line + error.lineno - 1}: {problem}") from None
    except RecursionError:
        raise LaunchError(f"{path}, line {line}: it is nested too deeply") from None
    except (LaunchError, ValueError) as error:
        raise LaunchError(f"{path}, line {line}: {error}") from None


def parse_struct(kind: type[T], version: int, text: str, path: Path, line: int = 1) -> T:
    """A number may be spelled as text, and a whole one as a float, as data frames write them."""
    with at_line(path, line):
        raw = json.loads(text)
    if isinstance(raw, dict) and raw.get("version") not in (None, version, str(version)):
        raise LaunchError(
            f"{path}, line {line + _line_of(text, ['version'])}: this release of Baton reads only version {version};"
            " a file of a later version needs a later release"
        )
    try:
        return msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        steps: list[str] = re.findall(r"\w+", place)
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
            parts = msgspec.json.schema(kind)["$defs"].values()
            hint = suggestion(unknown[1], [name for part in parts for name in part["properties"]])
            steps, problem = [*steps, unknown[1]], "unknown key" + (f"; did you mean {hint}?" if hint else "")
        field, line = f"{'.'.join(steps)}: " if steps else "", line + _line_of(text, steps)
        raise LaunchError(f"{path}, line {line}: {field}{problem[0].lower()}{problem[1:]}") from None


def _line_of(text: str, steps: list[str]) -> int:
    """Counted from 0. JSON is YAML, whose parser keeps the places."""
    if "\n" not in text:
        return 0
    try:
        node: Any = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return 0
    for step in steps:
        if isinstance(node, yaml.MappingNode):
            node = {key.value: value for key, value in node.value}.get(step, node)
        elif isinstance(node, yaml.SequenceNode):
            node = node.value[int(step)]
    return node.start_mark.line
