"""What every draft head has: its blocks' weights, and an embedding and output layer that may be the target's."""

from dataclasses import replace

from torch import Tensor

from engine.device.interface import Matrix
from engine.layers.decoder import Decoder
from engine.parts.spec import ModelSpec
from engine.spec.head_layout import HeadLayout
from engine.weights.checkpoint import Checkpoint
from engine.weights.drafter import DrafterWeights, ReducedVocabulary
from engine.weights.drafter_tensors import COPIES, DRAFT_IDS, DrafterKind
from engine.weights.loader import Loader


class Head:
    def __init__(self, layout: HeadLayout, checkpoint: Checkpoint, target: Decoder, config: ModelSpec) -> None:
        """`config` has the blocks as they run."""
        self.layout, self.checkpoint, self.target, self.space = layout, checkpoint, target, target.space
        self.device, self.batch, self.config = self.space.device, self.space.batch, config
        self.loader = Loader(self.device, checkpoint, config)
        self.loader.load([each for part in config.parts for each in part.weights()])
        self.width = config.hidden_size
        self.embedding = target.weights.embedding
        if "embed_tokens.weight" in checkpoint or self.width != self.embedding.inputs:
            self.embedding = self.loader.matrix("embed_tokens.weight", config.vocab_size, self.width)
        self._logits = self.space.per_output(layout.draft_vocab_size)
        self._reduced: ReducedVocabulary | None = None
        if DRAFT_IDS in checkpoint or layout.draft_vocab_size != config.vocab_size:
            outputs = self.space.limits.outputs if layout.mask_block else self.space.limits.spans
            self._reduced = ReducedVocabulary(self.device, layout.draft_vocab_size, config.vocab_size, outputs)
            self._reduced.load(checkpoint)

    def weights(self, kind: DrafterKind) -> DrafterWeights:
        """Once all are loaded."""
        return DrafterWeights(self.loader, kind, self.layout.arithmetic, COPIES, self._reduced)

    def norm(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        self.device.rms_norm(out, x, weight, self.config.norm.eps, self.batch.token_count)

    def norm_weights(self, name: str) -> Tensor:
        """Of a norm like the model's last, which a family may store with an offset."""
        self.loader.load([each := replace(self.config.norm, name=name).weight])
        return self.loader.vectors[each]

    def output_layer(self, name: str, fallback: Matrix) -> Matrix:
        shape = self.layout.draft_vocab_size, self.width
        if name in self.checkpoint or (fallback.outputs, fallback.inputs) != shape:
            return self.loader.matrix(name, *shape)
        return fallback

    def logits(self, hidden: Tensor, output_layer: Matrix) -> Tensor:
        """Of the batch's outputs, over the target's vocabulary."""
        logits, count = self._logits, self.batch.output_count
        self.device.linear(logits, hidden, output_layer, count, scale=self.config.logit_scale)
        if self.config.logit_cap:
            self.device.multiply(logits, logits, 1.0, count, soft_cap=self.config.logit_cap)
        return self._reduced.widened(logits, count) if self._reduced else logits
