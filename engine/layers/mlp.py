"""The second half of a block, dense or a mixture of experts, on one rank or shared out among several."""

from torch import Tensor

from engine.cache.workspace import Workspace
from engine.device.buffers import REAL, Routing
from engine.families.config import ModelConfig
from engine.limits import dense_size
from engine.weights.loader import DenseWeights, ExpertWeights
from engine.weights.sharding import Sharding, Split


def gather_columns(space: Workspace, sharding: Sharding, split: Split, x: Tensor, count: Tensor) -> None:
    """Give every rank the columns of `x` that the others have computed."""
    if sharding.peers and split.ranks > 1:
        space.device.all_gather_columns(sharding.peers, x, split.edges(x.shape[1]), count)


class Mlp:
    """The activations that a stack's MLPs take turns with."""

    def __init__(self, space: Workspace, config: ModelConfig, sharding: Sharding) -> None:
        self._space, self._config, self._sharding = space, config, sharding
        new, width = space.device.zeros, config.hidden_size
        ranks = sharding.mlp.ranks if sharding.pools_tokens else 1
        tokens = space.limits.pass_tokens * ranks
        self._pooled = new((tokens * sharding.pools_tokens, width), REAL)
        self._normed, self._inner = space.matrix_input(width, ranks), space.matrix_input(dense_size(config), ranks)
        if experts := config.experts:
            self._routing = Routing(new, tokens, experts.count, experts.per_token)
            self._router_logits = new((tokens, experts.count), REAL)
            self._expert_spare = new((tokens, width), REAL), new((tokens, experts.size), REAL)
            self._expert_outputs = new((tokens * experts.per_token, width), REAL)

    def add_to(self, x: Tensor, count: Tensor, norm: Tensor, weights: DenseWeights | ExpertWeights) -> None:
        """x += mlp(norm(x))"""
        device, pool, peers = self._space.device, self._space.token_pool, self._sharding.peers
        if not (peers and self._sharding.pools_tokens):
            self._add(x, count, norm, weights)
            return
        device.scatter(self._pooled, x, pool.own_rows, count)
        device.all_gather_rows(peers, self._pooled, pool.edges)
        self._add(self._pooled, pool.edges[-1:], norm, weights)
        device.gather(x, self._pooled, pool.own_rows, count)

    def _add(self, x: Tensor, count: Tensor, norm: Tensor, weights: DenseWeights | ExpertWeights) -> None:
        self._space.device.rms_norm(self._normed, x, norm, self._config.eps, count)
        if isinstance(weights, DenseWeights):
            self._add_dense(x, count, weights)
        else:
            self._add_experts(x, count, weights)

    def _add_dense(self, x: Tensor, count: Tensor, weights: DenseWeights) -> None:
        space, split, inner = self._space, self._sharding.mlp, self._inner
        space.device.linear(inner[:, split.own(inner.shape[1])], self._normed, weights.gate_up, count)
        gather_columns(space, self._sharding, split, inner, count)
        space.device.linear(x[:, split.own(x.shape[1])], inner, weights.down, count, add=True)
        gather_columns(space, self._sharding, split, x, count)

    def _add_experts(self, x: Tensor, count: Tensor, weights: ExpertWeights) -> None:
        device, routing, outputs = self._space.device, self._routing, self._expert_outputs
        device.linear(self._router_logits, self._normed, weights.router, count)
        device.route(routing, self._router_logits, weights.normalise, count)
        matrices = {index: (expert.gate_up, expert.down) for index, expert in weights.experts.items()}
        device.run_experts(outputs, self._normed, matrices, routing, self._expert_spare, count)
        if self._sharding.peers and self._sharding.mlp.ranks > 1:  # slots go by expert, so each rank's are one run
            edges, per_token = routing.offsets[:: len(matrices)], routing.weights.shape[1]
            device.all_gather_rows(self._sharding.peers, outputs, edges, per_token)
        device.combine(x, outputs, routing, count)
