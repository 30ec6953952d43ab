"""Reads a folder that PEFT saved, without torch, and refuses whatever is not plain LoRA."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from engine.lora.file import FLOATS, AdapterError, Copy, Recipe, Stored, split, write_adapter_file
from engine.weights.header import ITEM_BYTES

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MOST_BYTES = 8 << 30  #: An adapter's file of tensors
MOST_CONFIG_BYTES = 16 << 20  #: An adapter's config file

_MERGE = "merge the adapter into the model, and serve that"
_RECIPE = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters")
# They matter only in training, or only say which tensors there are. Any other key must be empty or false.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    # The others also change the base model's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")
_COPY = re.compile(r"(?P<module>.+?)(\.base_layer)?\.weight")
_EXPONENT_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}


def convert(folder: Path, target: Path) -> str:
    """Writes the adapter in `folder` as an `AdapterFile`, and gives its id. Raises AdapterError."""
    recipe, factors, copies = _recipe(folder / CONFIG), dict[str, Stored](), dict[str, Stored]()
    for stored, tensor in _tensors(folder).items():
        name = stored.removeprefix("base_model.model.")
        match = (factor := _FACTOR.fullmatch(name)) or ("lora_" not in name and _COPY.fullmatch(name))
        if not match or len(tensor.shape) != 2 or 0 in tensor.shape:
            raise AdapterError(f"{stored} in {folder} is not LoRA of a linear layer or an embedding; {_MERGE}")
        if tensor.dtype not in FLOATS:
            raise AdapterError(f"{stored} in {folder} is {tensor.dtype}; expected F32, BF16 or F16")
        if not _is_finite(tensor):
            raise AdapterError(f"{stored} in {folder} has values that are not finite")
        half = factor and (factor["linear"] or factor["embedding"])
        if (factors if half else copies).setdefault(f"{match['module']}.{half or 'weight'}", tensor) is not tensor:
            raise AdapterError(f"{folder} has {stored} twice, under two names")
    if not factors:
        raise AdapterError(f"{folder / WEIGHTS} has no LoRA tensors")
    for module in sorted({name[:-2] for name in factors}):
        if missing := [each for each in "AB" if f"{module}.{each}" not in factors]:
            raise AdapterError(f"{folder} lacks lora_{missing[0]} of {module}")
    digests = {name: Copy(each.dtype, xxhash.xxh3_128_hexdigest(each.data)) for name, each in sorted(copies.items())}
    return write_adapter_file(target, msgspec.structs.replace(recipe, copies=digests), factors)


def _recipe(path: Path) -> Recipe:
    try:
        config: dict[str, Any] = msgspec.json.decode(_read(path, MOST_CONFIG_BYTES).decode("utf-8-sig"))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise AdapterError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or "peft_type" not in config:
        raise AdapterError(f"{path} is not PEFT's: it has no peft_type")
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value not in _CHOICES[key] if key in _CHOICES else value and key not in {*_HARMLESS, *_RECIPE}:
            converts = "save it with path_initial_model_for_weight_conversion, or " * (key == "init_lora_weights")
            raise AdapterError(
                f"{key} is {json.dumps(value):.80} in {path}, which is not supported; {converts}{_MERGE}"
            )
    try:
        recipe = msgspec.convert({key: config[key] for key in _RECIPE if config.get(key) is not None}, Recipe)
    except msgspec.ValidationError as error:
        raise AdapterError(f"{path} is not valid: {error}") from None
    return msgspec.structs.replace(recipe, target_parameters=tuple(sorted(recipe.target_parameters)))


def _tensors(folder: Path) -> dict[str, Stored]:
    """Read, not mapped: a trainer may write the next adapter to the same file."""
    path = folder / WEIGHTS
    if not path.exists() and path.with_suffix(".bin").exists():
        raise AdapterError(f"{folder} has only adapter_model.bin, a pickle; save it with safe_serialization=True")
    try:
        return split(memoryview(_read(path, MOST_BYTES)))[1]
    except ValueError as error:
        raise AdapterError(f"cannot read {path}: {error}") from None


def _read(path: Path, most: int) -> bytes:
    try:
        if not path.is_file():
            below = min(path.parent.glob(f"*/{path.name}"), default=None)  # a trainer's step, or a named adapter
            hint = f", but {below.parent} is" if below else ""
            raise AdapterError(f"{path.parent} is not a folder with {path.name}{hint}")
        if path.stat().st_size > most:
            raise AdapterError(f"{path} is larger than {most >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error.strerror}") from None


def _is_finite(tensor: Stored) -> bool:
    exponent = _EXPONENT_BITS[tensor.dtype]
    return not (np.frombuffer(tensor.data, f"<u{ITEM_BYTES[tensor.dtype]}") & exponent == exponent).any()
