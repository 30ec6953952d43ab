"""Turns what a Python caller gives into what a command or a request would hold."""

import json
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from baton.library import wire
from baton.library.errors import RequestError

Tensors = Iterable[tuple[str, Any]] | Mapping[str, Any]


def flags_of(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={_text(value)}" for name, value in settings.items() if value is not None]


def _text(value: Any) -> str:
    if isinstance(value, Mapping):  # such as vLLM's `speculative_config`
        return json.dumps(dict(value), default=str)
    return ",".join(map(_text, value)) if isinstance(value, list | tuple) else str(value)


def prompts_of(prompts: Any) -> tuple[list[Any], bool]:
    """And whether it was a lone prompt: a text, or token ids."""
    if isinstance(prompts, str):
        return [prompts], True
    items = _listed(prompts, "prompts must be a text, token ids, or a list of either")
    return ([items], True) if items and isinstance(items[0], Integral) else (items, False)


def conversations_of(messages: Any) -> tuple[list[Any], bool]:
    """And whether it was a lone conversation."""
    items = _listed(messages, 'messages must be a list, such as [{"role": "user", "content": "Hi!"}]')
    return (items, False) if not items or isinstance(items[0], list | tuple) else ([items], True)


def generation(is_chat: bool, inputs: list[Any], options: Mapping[str, Any], is_streamed: bool) -> wire.Generate:
    return wire.Generate(is_chat, [_json(each) for each in inputs], _json(options), is_streamed)


def update(weights: Tensors | str | os.PathLike[str], version: object, folder: str) -> wire.Update:
    """Tensors go into `folder` one by one, so that only one is ever copied to memory, and tied ones need no care."""
    label = None if version is None else str(version)
    if isinstance(weights, str | os.PathLike):
        path = os.fspath(weights)
        return wire.Update(os.path.abspath(path) if os.path.exists(path) else path, label, is_checkpoint=True)
    from safetensors.torch import save_file  # it imports torch, which whoever has tensors has done

    count = 0
    for count, pair in enumerate(weights.items() if isinstance(weights, Mapping) else weights, 1):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and hasattr(pair[1], "detach")):
            raise RequestError("weights must be a path, or names with torch tensors, as named_parameters() gives")
        save_file({pair[0]: pair[1].detach().cpu().contiguous()}, Path(folder, f"{count}.safetensors"))
    if not count:
        raise RequestError("weights has no tensors; an iterator can be read only once")
    return wire.Update(folder, label, is_checkpoint=False)


def adapter(name: str, path: str | os.PathLike[str] | None) -> wire.Adapter:
    if not isinstance(name, str) or not isinstance(path, str | os.PathLike | None):
        raise RequestError("lora_name must be a text, and lora_path a folder or a Hugging Face name")
    return wire.Adapter(name, None if path is None else os.path.abspath(path) if os.path.exists(path) else str(path))


def memory(releases: bool, tags: Iterable[str] | None) -> wire.Memory:
    names = [] if tags is None else _listed(tags, 'tags must be a list, such as ["weights", "kv_cache"]')
    return wire.Memory(releases, list(map(str, names)))


def _listed(items: Any, problem: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"{problem}; got {type(items).__name__}")
    return items.tolist() if hasattr(items, "tolist") else list(items)


def _json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    if hasattr(value, "model_dump") and not isinstance(value, type):  # such as the openai package's messages
        return value.model_dump(mode="json", exclude_none=True)
    raise RequestError(f"prompts, messages and parameters must be plain data, as in JSON; got {type(value).__name__}")
