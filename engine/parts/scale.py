"""Multiplies the residual by one number."""

from dataclasses import dataclass

from engine.parts.part import Bound, Part, Stack, Weight, weight


@dataclass(frozen=True)
class Scale(Part):
    by: float | str  # or the name of a tensor that holds it

    def weights(self) -> list[Weight]:
        return [weight(self.by, 1)] if isinstance(self.by, str) else []

    def bind(self, stack: Stack) -> Bound:
        by = stack.vector(*self.weights()) if isinstance(self.by, str) else self.by
        return Bound(lambda x, count, outputs_only: stack.device.multiply(x, x, by, count))
