"""A case's checkpoints: its model before and after an update, its drafter, and its adapters."""

import json
from functools import cached_property

import torch
from safetensors.torch import save_file

from benchmarks import tiny_families
from benchmarks.random_model import block_shapes
from engine.families.config import load_config
from tests.adapters import plain_adapter
from tests.checkpoints import VOCAB, random_weight, write_tokenizer
from tests.heads import BLOCK, DRAFT_IDS
from tests.pairs.factors import ROUNDINGS
from tests.quantized import SIZES, quantize

WIDTH, POSITIONS, DRAFTS = SIZES["hidden_size"], 1024, 3
# For the families that have these keys, so that every matrix has whole groups of inputs and words of outputs.
_WHOLE_GROUPS = {
    **dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "q_lora_rank"), 64),
    **dict.fromkeys(("v_head_dim", "linear_value_head_dim", "mamba_head_dim"), 16),
    "head_dim": 16,
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads", "index_n_heads"), 8),
}
_LONGER = {"max_position_embeddings": POSITIONS}


class Models:
    def __init__(self, case, root):
        self._case, self._root = case, root
        self.folder = self._model("model", seed=0)
        self.rounding = {"quantization": case.format} if case.format in ROUNDINGS else {}
        self.adapters = self._adapters("adapter", seed=0)

    @cached_property
    def updated(self):
        return self._model("updated", seed=1)

    @cached_property
    def other_adapters(self):
        return self._adapters("other", seed=1)

    def drafter(self):
        """Its settings."""
        name, folder = self._case.drafter, self._root / "drafter"
        if name == "none":
            return {}
        settings = {"speculative_algorithm": name, "speculative_num_steps": DRAFTS}
        if name == "STANDALONE":
            _write_model(folder, tiny_families.FAMILIES["mistral"] | _LONGER | {"num_hidden_layers": 1}, seed=2)
        elif name not in ("NGRAM", "NEXTN"):
            _write_head(folder, name, load_config(self.folder).depth)
        if name == "multi-layer":
            settings |= {"speculative_algorithm": "EAGLE", "enable_multi_layer_eagle": True}
        return settings | ({"speculative_draft_model_path": folder} if folder.exists() else {})

    def _model(self, name, seed):
        case, config = self._case, tiny_families.FAMILIES[self._case.family]
        config = config | SIZES | _LONGER | {key: size for key, size in _WHOLE_GROUPS.items() if config.get(key)}
        plain = _write_model(self._root / name, config, seed, predicts=case.drafter == "NEXTN")
        return quantize(plain, self._root / f"{name}-quantized", case.layout) if case.layout else plain

    def _adapters(self, prefix, seed):
        targets = {"layers": None, "embeddings": ["embed_tokens", "lm_head"]}
        folders = {name: self._root / f"{prefix}-{name}" for name in targets}
        return {name: plain_adapter(self.folder, folders[name], seed, targets=targets[name]) for name in targets}


def _write_model(folder, config, seed, predicts=False):
    _write_config(folder, config)
    spec = load_config(folder)
    shapes = dict(spec.shapes)
    for prefix, layer in spec.prediction_layers.items() if predicts else ():
        shapes |= dict(tensor for part in layer for each in part.weights() for tensor in each.tensors)
        shapes |= _joining_shapes(prefix)
    save_file(_random(shapes, seed), folder / "model.safetensors")
    return write_tokenizer(folder)


def _write_head(folder, kind, depth):
    config, norm, more = BLOCK | _LONGER | {"hidden_size": WIDTH}, (WIDTH,), {}
    if kind == "EAGLE":
        shapes = {"fc.weight": (WIDTH, 2 * WIDTH), **block_shapes(config, "layers.0.", WIDTH)}
    elif kind == "EAGLE3":
        config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, depth], "draft_vocab_size": len(DRAFT_IDS)}
        shapes = {"fc.weight": (WIDTH, 3 * WIDTH), "norm.weight": norm, "midlayer.hidden_norm.weight": norm}
        shapes |= {"lm_head.weight": (len(DRAFT_IDS), WIDTH), **block_shapes(config, "midlayer.", 2 * WIDTH)}
        more = {"d2t": DRAFT_IDS - torch.arange(len(DRAFT_IDS))}
    elif kind == "DFLASH":
        config |= {"dflash_config": {"block_size": 6, "mask_token_id": VOCAB - 2, "target_layer_ids": [0, depth - 1]}}
        shapes = {"fc.weight": (WIDTH, 2 * WIDTH), "norm.weight": norm, "hidden_norm.weight": norm}
        shapes |= block_shapes(config, "layers.0.", WIDTH)
    else:
        shapes = {}
        for prefix in (f"model.layers.{depth + index}." for index in range(DRAFTS)):
            shapes |= _joining_shapes(prefix) | block_shapes(config, prefix, WIDTH)
    _write_config(folder, config)
    save_file(_random(shapes, seed=2) | more, folder / "model.safetensors")


def _joining_shapes(prefix):
    """What a prediction layer has beside its block."""
    norms = {f"{prefix}{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head.norm")}
    return norms | {f"{prefix}eh_proj.weight": (WIDTH, 2 * WIDTH)}


def _write_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))


def _random(shapes, seed):
    torch.manual_seed(seed)
    return {name: random_weight(name, *shape) for name, shape in shapes.items()}
