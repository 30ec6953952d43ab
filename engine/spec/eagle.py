"""EAGLE, EAGLE-3 and multi-layer EAGLE heads.

A head's slot p reads token p and a hidden vector of position p-1, so a page depends only on its own prefix. Those
vectors are kept in the pages beside the KV: whoever has a page can go on from it. A head's last block writes KV for
every token, and goes further only for a draft.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from engine.device.buffers import REAL
from engine.device.interface import Matrix
from engine.errors import LaunchError
from engine.layers.decoder import Blocks, Decoder
from engine.schedule.draft_length import MOST_ADAPTIVE_STEPS
from engine.spec.chain import ChainDrafter, Stage
from engine.spec.drafter import Drafter, DrafterSource
from engine.spec.head import Head
from engine.spec.head_layout import HeadLayout
from engine.weights.checkpoint import Checkpoint
from engine.weights.drafter_tensors import DrafterKind


class EagleSource(DrafterSource):
    def __init__(self, steps: int | None, layout: HeadLayout, checkpoint: Checkpoint, kind: DrafterKind) -> None:
        multi_layer, config = layout.kind == "multi-layer EAGLE", layout.config
        layer_for_each = multi_layer and config.depth > 1
        if layer_for_each and (steps or 0) > config.depth:
            raise LaunchError(f"--speculative-num-steps is {steps}, but the head has {config.depth} layers")
        super().__init__(steps, most=config.depth if layer_for_each else MOST_ADAPTIVE_STEPS)
        self._layout, self._kind = layout, kind
        self.checkpoints = [checkpoint]
        hidden_vectors = config.depth if multi_layer else 1
        self.page_width = config.page_width + hidden_vectors * config.hidden_size

    def load(self, target: Decoder) -> Drafter:
        make = {"EAGLE": Eagle, "EAGLE3": Eagle3, "multi-layer EAGLE": MultiLayerEagle}[self._layout.kind]
        head = make(self._layout, self.checkpoints[0], target)
        return ChainDrafter(target.space, head.weights(self._kind), head.stages, head.repeat, self.floor, head.tap)


class ChainHead(Head):
    """What the three kinds share."""

    stages: list[Stage]
    repeat: Stage | None = None

    def __init__(self, layout: HeadLayout, checkpoint: Checkpoint, target: Decoder, **first_attention: Any) -> None:
        """`first_attention` is what differs in the first block."""
        attention: Any  # of any kind
        (attention, *rest), *layers = layout.config.layers
        config = replace(layout.config, layers=((replace(attention, **first_attention), *rest), *layers))
        super().__init__(layout, checkpoint, target, config)
        width = self.width
        self.from_target = self.space.take_page_part(width)
        self.pair = self.space.per_token(2 * width)
        self.embedded, self.previous = self.pair[:, :width], self.pair[:, width:]
        self.scratch = self.space.per_token(width)
        self._carried = self.device.zeros((self.space.limits.rows, width), REAL)  # from one draft to the next

    def blocks(self, firsts: list[int]) -> Blocks:
        return Blocks(self.space, self.loader, firsts)

    def tap(self, layer: int, residual: Tensor) -> None:
        """Keep the target's last hidden state, normalised."""
        if layer == self.target.weights.config.depth:
            weights = self.target.weights
            self.device.rms_norm(self.scratch, residual, weights.norm, weights.config.norm.eps, self.batch.token_count)
            self.device.store_hidden(self.from_target, self.scratch, self.batch)

    def read_pair(
        self, slots: Tensor | None, token_norm: Tensor | None, hidden_norm: Tensor | None, raw: Tensor
    ) -> None:
        """Fill `pair` with each token's embedding and the vector before it. `raw` keeps that vector unnormalised.

        Without `slots`, the vector is the one that `carry` has just kept.
        """
        self.device.embed(self.embedded if token_norm is None else raw, self.embedding, self.batch)
        if token_norm is not None:
            self.norm(self.embedded, raw, token_norm)
        hidden = self.previous if hidden_norm is None else raw
        if slots is None:
            self.device.gather(hidden, self._carried, self.batch.token_rows, self.batch.token_count)
        else:
            self.device.load_previous_hidden(hidden, slots, self.batch)
        if hidden_norm is not None:
            self.norm(self.previous, raw, hidden_norm)

    def carry(self, outputs: Tensor) -> None:
        """Keep each row's output, which belongs to its last token."""
        self.device.scatter(self.scratch, outputs, self.batch.output_index, self.batch.output_count)
        self.device.scatter(self._carried, self.scratch, self.batch.token_rows, self.batch.token_count)

    def optional(self, name: str) -> Tensor | None:
        return self.loader.vector(name) if name in self.checkpoint else None


class Eagle(ChainHead):
    """fc(embedding, hidden), blocks, and the target's output layer."""

    def __init__(self, layout: HeadLayout, checkpoint: Checkpoint, target: Decoder) -> None:
        without_norm = {} if f"{layout.blocks[0]}input_layernorm.weight" in checkpoint else {"norm": None}
        super().__init__(layout, checkpoint, target, **without_norm)
        load, fc = self.loader, "fusion_fc" if layout.blocks == ["transformer."] else "fc"
        self._fc, self._fc_bias = load.matrix(f"{fc}.weight", self.width, 2 * self.width), self.optional(f"{fc}.bias")
        self._blocks = self.blocks([1] * self.config.depth)
        self._token_norm = self.optional("embedding_layernorm.weight")
        self._final_norm = self.optional("pre_lm_head_layernorm.weight")
        self._output_layer = self.output_layer("lm_head.weight", target.weights.head)
        self.stages = [Stage(partial(self._forward, self.from_target), self._draft)]
        self.repeat = Stage(partial(self._forward, None), self._draft)

    def _forward(self, slots: Tensor | None) -> None:
        self.read_pair(slots, self._token_norm, None, self.scratch)
        self.device.linear(self._blocks.residual, self.pair, self._fc, self.batch.token_count, self._fc_bias)
        for index in range(self.config.depth - 1):
            self._blocks.run(index)
        self._blocks.write_kv(self.config.depth - 1)

    def _draft(self) -> Tensor:
        self._blocks.finish(self.config.depth - 1, outputs_only=True)
        hidden = self._blocks.picked if self._final_norm is None else self._blocks.normed_outputs(self._final_norm)
        self.carry(hidden)
        return self.logits(hidden, self._output_layer)


class Eagle3(ChainHead):
    """fc(three of the target's layers), and blocks, of which the first reads the embedding beside it."""

    def __init__(self, layout: HeadLayout, checkpoint: Checkpoint, target: Decoder) -> None:
        super().__init__(layout, checkpoint, target, norm=None, inputs=2 * layout.config.hidden_size)
        load, prefix, tap_width = self.loader, layout.blocks[0], target.weights.config.hidden_size
        self._tapped = self.space.per_token(len(layout.taps) * tap_width)
        self._tap_norms = [
            load.vector(f"fc_norm.{index}.weight", tap_width) if layout.fc_norm else None
            for index in range(len(layout.taps))
        ]
        self._input_norm = load.vector("input_norm.weight", self._tapped.shape[1]) if layout.norm_before_fc else None
        self._fc = load.matrix("fc.weight", self.width, self._tapped.shape[1])
        self._blocks = self.blocks([1] * self.config.depth)
        self._token_norm = load.vector(f"{prefix}input_layernorm.weight")
        self._hidden_norm = load.vector(f"{prefix}hidden_norm.weight")
        self._final_norm = load.vector("norm.weight")
        self._output_layer = self.output_layer("lm_head.weight", target.weights.head)
        self.stages = [Stage(partial(self._forward, self.from_target), self._draft)]
        self.repeat = Stage(partial(self._forward, None), self._draft)

    def tap(self, layer: int, residual: Tensor) -> None:
        taps, count = self.layout.taps, self.batch.token_count
        for tapped, part, norm in zip(taps, self._tapped.chunk(len(taps), dim=1), self._tap_norms, strict=True):
            if tapped == layer and norm is None:
                self.device.gather(part, residual, None, count)
            elif tapped == layer and norm is not None:
                self.norm(part, residual, norm)
        if layer == max(taps):
            if self._input_norm is not None:
                self.norm(self._tapped, self._tapped, self._input_norm)
            self.device.linear(self.scratch, self._tapped, self._fc, count)
            self.device.store_hidden(self.from_target, self.scratch, self.batch)

    def _forward(self, slots: Tensor | None) -> None:
        residual = self._blocks.residual
        self.read_pair(slots, self._token_norm, self._hidden_norm, raw=residual)
        if self.layout.norm_before_residual:
            self.device.gather(residual, self.previous, None, self.batch.token_count)
        self._blocks.write_kv(0, attention_input=self.pair)
        for index in range(1, self.config.depth):
            self._blocks.finish(index - 1, outputs_only=False)
            self._blocks.write_kv(index)

    def _draft(self) -> Tensor:
        blocks = self._blocks
        blocks.finish(self.config.depth - 1, outputs_only=True)
        normed = blocks.normed_outputs(self._final_norm)
        if self.layout.norm_output:  # again, since `normed` may be rounded
            self.device.rms_norm(blocks.picked, blocks.picked, self._final_norm, blocks.eps, self.batch.output_count)
        self.carry(blocks.picked)
        return self.logits(normed, self._output_layer)


class MultiLayerEagle(ChainHead):
    """For each draft, its own eh_proj(enorm(embedding), hnorm(hidden)) and block, fed by the layer before.

    A lone layer makes every draft, and reads its own normalised output as it first read the target's.
    """

    def __init__(self, layout: HeadLayout, checkpoint: Checkpoint, target: Decoder) -> None:
        super().__init__(layout, checkpoint, target)
        layers = self.config.depth
        self._blocks = self.blocks(list(range(1, layers + 1)))
        self._slots = [self.from_target, *(self.space.take_page_part(self.width) for _ in range(layers - 1))]
        self.stages = []
        output_layer = target.weights.head
        for index, prefix in enumerate(layout.blocks):
            token_norm, hidden_norm, final_norm = (
                self.norm_weights(f"{prefix}{name}.weight") for name in ("enorm", "hnorm", "shared_head.norm")
            )
            projection = self.loader.matrix(f"{prefix}eh_proj.weight", self.width, 2 * self.width)
            output_layer = self.output_layer(f"{prefix}shared_head.head.weight", output_layer)
            forward = partial(self._forward, index, token_norm, hidden_norm, projection)
            logits = partial(self._draft, index, final_norm, output_layer)
            self.stages.append(Stage(partial(forward, self._slots[index]), logits))
            if layers == 1:
                self.repeat = Stage(partial(forward, None), logits)

    def _forward(
        self, index: int, token_norm: Tensor, hidden_norm: Tensor, projection: Matrix, slots: Tensor | None
    ) -> None:
        residual = self._blocks.residual
        self.read_pair(slots, token_norm, hidden_norm, self.scratch)
        self.device.linear(residual, self.pair, projection, self.batch.token_count)
        self._blocks.write_kv(index)
        if index + 1 < len(self._slots):
            self._blocks.finish(index, outputs_only=False)
            self.device.store_hidden(self._slots[index + 1], residual, self.batch)

    def _draft(self, index: int, norm: Tensor, output_layer: Matrix) -> Tensor:
        blocks = self._blocks
        if index + 1 < len(self._slots):
            blocks.pick()
        else:
            blocks.finish(index, outputs_only=True)
        normed = blocks.normed_outputs(norm)
        if self.repeat:  # again, since `normed` may be rounded
            self.device.rms_norm(blocks.picked, blocks.picked, norm, blocks.eps, self.batch.output_count)
            self.carry(blocks.picked)
        return self.logits(normed, output_layer)
