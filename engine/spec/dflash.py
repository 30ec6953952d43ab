"""DFlash: all of a step's drafts come from one pass over the newest token and a run of masks.

The head never runs over the context. Its keys and values there are projected from the target's hidden states, during
the target's own pass. A block's go to the slots after them, which the next step overwrites before any page is named.
"""

from copy import copy
from dataclasses import replace
from functools import partial

from torch import Tensor

from engine.cache.future_map import FutureMap
from engine.device.buffers import INT
from engine.errors import LaunchError
from engine.layers.decoder import Decoder
from engine.layers.stack import RankStack
from engine.parts.attention import Attention
from engine.parts.part import Bound, Buffer, residual
from engine.parts.scale import Scale
from engine.spec.drafter import Drafter, DrafterSource, Pass
from engine.spec.head import Head
from engine.spec.head_layout import HeadLayout
from engine.weights.checkpoint import Checkpoint


class DFlashSource(DrafterSource):
    def __init__(self, steps: int | None, layout: HeadLayout, checkpoint: Checkpoint) -> None:
        assert layout.mask_block
        most = layout.mask_block.size - layout.mask_block.shift
        if (steps or 0) > most:
            raise LaunchError(f"--speculative-num-steps is {steps}, but the head's block holds {most} drafts")
        super().__init__(steps, most)
        self._layout, self.checkpoints, self.page_width = layout, [checkpoint], layout.config.page_width

    def load(self, target: Decoder) -> Drafter:
        return BlockDrafter(DFlash(self._layout, self.checkpoints[0], target), self.floor)


class DFlash(Head):
    def __init__(self, layout: HeadLayout, checkpoint: Checkpoint, target: Decoder) -> None:
        super().__init__(layout, checkpoint, target, layout.config)
        assert layout.mask_block
        self._block, space, load = layout.mask_block, self.space, self.loader
        self._tapped = space.per_token(len(layout.taps) * target.weights.config.hidden_size)
        self._fc = load.matrix("fc.weight", self.width, self._tapped.shape[1])
        self._context_norm, self._final_norm = load.vector("hidden_norm.weight"), load.vector("norm.weight")
        self._output_layer = self.output_layer("lm_head.weight", target.weights.head)
        # Attention is causal, so a token sees its whole block by standing at the block's end once it is rotated.
        self._at_ends = copy(self.batch)
        self._at_ends.positions = self.device.zeros(tuple(self.batch.positions.shape), INT)

        stack = RankStack(space, load)
        self._residual, self._picked = stack.buffer(residual(self.width)), space.per_output(self.width)
        self._normed = stack.buffer(Buffer("normed", self.width, rounded=True))
        inputs = target.weights.config.inputs if self.embedding is target.weights.embedding else ()
        self._parts = [part.bind(stack) for part in inputs if isinstance(part, Scale)]
        self._context: list[Bound] = []
        for (attention, *rest), causal in zip(self.config.layers, self._block.causal, strict=True):
            assert isinstance(attention, Attention)
            self._context.append(replace(attention, norm=None).bind(stack))
            self._parts += [attention.bind(stack) if causal else self._bind_unmasked(attention, stack)]
            self._parts += [part.bind(stack) for part in rest]

    def tap(self, layer: int, hidden: Tensor) -> None:
        taps, count = self.layout.taps, self.batch.token_count
        for tapped, part in zip(taps, self._tapped.chunk(len(taps), dim=1), strict=True):
            if tapped == layer:
                self.device.gather(part, hidden, None, count)
        if layer == max(taps):
            self.device.linear(self._residual, self._tapped, self._fc, count)
            self.norm(self._normed, self._residual, self._context_norm)
            for attention in self._context:
                attention.store(self._normed)

    def draft(self, drafts: int) -> Tensor:
        """The logits of so many drafts for each span. The block is no longer than they need."""
        device, batch, x, shift = self.device, self.batch, self._residual, self._block.shift
        device.lay_out_blocks(batch, self._at_ends.positions, self._block.mask_token, drafts + shift, drafts)
        device.embed(x, self.embedding, batch)
        for part in self._parts:
            part.store(x)
            part.run(x, batch.token_count, False)
        device.gather(self._picked, x[shift:], batch.output_index, batch.output_count)
        device.rms_norm(self._normed, self._picked, self._final_norm, self.config.norm.eps, batch.output_count)
        return self.logits(self._normed, self._output_layer)

    def _bind_unmasked(self, attention: Attention, stack: RankStack) -> Bound:
        """A window then counts back from the block's start."""
        store, stack.batch = attention.bind(stack).store, self._at_ends
        run = replace(attention, window=attention.window and attention.window + self._block.size).bind(stack).run
        stack.batch = self.batch
        return Bound(run, store)


class BlockDrafter(Drafter):
    def __init__(self, head: DFlash, floor: float | None) -> None:
        super().__init__(head.weights("head"), head.tap)
        self._head, self._floor = head, floor

    def passes(self, futures: FutureMap, steps: int) -> list[Pass]:
        # A step could not verify more.
        return [partial(self._run, futures, min(steps, self._head.space.limits.outputs))] if steps else []

    def _run(self, futures: FutureMap, drafts: int) -> None:
        space = self._head.space
        space.device.sample(space.samples, self._head.draft(drafts), space.batch)
        space.device.stash_blocks(space.samples, space.batch, futures.slots, drafts, self._floor)
