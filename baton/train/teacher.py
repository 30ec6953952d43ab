"""What a head borrows from its target and is measured against: embeddings, the draft vocabulary, soft targets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.train.batches import Batch
from baton.train.block import normalised
from baton.train.corpus import Sample
from engine.parts.naming import EMBEDDING, HEAD
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import Checkpoint
from engine.weights.tensors import ModelTensors

_COVERAGE = 0.965  # of the replies' tokens, by the default draft vocabulary
_VOCABULARY_STEP, _LEAST_VOCABULARY, _MOST_VOCABULARY = 512, 4096, 32768
# Below 1, a head's confidence is nearer to its chance of matching a greedy or a cool target.
_TEMPERATURE = 0.7
_LOGIT_SPREAD = 2.5  # of an untrained head
_CHUNK = 256  # rows of logits at a time, so that they stay in the cache


def choose_vocabulary(samples: Sequence[Sample], vocab_size: int, size: int | None) -> Tensor:
    """The commonest tokens of the replies, in ascending order. Among equals, tokenizers give common ones low ids."""
    counts = torch.bincount(torch.cat([each.tokens[each.prompt_length :] for each in samples]), minlength=vocab_size)
    counts, ids = counts.sort(descending=True, stable=True)
    if size is None:
        needed = int((counts.cumsum(0) < _COVERAGE * counts.sum()).sum())
        size = min(max(needed + -needed % _VOCABULARY_STEP, _LEAST_VOCABULARY), _MOST_VOCABULARY)
    return ids[:size].sort().values


class Teacher:
    def __init__(self, checkpoint: Checkpoint, config: ModelSpec, vocabulary: Tensor, dtype: torch.dtype) -> None:
        """`dtype` is that of matrix products."""
        self.config, self.vocabulary, self.dtype = config, vocabulary, dtype
        shape, tensors = (config.vocab_size, config.hidden_size), ModelTensors(checkpoint, config)
        self.embedding = tensors.weight(EMBEDDING, *shape)
        self._norm = tensors.weight(config.norm.name, config.hidden_size).float() + config.norm.offset
        self.draft_index = torch.full((config.vocab_size,), -1).index_put((vocabulary,), torch.arange(len(vocabulary)))
        table = tensors.weight(HEAD, *shape) if HEAD in tensors else self.embedding
        # The head's output layer is the target's, frozen. Centring changes no probability, and keeps logits small
        # enough for bfloat16.
        rows = table[vocabulary].float() * config.logit_scale
        self._centre = rows.mean(dim=0)
        rows -= self._centre
        self._gain = _LOGIT_SPREAD / float(rows.square().sum(dim=1).mean().sqrt())
        self.output_layer = (rows * self._gain).to(dtype)

    def last_hidden(self, residual: Tensor) -> Tensor:
        return normalised(residual, self.config.norm.eps) * self._norm

    def probabilities(self, residual: Tensor) -> Tensor:
        if cap := self.config.logit_cap:
            rows = self.output_layer.float() / self._gain + self._centre
            capped = (cap * torch.tanh(part @ rows.T / cap) for part in self.last_hidden(residual).split(_CHUNK))
            return torch.cat([(each / _TEMPERATURE).softmax(dim=1).to(self.dtype) for each in capped])
        hidden = (self.last_hidden(residual) / (self._gain * _TEMPERATURE)).to(self.dtype)
        return torch.cat([(part @ self.output_layer.T).softmax(dim=1) for part in hidden.split(_CHUNK)])


class Distillation:
    """One batch's cross-entropy against the target's probabilities, summed over the draft steps.

    Its gradient at the logits is the difference of two softmaxes, so no logits are kept for the backward pass.
    """

    def __init__(self, teacher: Teacher, batch: Batch) -> None:
        self._output_layer = teacher.output_layer
        self._wanted = teacher.probabilities(batch.final)
        self._following = teacher.draft_index[batch.following]
        self._outputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self.agreement = 0.0  # how often the first step's best token is the target's, in the first chunk

    def judge(self, hidden: Tensor, rows: Tensor) -> Tensor:
        layer, chances = self._output_layer, []
        gradients: list[Tensor] = []
        for part, which in zip(hidden.detach().to(layer.dtype).split(_CHUNK), rows.split(_CHUNK), strict=True):
            drafted, wanted = (part @ layer.T).softmax(dim=1), self._wanted.index_select(0, which)
            following = self._following[which]
            chances.append(drafted[torch.arange(len(which)), following].float() * (following >= 0))
            if not gradients and not self._outputs:
                self.agreement = float((drafted.argmax(dim=1) == wanted.argmax(dim=1)).float().mean())
            gradients.append(drafted.sub_(wanted) @ layer)
        self._outputs.append(hidden)
        self._gradients.append(torch.cat(gradients).float() / len(self._wanted))
        return torch.cat(chances)

    def backward(self) -> None:
        torch.autograd.backward(self._outputs, self._gradients)
