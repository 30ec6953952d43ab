"""Brings a step's drafts to the host and takes its grammar masks to the device, while its forward pass runs."""

from array import array

import torch
from torch import Tensor

from engine.cache.workspace import Workspace
from engine.device.buffers import INT, Span
from engine.schedule.plan import Masks, Plan


class Layout:
    """A copy of how the device laid a step out, which the host could not know when it planned it."""

    def __init__(self, space: Workspace, plan: Plan) -> None:
        self._plan, stream = plan, space.device.forward_stream
        self._spans = torch.empty(len(plan.work), len(Span), dtype=INT)
        self._token_ids = torch.empty(plan.tokens, dtype=INT) if space.limits.drafts else None
        stream.copy(self._spans, space.batch.spans.table[: len(plan.work)])
        if self._token_ids is not None:
            stream.copy(self._token_ids, space.batch.token_ids[: plan.tokens])
        self.ready = stream.record()

    def drafts(self) -> list[list[int]]:
        if self._token_ids is None:
            return [[] for _ in self._plan.work]
        ids = self._token_ids.tolist()
        return [
            ids[span[Span.OFFSET] + 1 : span[Span.OFFSET] + span[Span.OUTPUTS]] if work.start is None else []
            for work, span in zip(self._plan.work, self._spans.tolist(), strict=True)
        ]

    def last_outputs(self) -> list[int]:
        self.ready.wait()
        return self._spans[:, Span.PICK].tolist()


class Masker:
    def __init__(self, space: Workspace, logits: Tensor) -> None:
        self._device, self._logits = space.device, logits
        self._allowed = space.device.zeros((space.limits.outputs, -(-logits.shape[1] // 32)), INT)
        self._targets = space.device.zeros((1 + space.limits.outputs,), INT)  # their number, then the masks' outputs

    def upload(self, layout: Layout, masks: Masks) -> list[tuple[Tensor, Tensor]]:
        """Gives the copies that it queued, to be kept alive."""
        last_outputs, mask_bytes = layout.last_outputs(), 4 * self._allowed.shape[1]
        outputs = [
            last_outputs[index] - back for index, bits in masks.items() for back in range(len(bits) // mask_bytes)[::-1]
        ]
        copies = [
            (self._allowed[: len(outputs)], torch.frombuffer(bytearray().join(masks.values()), dtype=INT)),
            (self._targets[: 1 + len(outputs)], torch.frombuffer(array("i", [len(outputs), *outputs]), dtype=INT)),
        ]
        for target, source in copies:
            self._device.forward_stream.copy(target, source)
        return copies

    def restrict(self) -> None:
        self._device.restrict(self._logits, self._allowed, self._targets[1:], self._targets[:1])
