"""The two kinds of head as torch modules. They compute what engine/spec/eagle.py does, for whole replies at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton.train.batches import Batch, round_size
from baton.train.block import Block, HeadShape, Norm, attend, linear, normalised
from baton.train.corpus import Sample
from baton.train.teacher import Teacher
from engine.families.heads import EAGLE3_NAMES, MULTI_LAYER_NAMES
from engine.parts.spec import ModelSpec

# Takes one draft step's normalised outputs and which of `batch.scored` they are for.
# Gives the probability that each puts on the token that followed.
Judge = Callable[[Tensor, Tensor], Tensor]

_CALIBRATION_SAMPLES = 64


class Student(nn.Module, ABC):
    kind: str
    draft_steps: int  # at which its accepted length is reported

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.teacher, self.config = teacher, HeadShape.like(teacher.config)

    @staticmethod
    @abstractmethod
    def recorded_layers(target: ModelSpec) -> tuple[int, ...]:
        """Numbered as for a `Tap`. The last is the target's final residual."""

    @abstractmethod
    def calibrate(self, samples: Sequence[Sample]) -> None:
        """Scale the inputs before training. A few channels of a residual are far larger than the rest."""

    @abstractmethod
    def forward(self, batch: Batch, judge: Judge) -> None:
        """Call `judge` once for each draft step."""

    @abstractmethod
    def published(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors, and its own keys of config.json."""


class Eagle3Student(Student):
    kind, draft_steps = "EAGLE3", 4
    # The share of chains that are trained at each further step. A step only matters if the one before was right, so
    # the likeliest chains go on, and four steps cost less than two whole ones.
    survivors: tuple[float, ...] = (0.45, 0.25, 0.125)
    input_scale: Tensor

    def __init__(self, teacher: Teacher) -> None:
        super().__init__(teacher)
        config, width = self.config, self.config.hidden_size
        self.fc = linear(3 * width, width, gain=0.3)
        self.register_buffer("input_scale", torch.ones(3 * width))
        self.midlayer, self.hidden_norm, self.norm = Block(config, 2 * width), Norm(config), Norm(config)

    @staticmethod
    def recorded_layers(target: ModelSpec) -> tuple[int, ...]:
        # With so little data these do better than the usual 2, L/2 and L-3, and the last gives the soft targets too.
        return max(target.depth // 3, 1), max(3 * target.depth // 4, 1), target.depth

    def calibrate(self, samples: Sequence[Sample]) -> None:
        self.input_scale.copy_(_inverse_sizes(_reply_states(samples)))
        # The newest token enters through attention alone, so half the heads start out attending to it: their keys
        # equal their queries, and read mostly what sets one token's embedding apart from another's.
        width, rows = self.config.hidden_size, (self.config.heads + 1) // 2 * self.config.head_dim
        queries, keys, values = (self.midlayer.get_parameter(f"self_attn.{name}_proj.weight").data for name in "qkv")
        embedded = normalised(self.teacher.embedding[self.teacher.vocabulary], self.config.eps)
        common = functional.normalize(embedded.mean(dim=0), dim=0)
        for weight in queries, values:
            of_token, of_hidden = weight.split(width, dim=1)
            of_token -= torch.outer(of_token @ common, common)
            of_token /= (embedded @ of_token.T).std()
            of_hidden *= 0.3
        keys[:rows] = queries[:rows]

    def forward(self, batch: Batch, judge: Judge) -> None:
        block, rows, slots = self.midlayer, torch.arange(len(batch.scored)), batch.scored
        hidden = functional.linear(batch.previous.to(self.teacher.dtype), self.fc.weight * self.input_scale).float()
        pair = self._pair(batch.tokens, hidden)
        memory = block.memory(pair, batch.positions)
        hidden = block(hidden[slots], attend(block.queries(pair[slots], batch.positions[slots]), slots, memory, batch))
        chance = judge(self.norm(hidden), rows)
        # Further steps read the head's own outputs and keys in place of the target's, as they do when it drafts.
        goes_on = functional.pad(batch.sample[slots].diff() == 0, (0, 1))
        chain: list[Tensor] = []
        for depth, share in enumerate(self.survivors, start=1):
            count = min(round_size(int(share * len(batch.scored))), int(goes_on[rows].sum()))
            if not count:
                return
            kept = torch.where(goes_on[rows], chance, -1).topk(count).indices.sort().values
            rows, hidden = rows[kept] + 1, hidden[kept]
            slots = batch.scored[rows]
            pair, positions = self._pair(batch.tokens[slots], hidden), batch.positions[slots]
            chain = [*(link[kept] for link in chain), block.memory(pair, positions)]
            hidden = block(hidden, attend(block.queries(pair, positions), slots - depth, memory, batch, chain=chain))
            chance = chance[kept] * judge(self.norm(hidden), rows)

    def published(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("input_scale")
        tensors["midlayer.hidden_norm.weight"] = tensors.pop("hidden_norm.weight")
        tensors["lm_head.weight"] = self.teacher.output_layer
        tensors["t2d"] = self.teacher.draft_index >= 0
        outputs_of = [layer - 1 for layer in self.recorded_layers(self.teacher.config)]
        return tensors, {
            **EAGLE3_NAMES,
            "num_hidden_layers": 1,
            "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": outputs_of},
        }

    def _pair(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        pair = torch.cat([self.midlayer.input_layernorm(self.teacher.embedding[tokens]), self.hidden_norm(hidden)], 1)
        return pair.to(self.teacher.dtype)


class _PredictionLayer(Block):
    def __init__(self, config: HeadShape) -> None:
        super().__init__(config, config.hidden_size)
        self.enorm, self.hnorm = Norm(config), Norm(config)
        self.eh_proj = linear(2 * config.hidden_size, config.hidden_size)
        self.shared_head = nn.ModuleDict({"norm": Norm(config)})


class MultiLayerStudent(Student):
    kind, draft_steps = "multi-layer EAGLE", 3

    def __init__(self, teacher: Teacher) -> None:
        super().__init__(teacher)
        self._stack = [_PredictionLayer(self.config) for _ in range(self.draft_steps)]
        self.layers = nn.ModuleList(self._stack)

    @staticmethod
    def recorded_layers(target: ModelSpec) -> tuple[int, ...]:
        return (target.depth,)

    def calibrate(self, samples: Sequence[Sample]) -> None:
        hidden = normalised(self.teacher.last_hidden(_reply_states(samples)), self.config.eps)
        self._stack[0].hnorm.weight.data.copy_(_inverse_sizes(hidden))

    def forward(self, batch: Batch, judge: Judge) -> None:
        embedded, previous = self.teacher.embedding[batch.tokens], self.teacher.last_hidden(batch.previous)
        slots, rows = torch.arange(len(batch.tokens)), torch.arange(len(batch.scored))
        for index, layer in enumerate(self._stack):
            hidden = layer.eh_proj(torch.cat([layer.enorm(embedded), layer.hnorm(previous)], dim=1)).float()
            x = layer.input_layernorm(hidden).to(self.teacher.dtype)
            queries, memory = layer.queries(x, batch.positions), layer.memory(x, batch.positions)
            hidden = layer(hidden, attend(queries, slots, memory, batch, first=index + 1))
            judge(layer.shared_head["norm"](hidden[batch.scored]), rows)
            previous = hidden.roll(1, dims=0)  # what crosses into the next sample lands below the next layer's `first`

    def published(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        first = self.teacher.config.depth
        tensors = {f"model.layers.{first}.shared_head.head.weight": self.teacher.output_layer}
        for index, layer in enumerate(self._stack):
            tensors |= layer.state_dict(prefix=f"model.layers.{first + index}.")
        return tensors, {
            **MULTI_LAYER_NAMES,
            "num_hidden_layers": first,
            "num_nextn_predict_layers": len(self._stack),
        }


def _reply_states(samples: Sequence[Sample]) -> Tensor:
    """Replies alone: the first position of a prompt is an attention sink, larger again by orders of magnitude."""
    some = samples[:: max(1, len(samples) // _CALIBRATION_SAMPLES)]
    return torch.cat([each.states[each.prompt_length :] for each in some]).float()


def _inverse_sizes(states: Tensor) -> Tensor:
    sizes = states.square().mean(dim=0).sqrt()
    return 1 / sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-12)
