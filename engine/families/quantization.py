"""Reads a quantization_config, and refuses by name whatever would give weights other values than we do."""

import json
from collections.abc import Callable
from typing import Any

from engine.errors import LaunchError
from engine.families.keys import Keys
from engine.formats import GROUPS, Codes
from engine.parts.scheme import Kind, Scheme

_INTEGERS: dict[int, Codes] = {4: "int4", 8: "int8"}
_FLOATS: dict[int, Codes] = {4: "fp4", 8: "fp8"}
_COMPRESSED_FORMATS = [
    *(f"{each}-quantized" for each in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
]
_MODELOPT = {
    "FP8": Kind("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Kind("fp8", 1),
    "FP8_PB_WO": Kind("fp8", 128, 128),
    "FP8_BLOCK_SCALES": Kind("fp8", 128, 128),
    "MXFP8": Kind("fp8", 1, 32),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), Kind("int8", 1)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Kind("fp4", 1, 32)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Kind("fp4", 1, 16, narrow=True)),
    "W4A8_NVFP4_FP8": Kind("fp4", 1, 32, narrow=True),
}


def read_scheme(raw: dict[str, Any]) -> Scheme | None:
    if not raw:
        return None
    keys = Keys(raw)
    if "quant_algo" in raw and str(keys.get("quant_method", "modelopt")).startswith("modelopt"):
        keys.raw["quant_method"] = "modelopt"  # it may be missing, or have SGLang's ending for the algorithm
    try:
        method = _one_of(keys, "quant_method", *_METHODS)
        lists = [keys.get(key) for key in ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")]
        skipped = tuple(str(name) for names in lists if isinstance(names, list) for name in names)
        kinds = tuple(dict.fromkeys(_METHODS[method](keys)))
    except LaunchError as error:
        raise LaunchError(str(error).replace("config.json", "config.json's quantization_config", 1)) from None
    if method != "gptq":
        return Scheme(method, kinds, skipped=skipped)
    act_order = any(each.flag("desc_act") and not each.flag("static_groups") for each in _gptq_rules(keys))
    return Scheme(method, kinds, _gptq_format(keys) == "gptq", act_order, skipped)


def _fp8(keys: Keys) -> list[Kind]:
    keys.only("fmt", "e4m3", "float8_e4m3fn")
    keys.only("scale_fmt", "float", "ue8m0")
    keys.only("expert_dtype", "fp8")
    keys.only("store_dtype", "fp8")
    if keys.get("weight_block_size") is not None:
        return [Kind("fp8", *_block(keys, "weight_block_size"))]
    return [Kind("fp8"), Kind("fp8", 1), Kind("fp8", 128, 128)]  # what a missing size means depends on the tool


def _awq(keys: Keys) -> list[Kind]:
    for key in ("version", "format", "checkpoint_format"):
        keys.only(key, "gemm", "GEMM")
    keys.only("bits", 4)
    keys.only("desc_act", False)
    return [Kind("int4", 1, _group(keys, 128), symmetric=False)]  # even with zero_point false, they are stored


def _gptq(keys: Keys) -> list[Kind]:
    _gptq_format(keys)
    keys.only("is_marlin_format", False)
    keys.only("rotation")
    kinds = []
    for rule in _gptq_rules(keys):
        rule.only("pack_dtype", "int32")
        rule.only("adapter", {})
        symmetric = bool(rule.get("sym", True)) and not keys.get("dynamic")  # shapes do not say which rule applies
        kinds.append(Kind(_INTEGERS[_one_of(rule, "bits", *_INTEGERS)], 1, _group(rule, 128), symmetric))
    return kinds


def _gptq_format(keys: Keys) -> str:
    keys.raw["checkpoint_format"] = keys.get("checkpoint_format", keys.get("format", "gptq"))
    return _one_of(keys, "checkpoint_format", "gptq", "gptq_v2")


def _gptq_rules(keys: Keys) -> list[Keys]:
    """The settings for most layers, and those for the exceptions."""
    return [keys, *(Keys(keys.raw | each) for each in keys.object("dynamic").values() if isinstance(each, dict))]


def _modelopt(keys: Keys) -> list[Kind]:
    layers, kinds = Keys(keys.object("quantized_layers")), set()
    is_mixed = keys.get("quant_algo") == "MIXED_PRECISION" and layers.raw
    for each in [Keys(layers.object(name)) for name in layers.raw] if is_mixed else [keys]:
        if isinstance(algorithm := each.get("quant_algo"), str):
            each.raw["quant_algo"] = algorithm.upper()
        kind = _MODELOPT[_one_of(each, "quant_algo", *_MODELOPT)]
        kinds.add(kind._replace(inputs=_group(each, kind.inputs)) if kind.narrow else kind)
    return sorted(kinds)  # estimates go by the first, and the bulk of a mixed model has the fewest bits


def _compressed_tensors(keys: Keys) -> list[Kind]:
    keys.only("transform_config", {})
    keys.only("moe_sparsity_config", {})
    if Keys(keys.object("sparsity_config")).get("format", "dense") != "dense":
        keys.only("sparsity_config")
    groups, kinds = Keys(keys.object("config_groups")), []
    for group in (Keys(groups.object(name)) for name in groups.raw):
        if weights := group.object("weights"):
            _one_of(group if group.get("format") else keys, "format", *_COMPRESSED_FORMATS)
            kinds.append(_compressed_kind(Keys({"type": "int", "num_bits": 8} | weights)))
    return kinds or [Kind("fp8")]  # it only has scales for KV


def _compressed_kind(keys: Keys) -> Kind:
    widths = _INTEGERS if _one_of(keys, "type", "int", "float") == "int" else _FLOATS
    keys.only("dynamic", False)
    keys.only("sub_block_structure")
    keys.only("symmetric", True, widths is _FLOATS)  # only integers may have zero points
    keys.raw["strategy"] = keys.get("strategy", "tensor" if keys.get("group_size") is None else "group")
    strategy = _one_of(keys, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        rows, inputs = _block(keys, "block_structure")
    else:
        rows, inputs = int(strategy != "tensor"), _group(keys) if strategy.endswith("group") else 0
    codes = widths[_one_of(keys, "num_bits", *widths)]
    return Kind(codes, rows, inputs, keys.get("symmetric", True), narrow=codes == "fp4" and inputs != 32)


def _one_of(keys: Keys, key: str, *supported: Any) -> Any:
    if keys.get(key) not in supported:
        stated, known = json.dumps(keys.get(key))[:80], ", ".join(map(str, supported))
        raise LaunchError(f"config.json has {key} = {stated}, which is not supported; these are: {known}")
    return keys.get(key)


def _group(keys: Keys, default: int | None = None) -> int:
    if keys.get("group_size") == -1:
        return 0
    if (size := keys.size("group_size", default)) % min(GROUPS):
        keys.needs("group_size", f"-1 or a multiple of {min(GROUPS)}")
    return size


def _block(keys: Keys, key: str) -> tuple[int, int]:
    match keys.get(key):
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0 and inputs % min(GROUPS) == 0:
            return rows, inputs
    return keys.needs(key, f"two sizes, the second a multiple of {min(GROUPS)}")


_METHODS: dict[str, Callable[[Keys], list[Kind]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda keys: [Kind("fp8", 1)],
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda keys: [Kind("fp4", 1, 32)],
}
