"""The kernels of a mixture of experts. The experts themselves are plain linear layers."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from engine.activation import SILU, Activation
from engine.device.buffers import SOFTMAX, Routing, Scoring
from engine.device.interface import Matrix
from engine.device.low_rank import LowRank
from engine.device.reference.layers import gather, linear, scatter


def route(routing: Routing, logits: Tensor, normalise: bool, count: Tensor, scoring: Scoring = SOFTMAX) -> None:
    live, chosen_per_token = int(count), routing.weights.shape[1]
    chosen = torch.empty(live, chosen_per_token, dtype=torch.long)
    for i in range(live):
        scores = logits[i].clone().sigmoid() if scoring.sigmoid else logits[i].clone().softmax(dim=0)
        chosen[i] = highest(_ranks(scores if scoring.sigmoid else logits[i], scoring), chosen_per_token)
        weights = scores[chosen[i]]
        weights = (weights / (weights.sum() + 1e-20) if normalise else weights) * scoring.scale
        routing.weights[i] = weights if scoring.expert_scales is None else weights * scoring.expert_scales[chosen[i]]
    routing.offsets[0] = 0
    for expert in range(len(routing.counts)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        slots = routing.offsets[expert] + torch.arange(len(tokens), dtype=torch.int32)
        routing.tokens[expert, : len(tokens)], routing.slots[expert, : len(tokens)] = tokens, slots
        routing.choices[tokens, choices] = slots
        routing.counts[expert], routing.offsets[expert + 1] = len(tokens), routing.offsets[expert] + len(tokens)


def run_experts(
    out: Tensor,
    x: Tensor,
    experts: Mapping[int, tuple[Matrix, Matrix]],
    routing: Routing,
    spare: tuple[Tensor, Tensor],
    count: Tensor,
    activation: Activation = SILU,
    biases: tuple[Tensor, Tensor] | None = None,
    deltas: tuple[LowRank, LowRank] | None = None,
) -> None:
    rows, inner = spare
    for place, (index, (gate_up, down)) in enumerate(experts.items()):
        routed = routing.counts[index : index + 1]
        gather(rows, x, routing.tokens[index], routed)
        tokens = routing.tokens[index, : int(routed)]
        first, second = (_of_expert(each, place, tokens) for each in deltas) if deltas else (None, None)
        linear(inner, rows, gate_up, routed, biases[0][place] if biases else None, activation=activation, delta=first)
        linear(rows, inner, down, routed, biases[1][place] if biases else None, delta=second)
        scatter(out, rows, routing.slots[index], routed)


def combine(x: Tensor, expert_outputs: Tensor, routing: Routing, count: Tensor, add: bool = True) -> None:
    for i in range(int(count)):
        total = torch.zeros_like(x[i])
        for slot, weight in zip(routing.choices[i], routing.weights[i], strict=True):
            total += weight * expert_outputs[slot]
        x[i] = x[i] + total if add else total


def _of_expert(delta: LowRank, place: int, tokens: Tensor) -> LowRank:
    return replace(delta, slots=delta.slots[tokens], places=delta.places.split(2 * len(delta.segments), dim=1)[place])


def _ranks(scores: Tensor, scoring: Scoring) -> Tensor:
    ranks = without_nan(scores if scoring.bias is None else scores + scoring.bias)
    if scoring.kept_groups == scoring.groups:
        return ranks
    groups = ranks.view(scoring.groups, -1)
    kept = highest(without_nan(groups.topk(2).values.sum(dim=1)), scoring.kept_groups)
    return torch.full_like(groups, -torch.inf).index_copy(0, kept, groups[kept]).flatten()


def without_nan(ranks: Tensor) -> Tensor:
    return ranks.nan_to_num(-torch.inf, torch.inf, -torch.inf)


def highest(ranks: Tensor, count: int) -> Tensor:
    """Their indices, rising."""
    return ranks.sort(descending=True, stable=True).indices[:count].sort().values
