"""Brings each token's experts to the host. A step with no row that asks runs another graph, and copies nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from engine.device.buffers import INT, REAL
from engine.layers.decoder import Decoder, Tap
from engine.parts.routing_layout import RoutingLayout
from engine.schedule.plan import Outcome, Plan
from engine.weights.loader import upload


class ExpertLog:
    """The layers take turns with one `Routing`, so each one's is copied out of it before the next runs."""

    def __init__(self, target: Decoder, layout: RoutingLayout) -> None:
        self._space, self._layout, device = target.space, layout, target.space.device
        self._routings = {index: each.routing(target.stack) for index, each in layout.layers.items()}
        first, layers = next(iter(self._routings.values())), len(layout.layers)
        self._slots = device.zeros((self._space.limits.step_tokens, layers, layout.per_token), INT)
        self._offsets = device.zeros((layers, len(first.offsets)), INT)
        self._one = upload(device, torch.ones(1, dtype=INT))
        self._asking: set[int] = set()  # rows

    def tap(self, other: Tap | None) -> Tap:
        """Like any tap, it also has the last layer run for every token, and not for the outputs alone."""
        space, places = self._space, {index: place for place, index in enumerate(self._routings)}
        device, own_rows = space.device, space.token_pool.own_rows if space.limits.pooled_ranks > 1 else None

        def tap(index: int, residual: Tensor) -> None:
            if routing := self._routings.get(index - 1):
                # `gather` moves 32-bit words without reading them as numbers.
                slots, offsets = self._slots[:, places[index - 1]], self._offsets[None, places[index - 1]]
                device.gather(slots.view(REAL), routing.choices.view(REAL), own_rows, space.batch.token_count)
                device.gather(offsets.view(REAL), routing.offsets[None].view(REAL), None, self._one)
            if other:
                other(index, residual)

        return tap

    def copy_for(self, plan: Plan) -> "ExpertCopy | None":
        """Call this for every plan. With a copy, the forward pass must have the tap, and `download` must follow it."""
        for binding in plan.bindings:
            (self._asking.discard if binding.params.experts_from is None else self._asking.add)(binding.row)
        if not (self._asking and (asking := self._asking.intersection([work.row for work in plan.work]))):
            return None
        slots, offsets = (torch.empty(each.shape, dtype=INT) for each in (self._slots[: plan.tokens], self._offsets))
        return ExpertCopy(asking, slots, offsets, self._layout.dtype)

    def download(self, copy: "ExpertCopy") -> None:
        stream = self._space.device.forward_stream
        stream.copy(copy.slots, self._slots[: len(copy.slots)])
        stream.copy(copy.offsets, self._offsets)


@dataclass
class ExpertCopy:
    """One step's routing, valid from its `publish_ready` on."""

    asking: set[int]
    slots: Tensor  # [token, layer, choice]
    offsets: Tensor  # [layer, expert]: its first slot
    dtype: np.dtype

    def added_to(self, plan: Plan, outcomes: list[Outcome]) -> list[Outcome]:
        """Each that asked gets a row for every position that it kept."""
        ids, first, added = self._ids(), 0, []
        for work, outcome in zip(plan.work, outcomes, strict=True):
            length, kept = (1 + outcome.drafted, len(outcome.tokens)) if work.start is None else (work.length,) * 2
            if work.row in self.asking:
                outcome = replace(outcome, experts=tuple(row.tobytes() for row in ids[first : first + kept]))
            added.append(outcome)
            first += length
        return added

    def _ids(self) -> np.ndarray:
        slots = self.slots.numpy()
        ids = np.empty(slots.shape, self.dtype)
        for layer, offsets in enumerate(self.offsets.numpy()):
            ids[:, layer] = offsets[1:].searchsorted(slots[:, layer], side="right")
        return ids
