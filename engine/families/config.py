"""From a model's folder to its spec, through the table of families."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.errors import LaunchError
from engine.families import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    llama,
    mixtral,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    smollm,
)
from engine.families.keys import Keys
from engine.families.quantization import read_scheme
from engine.parts.spec import ModelSpec

ARCHITECTURES: dict[str, Callable[[Keys], ModelSpec]] = {
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV32ForCausalLM": deepseek.deepseek_v32,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma.gemma3,
    "Gemma4ForCausalLM": gemma4.gemma4,
    "Gemma4ForConditionalGeneration": gemma4.gemma4,
    "Glm4MoeForCausalLM": glm.glm4_moe,
    "Glm4MoeLiteForCausalLM": deepseek.glm4_moe_lite,
    "GlmMoeDsaForCausalLM": deepseek.glm_moe_dsa,
    "GptOssForCausalLM": gpt_oss.gpt_oss,
    "GraniteForCausalLM": granite.granite,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "GraniteMoeHybridForCausalLM": granite.granite_hybrid,
    "GraniteMoeSharedForCausalLM": granite.granite_moe,
    "KimiK25ForConditionalGeneration": deepseek.deepseek_v3,
    "Kimi_K25ForConditionalGeneration": deepseek.deepseek_v3,
    "LlamaForCausalLM": llama.llama,
    "MiniMaxM2ForCausalLM": mixtral.minimax_m2,
    "MistralForCausalLM": llama.mistral,
    "MixtralForCausalLM": mixtral.mixtral,
    "NemotronHForCausalLM": nemotron.nemotron_h,
    "Olmo2ForCausalLM": olmo.olmo2,
    "Olmo3ForCausalLM": olmo.olmo3,
    "Phi3ForCausalLM": phi.phi3,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "Qwen3NextForCausalLM": qwen_hybrid.qwen3_next,
    "Qwen3_5ForCausalLM": qwen_hybrid.qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen_hybrid.qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen_hybrid.qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen_hybrid.qwen3_5_moe,
    "SmolLM3ForCausalLM": smollm.smollm3,
}
# These have the tensors of Llama or OLMo 2, so a file that names that architecture would load and be wrong.
# transformers goes by the model's type.
_LOOKALIKES = {"granite": "GraniteForCausalLM", "olmo3": "Olmo3ForCausalLM", "smollm3": "SmolLM3ForCausalLM"}


def load_config(folder: Path) -> ModelSpec:
    raw = read_json(folder / "config.json")
    raw["quantization_config"] = (
        raw.get("quantization_config")
        or raw.get("compression_config")  # compressed-tensors' first name for it
        or read_optional_json(folder / "hf_quant_config.json").get("quantization")  # ModelOpt's first place
    )
    kind, task = str(raw.get("model_type", "")), "ForConditionalGeneration" if raw.get("text_config") else "ForCausalLM"
    guess = kind.removesuffix("_text").title().replace("_", "") + task
    named = raw.get("architectures") or [
        next((each for each in ARCHITECTURES if each.lower().replace("_", "") == guess.lower()), guess)
    ]
    if not isinstance(named, list) or str(named[0]) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise LaunchError(f"the architecture {named} of {folder} is not supported; these are: {known}")
    return parse_config(raw, _LOOKALIKES.get(kind) or named[0], read_optional_json(folder / "generation_config.json"))


def parse_config(raw: dict[str, Any], architecture: str, generation: dict[str, Any] | None = None) -> ModelSpec:
    outer = Keys(raw)
    text = outer.object("text_config") if architecture.endswith("ForConditionalGeneration") else raw
    keys = Keys(text | {key: raw[key] for key in raw.keys() & {"tie_word_embeddings"}})
    scheme = read_scheme(keys.object("quantization_config") or outer.object("quantization_config"))
    spec = replace(ARCHITECTURES[architecture](keys), quantization=scheme)
    keys.refuse_unread()
    eos_ids = _eos_ids(raw) + _eos_ids(text) + _eos_ids(generation or {})
    return replace(spec, architecture=architecture, eos_token_ids=tuple(dict.fromkeys(eos_ids)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise LaunchError(f"{path} must hold a JSON object")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    return read_json(path) if path.is_file() else {}


def _eos_ids(raw: dict[str, Any]) -> list[int]:
    ids = raw.get("eos_token_id")
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]
