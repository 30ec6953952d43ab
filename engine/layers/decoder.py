"""The decoder's forward pass: the families differ only in their weights and windows."""

from collections.abc import Callable

from torch import Tensor

from engine.cache.workspace import Workspace
from engine.device.buffers import Attention
from engine.families.config import ModelConfig
from engine.layers.mlp import Mlp, gather_columns
from engine.layers.rope import rotation_table
from engine.weights.loader import BlockWeights, DecoderWeights, upload
from engine.weights.sharding import WHOLE, Sharding


class Blocks:
    """A stack of transformer blocks, bound to their part of the pages and to their activations."""

    def __init__(
        self,
        space: Workspace,
        config: ModelConfig,
        weights: list[BlockWeights],
        firsts: list[int],
        sharding: Sharding = WHOLE,
    ) -> None:
        """`firsts` holds each block's first visible position."""
        self.space, self.weights, self.eps = space, weights, config.eps
        self._sharding, local = sharding, sharding.local(config)
        rotation = upload(space.device, rotation_table(config.rope, config.head_dim, space.limits.row_length))
        self.attention = [
            Attention(
                heads=local.heads,
                kv_heads=local.kv_heads,
                head_dim=config.head_dim,
                rotation=rotation,
                kv=space.take_page_part(local.kv_width),
                window=window,
                first=first,
                q_norm=block.q_norm,
                k_norm=block.k_norm,
                eps=config.eps,
            )
            for block, window, first in zip(weights, config.windows, firsts, strict=True)
        ]
        self.residual = space.per_token(config.hidden_size)
        self.picked = space.per_output(config.hidden_size)  # the residual of the outputs alone
        self._normed = space.matrix_input(config.hidden_size)
        self._qkv = space.per_token(local.heads * config.head_dim + local.kv_width)
        self._mixed = space.matrix_input(config.heads * config.head_dim)
        self._mlp = Mlp(space, config, sharding)

    def write_kv(self, index: int, attention_input: Tensor | None = None) -> None:
        """The start of a block: all that is needed of it if nothing reads its output."""
        device, batch, block = self.space.device, self.space.batch, self.weights[index]
        x, count = self.residual, batch.token_count
        if attention_input is None and block.input_norm is not None:
            attention_input = self._normed
            device.rms_norm(attention_input, x, block.input_norm, self.eps, count)
        device.linear(self._qkv, x if attention_input is None else attention_input, block.qkv, count, block.qkv_bias)
        device.rotate_and_store(self._qkv, self.attention[index], batch)

    def run(self, index: int, outputs_only: bool = False) -> None:
        """Advance `residual` by one block. With `outputs_only` the result goes to `picked`, for the outputs alone."""
        self.write_kv(index)
        self.finish(index, outputs_only)

    def finish(self, index: int, outputs_only: bool) -> None:
        device, batch, block = self.space.device, self.space.batch, self.weights[index]
        x, count = self.residual, batch.token_count
        split, mixed = self._sharding.attention, self._mixed
        device.attend(mixed[:, split.own(mixed.shape[1])], self._qkv, self.attention[index], batch, outputs_only)
        if outputs_only:
            self.pick()
            x, count = self.picked, batch.output_count
        gather_columns(self.space, self._sharding, split, mixed, count)
        device.linear(x[:, split.own(x.shape[1])], mixed, block.output, count, block.output_bias, add=True)
        gather_columns(self.space, self._sharding, split, x, count)
        self._mlp.add_to(x, count, block.mlp_norm, block.mlp)

    def pick(self) -> None:
        batch = self.space.batch
        self.space.device.gather(self.picked, self.residual, batch.output_index, batch.output_count)

    def normed_outputs(self, norm: Tensor) -> Tensor:
        self.space.device.rms_norm(self._normed, self.picked, norm, self.eps, self.space.batch.output_count)
        return self._normed


# Called with (i, the residual of every token before layer i). After the last layer, i is the number of layers.
Tap = Callable[[int, Tensor], None]


class Decoder:
    def __init__(self, space: Workspace, weights: DecoderWeights) -> None:
        self.space, self.weights = space, weights
        self._blocks = Blocks(space, weights.config, weights.blocks, [0] * weights.config.layers, weights.sharding)

    def forward(self, tap: Tap | None = None) -> None:
        """Compute the batch's KV, and the last hidden state of its outputs."""
        blocks, layers = self._blocks, self.weights.config.layers
        self.space.device.embed(blocks.residual, self.weights.embedding, self.space.batch)
        for index in range(layers):
            if tap:
                tap(index, blocks.residual)
            # Past the last layer's keys and values, only a tap reads the tokens that are not outputs.
            blocks.run(index, outputs_only=index == layers - 1 and not tap)
        if tap:
            tap(layers, blocks.residual)
            blocks.pick()

    def project(self, logits: Tensor) -> None:
        hidden = self._blocks.normed_outputs(self.weights.norm)
        self.space.device.linear(logits, hidden, self.weights.head, self.space.batch.output_count)
