"""Reads and writes a cost model's JSON. A fault is reported with its line and its field."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
import yaml

from baton.plan.cost import VERSION, CostModel, Part
from engine.errors import LaunchError, suggestion
from server.files import read_text


def format_costs(costs: CostModel) -> str:
    text = json.dumps(msgspec.to_builtins(costs), indent=2)
    return re.sub(r"\[\s+(\d+),\s+([\d.e+-]+)\s+\]", r"[\1, \2]", text) + "\n"  # a line for each point of a curve


def read_costs(path: Path) -> CostModel:
    text = read_text(path)
    try:
        raw = json.loads(text)
    except json.JSONDecodeError as error:
        raise LaunchError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise LaunchError(f"{path} is not a cost model; `baton profile` writes one") from None
    if isinstance(raw, dict) and str(raw.get("version", VERSION)) not in (f"{VERSION}", f"{VERSION}.0"):
        raise LaunchError(
            f"{path}, line {_line_of(text, ['version'])}: this release of Baton reads only version {VERSION} of cost"
            " models; a file of a later version needs a later release"
        )
    try:
        return msgspec.convert(raw, CostModel, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        steps: list[str] = re.findall(r"\w+", place)
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
            hint = suggestion(unknown[1], [name for part in Part.__subclasses__() for name in part.__struct_fields__])
            steps, problem = [*steps, unknown[1]], "unknown key" + (f"; did you mean {hint}?" if hint else "")
        field = ".".join(steps) or "the cost model"
        raise LaunchError(f"{path}, line {_line_of(text, steps)}: {field}: {problem[0].lower()}{problem[1:]}") from None


def _line_of(text: str, steps: list[str]) -> int:
    """JSON is YAML, whose parser keeps the places."""
    try:
        node: Any = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except yaml.YAMLError:
        return 1
    for step in steps:
        if isinstance(node, yaml.MappingNode):
            node = {key.value: value for key, value in node.value}.get(step, node)
        elif isinstance(node, yaml.SequenceNode):
            node = node.value[int(step)]
    return node.start_mark.line + 1
