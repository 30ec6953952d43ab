"""The spellings of --lora-paths: NAME=PATH words, and SGLang's and vLLM's JSON."""

import json
import re
from typing import Any

from engine.errors import LaunchError

_NEXT_PAIR = re.compile(r"[,\s]+(?=[^,\s=]+=)")  # so a path may have spaces
_KEYS = ("lora_name", "lora_path"), ("name", "path")


def adapter_paths(text: str, source: str) -> list[str]:
    """Each as NAME=PATH."""
    if not (text := text.strip()).startswith(("{", "[")):
        return _NEXT_PAIR.split(text)
    try:
        return _pairs(json.loads("[" + re.sub(r"}\s*{", "},{", text) + "]"))
    except (ValueError, RecursionError):
        raise LaunchError(f"{source} must be NAME=PATH, or JSON with a name and a path") from None


def _pairs(value: Any) -> list[str]:
    if isinstance(value, list):
        return [pair for each in value for pair in _pairs(each)]
    if not isinstance(value, dict):
        return [str(value)]
    named = [(value[name], value[path]) for name, path in _KEYS if name in value and path in value]
    return [f"{name}={path}" for name, path in named or value.items()]
