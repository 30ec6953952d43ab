"""Reads the published layouts of draft heads into one description."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from engine.errors import LaunchError
from engine.families.config import read_json
from engine.families.heads import head_blocks
from engine.parts.naming import Naming
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import Checkpoint, OnRead

HeadKind = Literal["EAGLE", "EAGLE3", "multi-layer EAGLE"]

FORMAT_VERSION = 1  #: A trained draft head (`baton_head_version` in `config.json`)

_BLOCK = re.compile(r"(midlayer|transformer|(?:model\.)?layers\.\d+)\.")
# A prediction layer's copies of the target's matrices. It uses the target's own, which follow an update.
_REPEATED = ".embed_tokens.weight", ".shared_head.head.weight"


@dataclass(frozen=True)
class HeadLayout:
    kind: HeadKind
    checkpoint: Checkpoint
    config: ModelSpec  # of its blocks
    blocks: list[str]  # the prefix of each block's tensors
    draft_vocab_size: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; the number of layers means the last output
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # of all the taps together
    fc_norm: bool = False  # of each tap
    norm_output: bool = False  # the next draft reads the hidden state after the final norm

    @property
    def arithmetic(self) -> str:
        norms = self.norm_before_residual, self.norm_before_fc, self.fc_norm, self.norm_output
        return repr((self.config.arithmetic, self.taps, norms))


def read_head(folder: Path, target: ModelSpec, on_read: OnRead = lambda numbers: None) -> HeadLayout:
    """Raises LaunchError if the head does not fit the target."""
    outer = read_json(folder / "config.json")
    if outer.get("baton_head_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise LaunchError(f"the head's format version is {outer['baton_head_version']}; we read {FORMAT_VERSION}")
    checkpoint = Checkpoint(folder, on_read)
    if "model.embed_tokens.weight" in checkpoint and "model.norm.weight" in checkpoint:
        raise LaunchError(f"{folder} holds a whole model, not a head: use --speculative-algorithm STANDALONE")
    kind = _kind(checkpoint)
    prefixes = {match[0] for name in checkpoint.shapes if (match := _BLOCK.match(name))}
    blocks = sorted(prefixes, key=lambda prefix: (len(prefix), prefix)) or ["layers.0."]
    if (layers := outer.get("num_nextn_predict_layers") or len(blocks)) != len(blocks):
        raise LaunchError(f"the head has num_nextn_predict_layers = {layers}, but tensors for {len(blocks)}")
    config = head_blocks(outer.get("transformer_layer_config") or outer, blocks, checkpoint.shapes)
    if config.vocab_size != target.vocab_size:
        raise LaunchError(f"the head's vocabulary has {config.vocab_size} tokens, the target's {target.vocab_size}")
    reads = (outer.get("target_hidden_size") if kind == "EAGLE3" else None) or config.hidden_size
    if reads != target.hidden_size:
        raise LaunchError(f"the head is made for a width of {reads}, but the target's is {target.hidden_size}")
    stated = outer | (outer.get("eagle_config") or {})
    return HeadLayout(
        kind=kind,
        checkpoint=checkpoint,
        config=config,
        blocks=blocks,
        draft_vocab_size=outer.get("draft_vocab_size") or config.vocab_size,
        taps=_taps(outer, target.depth) if kind == "EAGLE3" else (target.depth,),
        **{key: bool(stated.get(key)) for key in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")},
    )


def read_own_head(folder: Path, target: ModelSpec, on_read: OnRead) -> HeadLayout:
    """The multi-token prediction layers inside a checkpoint of the target.

    Once its family has renamed them, a layer's prefix also holds enorm, hnorm, eh_proj and shared_head.norm.
    """
    checkpoint, blocks = Checkpoint(folder, on_read), list(target.prediction_layers)
    checkpoint.drop(lambda name: not target.naming.ours(name).startswith(tuple(blocks)) or name.endswith(_REPEATED))
    if not checkpoint.shapes:
        raise LaunchError(f"{folder} has no multi-token prediction layers that Baton can use, so NEXTN cannot draft")
    layers, naming = tuple(target.prediction_layers.values()), Naming(target.naming.renames)
    config = replace(target, inputs=(), layers=layers, naming=naming)
    return HeadLayout("multi-layer EAGLE", checkpoint, config, blocks, target.vocab_size, (target.depth,))


def default_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def _kind(checkpoint: Checkpoint) -> HeadKind:
    if any(name.endswith((".eh_proj.weight", ".enorm.weight")) for name in checkpoint.shapes):
        return "multi-layer EAGLE"
    if any(name == "norm.weight" or name.endswith(".hidden_norm.weight") for name in checkpoint.shapes):
        return "EAGLE3"
    return "EAGLE"


def _taps(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    key, nested = "eagle_aux_hidden_state_layer_ids", raw.get("eagle_config") or {}
    if nested.get("use_aux_hidden_state") is False:
        raise LaunchError("the head has use_aux_hidden_state = false, which is not supported")
    # Under eagle_config the ids name layers' outputs; at the top level, their inputs.
    ids, shift = (nested[key], 1) if nested.get(key) else (raw.get(key) or default_taps(layers), 0)
    if not isinstance(ids, list | tuple) or not all(type(id) is int and 0 <= id + shift <= layers for id in ids):
        raise LaunchError(f"the head reads layers {ids}, but the target has {layers} layers")
    return tuple(id + shift for id in ids)
