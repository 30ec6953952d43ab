"""Reads a YAML config file as text values, so that a key is parsed exactly as its flag is."""

import json
import re
from collections.abc import Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from baton.options.option import NEVER_EMPTY, Option
from engine.errors import LaunchError, suggestion
from server.files import read_text

FORMAT_VERSION = 1  #: A config file (`version`, which is optional)
MOST_CHARACTERS = 1 << 20  #: Characters in a config file's keys and values, aliases expanded. A list or section adds 1.
_SYMBOL_FIRST = re.compile(r"[\w-]+: +[*:@%`]")  # as in `allowed_origins: *` and `host: ::`


def read_config(path: Path, known: Mapping[str, Option]) -> tuple[dict[str, str], dict[str, str]]:
    """The texts by their options' names, and where each one is. A null is left out."""
    try:
        return _settings(path, known)
    except RecursionError:
        raise LaunchError(f"{path} is nested too deeply") from None


def _settings(path: Path, known: Mapping[str, Option]) -> tuple[dict[str, str], dict[str, str]]:
    texts: dict[str, str] = {}
    places: dict[str, str] = {}
    for key, value in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}:"
        option = known.get(name := str(key.value).strip().lower().lstrip("-").replace("-", "_"))
        text = _text(key, value, place, option)
        if _is_version(key.value):
            continue
        if option is None:
            hint = suggestion(name, known)
            raise LaunchError(f"{place} unknown key {key.value!r}" + (f"; did you mean {hint}?" if hint else ""))
        if option.name in places:
            raise LaunchError(f"{place} {option.name} is set twice")
        if text is not None or option.name in NEVER_EMPTY:
            texts[option.name] = text or ""
            option.parse(text or "", f"{place} {key.value}")  # even if a flag overrides it
        places[option.name] = place
    return texts, places


def _entries(path: Path) -> list[tuple[Any, Any]]:
    """The YAML nodes of each key and its value."""
    import yaml  # most launches have no file

    text = re.sub("[\t\N{NO-BREAK SPACE}]", " ", read_text(path))  # they look like spaces, and PyYAML takes neither
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = re.sub(r" '[^ ]{4,}'", "", problem or str(error).splitlines()[0])  # what it quotes may be a key
        if problem.endswith("another document"):
            problem = "a config has no `---` below its first line"
        elif mark and _SYMBOL_FIRST.match(text, mark.index - mark.column):
            problem = "put the value in quotes"
        raise LaunchError(f"{place}: not valid YAML: {problem}") from None
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise LaunchError(f"{path} must hold one `key: value` on each line")
    _check_size(path, root.value)
    for key, value in root.value:  # first, since a later format may have keys and sections that this one lacks
        if _is_version(key.value) and str(value.value).strip() not in (f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0"):
            raise LaunchError(
                f"{path}, line {key.start_mark.line + 1}: this release of Baton reads only `version: {FORMAT_VERSION}`;"
                " a file of a later version needs a later release"
            )
    return root.value


def _check_size(path: Path, entries: list[tuple[Any, Any]]) -> None:
    """An alias is its anchor's node again, so a few lines can stand for more than any memory holds."""

    @cache
    def size(node: Any) -> int:
        if node.id == "scalar":
            return len(node.value) or 1
        return 1 + sum(map(size, node.value if node.id == "sequence" else chain(*node.value)))

    total = 0
    for key, value in entries:
        if (total := total + size(key) + size(value)) > MOST_CHARACTERS:
            raise LaunchError(
                f"{path}, line {key.start_mark.line + 1}: with each alias written out, the settings"
                f" are longer than the limit of {MOST_CHARACTERS} characters"
            )


def _text(key: Any, value: Any, place: str, option: Option | None) -> str | None:
    """None for a null or missing value, or an empty list."""
    is_list = value.id == "sequence" and (option is None or option.is_list)
    is_plain = all(node.id == "scalar" for node in (key, *(value.value if is_list else [value])))
    if option and option.takes_json and not is_plain:  # as in vLLM's config files
        return json.dumps(_data(value, place)) if value.value else None
    if not is_plain:
        raise LaunchError(f"{place} a setting has one plain value, not a list or a section")
    if re.search(r"[:=\s]", key.value.strip()):  # a value is stuck to it, and must not be quoted in a message
        raise LaunchError(f"{place} write `key: value`, with a space after the colon")
    if is_list:
        return ",".join(item.value for item in value.value) if value.value else None
    if value.value and value.end_mark.line > key.start_mark.line:  # YAML joins an indented line to the one above
        raise LaunchError(f"{place} a value must end on its key's line; is the next line indented?")
    return None if value.tag.endswith(":null") else value.value


def _data(node: Any, place: str) -> Any:
    if node.id == "scalar":
        return "" if node.tag.endswith(":null") else node.value
    if node.id == "sequence":
        return [_data(item, place) for item in node.value]
    if any(key.id != "scalar" for key, _ in node.value):
        raise LaunchError(f"{place} a key is plain text, not a list or a section")
    return {_data(key, place): _data(value, place) for key, value in node.value}


def _is_version(key: object) -> bool:
    return isinstance(key, str) and key.strip().lower() == "version"
