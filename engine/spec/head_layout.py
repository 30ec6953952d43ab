"""Reads the published layouts of draft heads into one description. The router does too, so it needs no torch."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from engine.errors import LaunchError
from engine.families.config import read_json
from engine.families.heads import head_blocks
from engine.families.keys import MOST_LAYERS, Keys
from engine.parts.naming import Naming
from engine.parts.spec import ModelSpec

HeadKind = Literal["EAGLE", "EAGLE3", "multi-layer EAGLE", "DFLASH"]

FORMAT_VERSION = 1  #: A trained draft head (`baton_head_version` in `config.json`)

_BLOCK = re.compile(r"(midlayer|transformer|(?:model\.)?layers\.\d+)\.")
_LONGEST_BLOCK = 1024
# Keys of DFlash's later variants.
_OTHER_BLOCK_DRAFTERS = (
    *("conv_kernel_size", "selector_rank", "projector_type", "shift_label", "use_swa"),
    *("attention_sink_bias", "attention_value_scale"),
)


class MaskBlock(NamedTuple):
    """What DFlash drafts in one pass: the newest token, and then masks."""

    size: int  # in training
    mask_token: int
    shift: int  # 1 if a mask gives the token in its own place, 0 if every token gives the next
    causal: tuple[bool, ...]  # for each layer; otherwise a token sees the whole block


@dataclass(frozen=True)
class HeadLayout:
    kind: HeadKind
    config: ModelSpec  # of its blocks
    blocks: list[str]  # the prefix of each block's tensors
    draft_vocab_size: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; the number of layers means the last output
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # of all the taps together
    fc_norm: bool = False  # of each tap
    norm_output: bool = False  # the next draft reads the hidden state after the final norm
    mask_block: MaskBlock | None = None

    @property
    def arithmetic(self) -> str:
        norms = self.norm_before_residual, self.norm_before_fc, self.fc_norm, self.norm_output
        return repr((self.config.arithmetic, self.taps, norms, self.mask_block))


def read_head(folder: Path, tensors: Collection[str], target: ModelSpec) -> HeadLayout:
    """`tensors` are the names in its checkpoint. Raises LaunchError if the head does not fit the target."""
    outer = read_json(folder / "config.json")
    if outer.get("baton_head_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise LaunchError(f"the head's format version is {outer['baton_head_version']}; we read {FORMAT_VERSION}")
    if "model.embed_tokens.weight" in tensors and "model.norm.weight" in tensors:
        raise LaunchError(f"{folder} holds a whole model, not a head: use --speculative-algorithm STANDALONE")
    kind = _kind(tensors)
    prefixes = {match[0] for name in tensors if (match := _BLOCK.match(name))}
    blocks = sorted(prefixes, key=lambda prefix: (len(prefix), prefix)) or ["layers.0."]
    inner = Keys(outer).object("transformer_layer_config") or outer
    key, counted = ("num_hidden_layers", inner) if kind == "DFLASH" else ("num_nextn_predict_layers", outer)
    if (layers := counted.get(key) or len(blocks)) != len(blocks):
        raise LaunchError(f"the head has {key} = {layers}, but tensors for {len(blocks)}")
    read_below = {"is_causal": None, "final_logit_softcapping": None} if kind == "DFLASH" else {}
    config = head_blocks(inner | read_below, blocks, tensors)
    if config.vocab_size != target.vocab_size:
        raise LaunchError(f"the head's vocabulary has {config.vocab_size} tokens, the target's {target.vocab_size}")
    reads = (outer.get("target_hidden_size") if kind in ("EAGLE3", "DFLASH") else None) or config.hidden_size
    if reads != target.hidden_size:
        raise LaunchError(f"the head is made for a width of {reads}, but the target's is {target.hidden_size}")
    drafted = Keys(outer).size("draft_vocab_size", 0, least=0, most=config.vocab_size) or config.vocab_size
    layout = HeadLayout(kind, config, blocks, drafted, (target.depth,))
    if kind == "DFLASH":
        return _with_mask_block(layout, Keys(inner | outer | Keys(outer).object("dflash_config")), target.depth)
    stated = outer | Keys(outer).object("eagle_config")
    norms: dict[str, Any] = {
        key: bool(stated.get(key)) for key in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    }
    return replace(layout, taps=_taps(outer, target.depth) if kind == "EAGLE3" else layout.taps, **norms)


def own_head(target: ModelSpec) -> HeadLayout:
    """The target's multi-token prediction layers.

    Once its family has renamed them, a layer's prefix also holds enorm, hnorm, eh_proj and shared_head.norm.
    """
    layers, naming = tuple(target.prediction_layers.values()), Naming(target.naming.renames)
    config = replace(target, inputs=(), layers=layers, naming=naming)
    return HeadLayout("multi-layer EAGLE", config, list(target.prediction_layers), target.vocab_size, (target.depth,))


def _kind(tensors: Collection[str]) -> HeadKind:
    if any(name.endswith((".eh_proj.weight", ".enorm.weight")) for name in tensors):
        return "multi-layer EAGLE"
    if "hidden_norm.weight" in tensors:
        return "DFLASH"
    if any(name == "norm.weight" or name.endswith(".hidden_norm.weight") for name in tensors):
        return "EAGLE3"
    return "EAGLE"


def _with_mask_block(layout: HeadLayout, keys: Keys, layers: int) -> HeadLayout:
    config = layout.config
    for key in _OTHER_BLOCK_DRAFTERS:
        keys.only(key, False)
    for key in ("is_neox_style", "rope_is_neox_style"):
        keys.only(key, True)
    if (trained := keys.size("num_target_layers", layers)) != layers:
        raise LaunchError(f"the head is made for a target of {trained} layers, but this one has {layers}")
    if (mask_token := keys.size("mask_token_id", least=0)) >= config.vocab_size:
        keys.needs("mask_token_id", f"below {config.vocab_size}")
    size, shift = keys.size("block_size", most=_LONGEST_BLOCK), int(not keys.flag("sample_from_anchor"))
    if size <= shift:
        keys.needs("block_size", "2 or more")
    stated, slides_causally = keys.get("is_causal", keys.get("causal")), not keys.flag("sliding_window_non_causal")
    windows = [layer[0].cache.window for layer in config.layers]
    causal = tuple(bool(window and slides_causally if stated is None else stated) for window in windows)
    # The authors' ids name layers' outputs, and by default spread evenly. speculators' name their inputs.
    spread = [round(1 + index * (layers - 4) / max(config.depth - 1, 1)) for index in range(config.depth)]
    outputs = keys.get("target_layer_ids", spread if config.depth > 1 else [layers // 2])
    inputs = keys.get("aux_hidden_state_layer_ids")
    scale, cap = keys.positive("output_multiplier", 1), keys.real("final_logit_softcapping", 0)
    return replace(
        layout,
        config=replace(config, logit_scale=scale, logit_cap=cap),
        taps=_shifted(inputs, 0, layers) if inputs else _shifted(outputs, 1, layers),
        mask_block=MaskBlock(size, mask_token, shift, causal),
    )


def _taps(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    key, nested = "eagle_aux_hidden_state_layer_ids", raw.get("eagle_config") or {}
    if nested.get("use_aux_hidden_state") is False:
        raise LaunchError("the head has use_aux_hidden_state = false, which is not supported")
    # Under eagle_config the ids name layers' outputs; at the top level, their inputs.
    ids, shift = (nested[key], 1) if nested.get(key) else (raw.get(key) or (2, layers // 2, layers - 3), 0)
    return _shifted(ids, shift, layers)


def _shifted(ids: Any, shift: int, layers: int) -> tuple[int, ...]:
    is_list = ids and isinstance(ids, list | tuple) and len(ids) <= MOST_LAYERS
    if not is_list or not all(type(id) is int and 0 <= id + shift <= layers for id in ids):
        raise LaunchError(f"the head reads layers {ids!s:.80}, but the target has {layers} layers")
    return tuple(id + shift for id in ids)
