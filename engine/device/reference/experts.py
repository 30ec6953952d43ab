"""The kernels of a mixture of experts. The experts themselves are plain linear layers."""

import torch
from torch import Tensor

from engine.device.buffers import Routing


def route(routing: Routing, logits: Tensor, normalise: bool, count: Tensor) -> None:
    """A token takes the experts with the highest logits, the lowest of equals. NaN counts as lowest."""
    live, chosen_per_token = int(count), routing.weights.shape[1]
    chosen = torch.empty(live, chosen_per_token, dtype=torch.long)
    for i in range(live):
        ranked = logits[i].nan_to_num(-torch.inf, torch.inf, -torch.inf).sort(descending=True, stable=True).indices
        chosen[i] = ranked[:chosen_per_token].sort().values
        weights = logits[i].clone().softmax(dim=0)[chosen[i]]
        routing.weights[i] = weights / weights.sum() if normalise else weights
    routing.offsets[0] = 0
    for expert in range(len(routing.counts)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        slots = routing.offsets[expert] + torch.arange(len(tokens), dtype=torch.int32)
        routing.tokens[expert, : len(tokens)], routing.slots[expert, : len(tokens)] = tokens, slots
        routing.choices[tokens, choices] = slots
        routing.counts[expert], routing.offsets[expert + 1] = len(tokens), routing.offsets[expert] + len(tokens)


def combine(x: Tensor, expert_outputs: Tensor, routing: Routing, count: Tensor) -> None:
    for i in range(int(count)):
        total = torch.zeros_like(x[i])
        for slot, weight in zip(routing.choices[i], routing.weights[i], strict=True):
            total += weight * expert_outputs[slot]
        x[i] += total
