"""Random draft heads for a target. Each function writes one, and gives the settings that use it."""

import json
from pathlib import Path
from typing import Any

from benchmarks.random_model import Shapes, block_shapes, write_random_model
from engine.families.config import load_config

Config = dict[str, Any]


def eagle_head(target: Path) -> Config:
    """In its authors' layout."""
    config, width = _read(target)
    return _write(target, "EAGLE", config, {"fc.weight": (width, 2 * width)} | block_shapes(config, "layers.0.", width))


def eagle3_head(target: Path) -> Config:
    """In SpecForge's layout."""
    (config, width), depth = _read(target), load_config(target).depth
    shapes: Shapes = {"fc.weight": (width, 3 * width), "norm.weight": (width,), "midlayer.hidden_norm.weight": (width,)}
    config["eagle_aux_hidden_state_layer_ids"] = [0, depth // 2, depth - 1]
    return _write(target, "EAGLE3", config, shapes | block_shapes(config, "midlayer.", 2 * width))


def multi_layer_head(target: Path) -> Config:
    """Two layers, in DeepSeek's layout."""
    (config, width), shapes = _read(target), Shapes()
    for prefix in ("layers.0.", "layers.1."):
        shapes |= _around_a_predictor(prefix, width) | block_shapes(config, prefix, width)
    return _write(target, "EAGLE", config, shapes, "multi-layer") | {"enable_multi_layer_eagle": True}


def nextn_head(target: Path) -> Config:
    """The prediction layer of the target's own family."""
    (config, width), ((prefix, layer),) = _read(target), load_config(target).prediction_layers.items()
    shapes = dict(tensor for part in layer for each in part.weights() for tensor in each.tensors)
    return _write(target, "NEXTN", config, shapes | _around_a_predictor(prefix, width))


def dflash_head(target: Path) -> Config:
    """In z-lab's layout."""
    (config, width), depth = _read(target), load_config(target).depth
    shapes: Shapes = {"fc.weight": (width, 2 * width), "norm.weight": (width,), "hidden_norm.weight": (width,)}
    own = {"block_size": 16, "mask_token_id": 0, "target_layer_ids": [0, depth - 1]}
    config |= {"num_hidden_layers": 1, "dflash_config": own}
    return _write(target, "DFLASH", config, shapes | block_shapes(config, "layers.0.", width))


def _around_a_predictor(prefix: str, width: int) -> Shapes:
    norms: Shapes = {f"{prefix}{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
    return norms | {f"{prefix}eh_proj.weight": (width, 2 * width)}


def _read(target: Path) -> tuple[Config, int]:
    config = json.loads((target / "config.json").read_text())
    return config, config["hidden_size"]


def _write(target: Path, algorithm: str, config: Config, shapes: Shapes, name: str = "") -> Config:
    folder = write_random_model(target.with_suffix(f".{name or algorithm}"), config, shapes)
    return {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(folder)}
