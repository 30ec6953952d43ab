"""The forward pass: a spec's parts in turn."""

from collections.abc import Callable

from torch import Tensor

from engine.cache.workspace import Workspace
from engine.layers.stack import RankStack
from engine.lora.deltas import Deltas
from engine.parts.part import Buffer, residual
from engine.weights.loader import DecoderWeights, Loader


class Blocks:
    """The layers of a loader's spec, bound to their part of the pages and to their activations."""

    def __init__(
        self, space: Workspace, loader: Loader, firsts: list[int], rolls: bool = False, deltas: Deltas | None = None
    ) -> None:
        """`firsts` holds each layer's first visible position."""
        config, stack = loader.config, RankStack(space, loader, rolls, deltas)
        self.space, self.stack, self.eps = space, stack, config.norm.eps
        self.inputs, self._layers = list(map(stack.bind, config.inputs)), []
        for layer, stack.first in zip(config.layers, firsts, strict=True):
            self._layers.append(list(map(stack.bind, layer)))
        self.residual = stack.buffer(residual(config.hidden_size))
        self.picked = space.per_output(config.hidden_size)  # the residual of the outputs alone
        self._normed = stack.buffer(Buffer("normed", config.hidden_size, rounded=True))

    def write_kv(self, index: int, attention_input: Tensor | None = None) -> None:
        """The start of a layer: all that is needed of it if nothing reads its output."""
        self._layers[index][0].store(self.residual if attention_input is None else attention_input)

    def run(self, index: int, outputs_only: bool = False) -> None:
        """Advance `residual` by one layer. With `outputs_only` the result goes to `picked`, for the outputs alone."""
        self.write_kv(index)
        self.finish(index, outputs_only)

    def finish(self, index: int, outputs_only: bool) -> None:
        x, count = self.residual, self.space.batch.token_count
        if outputs_only:
            self.pick()
            x, count = self.picked, self.space.batch.output_count
        for part in self._layers[index]:
            part.run(x, count, outputs_only)

    def pick(self) -> None:
        batch = self.space.batch
        self.space.device.gather(self.picked, self.residual, batch.output_index, batch.output_count)

    def normed_outputs(self, norm: Tensor) -> Tensor:
        self.space.device.rms_norm(self._normed, self.picked, norm, self.eps, self.space.batch.output_count)
        return self._normed


# Called with (i, the residual of every token before layer i). After the last layer, i is the number of layers.
Tap = Callable[[int, Tensor], None]


class Decoder:
    def __init__(
        self, space: Workspace, weights: DecoderWeights, is_target: bool = False, deltas: Deltas | None = None
    ) -> None:
        self.space, self.weights, self.deltas, config = space, weights, deltas, weights.config
        self._blocks = Blocks(space, weights.loader, [0] * config.depth, is_target, deltas)
        self.stack = stack = self._blocks.stack
        self._embed, self._head = stack.embed(config.embedding), stack.linear(config.head, weights.head)

    def forward(self, tap: Tap | None = None) -> None:
        """Compute the batch's KV, and the last hidden state of its outputs."""
        blocks, layers = self._blocks, self.weights.config.depth
        self._embed(blocks.residual)
        for part in blocks.inputs:
            part.run(blocks.residual, self.space.batch.token_count, False)
        for index in range(layers):
            if tap:
                tap(index, blocks.residual)
            # Past the last layer's keys and values, only a tap reads the tokens that are not outputs.
            blocks.run(index, outputs_only=index == layers - 1 and not tap)
        if tap:
            tap(layers, blocks.residual)
            blocks.pick()

    def project(self, logits: Tensor) -> None:
        device, config, count = self.space.device, self.weights.config, self.space.batch.output_count
        hidden = self._blocks.normed_outputs(self.weights.norm)
        self._head(logits, hidden, count, scale=config.logit_scale)
        if config.logit_cap:
            device.multiply(logits, logits, 1.0, count, soft_cap=config.logit_cap)
