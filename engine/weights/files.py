"""Turns a model path, a folder or a Hugging Face name, into a local folder."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from engine.errors import LaunchError
from engine.families.config import read_json
from engine.families.tiktoken_file import TIKTOKEN_FILE
from engine.weights import hub
from engine.weights.tokenizer import declared_digest, vocabulary_file

T = TypeVar("T")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PICKLED = "pytorch_model.bin"  # as the first EAGLE heads were published
TEMPLATE_FILES = {  # and their templates' names
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
_DRAFT_FILES = ["config.json", "hf_quant_config.json", "tokenizer.json", _INDEX]
_SMALL_FILES = [
    *_DRAFT_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    TIKTOKEN_FILE,
    *TEMPLATE_FILES,
]


def model_folder(model_path: str, weights: bool = True) -> Path:
    """A folder with the model's config, its tokenizer and, if `weights`, its safetensors files."""
    if not model_path:
        raise LaunchError("no model given: pass --model-path with a folder or a Hugging Face name")
    folder = Path(os.path.expanduser(model_path))
    if os.path.exists(folder):
        if not (folder / "config.json").is_file():
            raise LaunchError(f"model {model_path} is not a folder with a config.json")
        for path in (folder / file for file in _SMALL_FILES):
            if path.is_symlink() and not path.exists():  # as in a snapshot that was copied without its blobs
                raise LaunchError(f"{path} is a link to {path.readlink()}, which is missing")
        return folder.resolve()
    if not _HUB_NAME.fullmatch(model_path):
        raise LaunchError(f"model folder {model_path} does not exist")
    folder = hub.with_small_files(model_path, _SMALL_FILES, _has_all_kinds)
    if weights and (missing := hub.with_weights(model_path, folder, _weight_names(folder))):
        raise LaunchError(f"model {model_path} has no {missing[0]}; only safetensors weights are supported")
    return folder


def draft_folder(path: str) -> Path:
    """Like `model_folder`, but a draft head has no tokenizer, and its weights may be in torch's own format."""
    if os.path.exists(os.path.expanduser(path)) or not _HUB_NAME.fullmatch(path):
        return model_folder(path)
    folder = hub.with_small_files(path, _DRAFT_FILES, _has_weights)
    if not _has_weights(folder) and hub.with_weights(path, folder, _weight_names(folder)):
        hub.with_weights(path, folder, [_PICKLED])
    return folder


def adapter_folder(path: str) -> Path:
    """A PEFT adapter's. Its name on the hub may have been given new content, so the hub is always asked."""
    if os.path.exists(folder := Path(os.path.expanduser(path))):
        return folder
    if not _HUB_NAME.fullmatch(path):
        raise LaunchError(f"adapter folder {path} does not exist")
    return hub.fetch(path, ["adapter_config.json", "adapter_model.safetensors"], kind="adapter")


def weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        return [folder / name for name in _weight_names(folder)]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    if (folder / _PICKLED).exists():
        return [folder / _PICKLED]
    raise LaunchError(f"{folder} has no .safetensors weights")


def weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file, if there is an index."""
    if not (folder / _INDEX).is_file():
        return {}
    files = read_json(folder / _INDEX).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise LaunchError(f"{folder / _INDEX} is not a safetensors index")
    return files


def merge_shards(folder: Path, list_shard: Callable[[Path], Mapping[str, T]]) -> dict[str, T]:
    """A tensor that is in two files, as when shards are left from an earlier save, comes from where the index says."""
    found: dict[str, tuple[Path, T]] = {}
    paths = weight_files(folder)
    indexed = weight_map(folder) if len(paths) > 1 else {}
    for path in paths:
        for name, tensor in list_shard(path).items():
            if name in found and name not in indexed:
                raise LaunchError(f"{name} is in both {found[name][0]} and {path}; remove the file that is out of date")
            if name not in found or path == folder / indexed[name]:
                found[name] = path, tensor
    return {name: tensor for name, (_, tensor) in found.items()}


def tokenizer_digest(folder: Path) -> str:
    if not (path := vocabulary_file(folder)):
        return "missing"
    return hashlib.blake2b(path.read_bytes() + declared_digest(folder), digest_size=8).hexdigest()


def _has_weights(folder: Path) -> bool:
    return (folder / _PICKLED).is_file() or all((folder / file).is_file() for file in _weight_names(folder))


def _weight_names(folder: Path) -> list[str]:
    # Going by the index leaves out the second copy of the weights that some repositories hold.
    return sorted(set(weight_map(folder).values())) or [_SINGLE]


def _has_all_kinds(snapshot: Path) -> bool:
    """Whether it has a tokenizer, a generation config and a chat template, or knows that there is none."""
    if hub.not_cached(snapshot, ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]):
        return False
    if not vocabulary_file(snapshot) and hub.not_cached(snapshot, [TIKTOKEN_FILE]):
        return False
    config = snapshot / "tokenizer_config.json"
    if (config.is_file() and read_json(config).get("chat_template")) or (snapshot / "chat_template.json").is_file():
        return True
    return not hub.not_cached(snapshot, ["chat_template.jinja"])
