"""A mixture of experts, with its router. Ranks divide the experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.activation import SILU, Activation
from engine.errors import LaunchError
from engine.parts.feed_forward import Body
from engine.parts.mlp import Mlp
from engine.parts.naming import Cut, Fused
from engine.parts.part import Buffer, Norm, Stack, Weight, weight, weights_of

if TYPE_CHECKING:
    from torch import Tensor

    from engine.device.buffers import Routing
    from engine.parts.feed_forward import Compute


@dataclass(frozen=True)
class Router:
    prefix: str
    normalise: bool = True  # a token's weights add up to 1
    bias: bool = False
    norm: Norm | None = None  # with one, it reads the residual, not what the experts read
    logit_scale: float = 1.0
    sigmoid: bool = False  # in place of a softmax
    choice_bias: str = ""  # a tensor that is added to the scores, for choosing alone
    groups: int = 1  # runs of experts, of which a token chooses among the best `kept_groups`
    kept_groups: int = 1
    multiplier: float = 1.0  # on the weights
    expert_scales: str = ""  # a tensor with one more for each expert


@dataclass(frozen=True)
class Experts(Body):
    prefix: str
    hidden: int
    size: int  # of each one's inner layer
    count: int
    per_token: int
    router: Router
    gating: Activation = SILU
    biases: bool = False
    interleaved: bool = False  # fused tensors are [expert, input, output], and gates and ups alternate

    def weights(self) -> list[Weight]:
        matrices = [each for index in range(self.count) for each in self._matrices(index)]
        return weights_of(*matrices, *self._biases, self.router.norm, self._router, *self._router_vectors)

    def fused(self) -> dict[str, Fused]:
        size, swaps = self.size, self.interleaved
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if swaps else (slice(size), slice(size, None))
        inner = {"gate": gate, "up": up} if self.gating.gated else {"up": slice(None)}
        fused = {}
        for name, outputs, inputs, pieces in (
            (f"{'_'.join(inner)}_proj", len(inner) * size, self.hidden, inner),
            ("down_proj", self.hidden, size, {"down": slice(None)}),
        ):
            places = [
                (f"{self.prefix}{index}.{piece}_proj", rows, index)
                for index in range(self.count)
                for piece, rows in pieces.items()
            ]
            cuts = {f"{ours}.weight": Cut(rows, index, swaps) for ours, rows, index in places}
            shape = (self.count, inputs, outputs) if swaps else (self.count, outputs, inputs)
            fused[f"{self.prefix}{name}"] = Fused(shape, cuts)
            if self.biases:
                cuts = {f"{ours}.bias": Cut(rows, index) for ours, rows, index in places}
                fused[f"{self.prefix}{name}_bias"] = Fused((self.count, outputs), cuts)
        return fused

    def buffers(self) -> list[Buffer]:
        routing = Buffer("routing", 2 * self.count + 3 * self.per_token, pooled=True)
        slots = Buffer("inner", self.size, rounded=True, pooled=True, rows=self.per_token, in_gpu_kernel=True)
        return [*self._activations, routing, slots, *([self._router_input] if self.router.norm else [])]

    def gathered(self) -> list[Buffer]:
        return self._activations[:1]

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:
        if self.count % mlp_ranks:
            raise LaunchError(f"the model's {self.count} experts cannot be divided among {mlp_ranks} ranks")

    def routing(self, stack: Stack) -> Routing:
        """It holds this layer's choices until the next layer with experts runs."""
        from engine.device.buffers import Routing

        shape = len(stack.buffer(self._activations[1])), self.count, self.per_token
        return stack.once((Routing, shape), lambda: Routing(stack.device.zeros, *shape))

    def compute(self, stack: Stack) -> Compute:
        from engine.device.buffers import Scoring

        device, router, own = stack.device, self.router, stack.own("mlp", self.count)
        outputs, logits, rows, inner = map(stack.buffer, self._activations)
        routing = self.routing(stack)
        bias, choice_bias, expert_scales = (stack.vector(each) if each else None for each in self._router_vectors)
        scoring = Scoring(
            router.sigmoid, choice_bias, router.groups, router.kept_groups, router.multiplier, expert_scales
        )
        pairs = {index: [*map(stack.matrix, self._matrices(index))] for index in range(self.count)[own]}
        matrices = {index: (gate_up, down) for index, (gate_up, down) in pairs.items()}
        own_biases = [stack.vector(each).view(self.count, -1)[own] for each in self._biases]
        biases = (own_biases[0], own_biases[1]) if own_biases else None
        projection, activation, first = stack.linear(self._router), self.gating, self._matrices(own.start)
        normed = stack.buffer(self._router_input) if router.norm else None

        def compute(out: Tensor, x: Tensor, residual: Tensor, count: Tensor, add: bool) -> None:
            if router.norm and normed is not None:
                device.rms_norm(normed, residual, stack.vector(router.norm), router.norm.eps, count)
            projection(logits, x if normed is None else normed, count, bias, scale=router.logit_scale)
            device.route(routing, logits, router.normalise, count, scoring)
            deltas = stack.deltas(first, len(matrices), count)
            device.run_experts(outputs, x, matrices, routing, (rows, inner), count, activation, biases, deltas)
            # Slots go by expert, so each rank's are one run.
            stack.gather_rows(outputs, routing.offsets[:: len(matrices)], self.per_token)
            device.combine(out, outputs, routing, count, add)

        return compute

    def _matrices(self, index: int) -> list[Weight]:
        mlp = Mlp(f"{self.prefix}{index}.", self.hidden, self.size, self.gating)
        return [replace(each, expert=(index, self.count), use=self.per_token / self.count) for each in mlp.weights()]

    @property
    def _biases(self) -> list[Weight]:
        """Of all the gates and ups, and of all the downs."""

        def of(size: int, *names: str) -> Weight:
            every = (f"{self.prefix}{index}.{name}_proj.bias" for index in range(self.count) for name in names)
            return Weight(tuple((name, (size,)) for name in every))

        return [of(self.size, "gate", "up"), of(self.hidden, "down")] if self.biases else []

    @property
    def _router(self) -> Weight:
        return weight(f"{self.router.prefix}weight", self.count, self._router_input.width)

    @property
    def _router_vectors(self) -> list[Weight | None]:
        router = self.router
        names = f"{router.prefix}bias" if router.bias else "", router.choice_bias, router.expert_scales
        return [weight(name, self.count) if name else None for name in names]

    @property
    def _router_input(self) -> Buffer:
        return Buffer(
            "router input", self.router.norm.size if self.router.norm else self.hidden, rounded=True, pooled=True
        )

    @property
    def _activations(self) -> list[Buffer]:
        widths = {"router logits": self.count, "expert rows": self.hidden, "expert inner": self.size}
        outputs = Buffer("expert outputs", self.hidden, pooled=True, rows=self.per_token, by_rows=True)
        return [outputs, *(Buffer(name, width, pooled=True) for name, width in widths.items())]
