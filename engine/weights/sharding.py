"""How a model is divided among ranks. Ranks split outputs and never sums, so the bits are those of one rank."""

from dataclasses import dataclass, replace

from engine.device.interface import Peers
from engine.errors import LaunchError
from engine.families.config import ModelConfig


@dataclass(frozen=True)
class Split:
    """One of `ranks` nearly equal runs."""

    rank: int = 0
    ranks: int = 1

    def edges(self, size: int) -> list[int]:
        return [size * rank // self.ranks for rank in range(self.ranks + 1)]

    def own(self, size: int) -> slice:
        return slice(*self.edges(size)[self.rank : self.rank + 2])


@dataclass(frozen=True)
class Sharding:
    """Tensor-parallel ranks split both parts of a block. Data-parallel ranks split the MLP, over all their tokens."""

    peers: Peers | None = None
    attention: Split = Split()
    mlp: Split = Split()

    @property
    def pools_tokens(self) -> bool:
        return self.mlp.ranks > self.attention.ranks

    def check(self, config: ModelConfig) -> None:
        if config.kv_heads % self.attention.ranks:
            raise LaunchError(
                f"the model's {config.kv_heads} KV heads cannot be divided among {self.attention.ranks}"
                " tensor-parallel ranks; use --dp-size"
            )
        if config.experts and config.experts.count % self.mlp.ranks:
            raise LaunchError(
                f"the model's {config.experts.count} experts cannot be divided among {self.mlp.ranks} ranks"
            )

    def local(self, config: ModelConfig) -> ModelConfig:
        """The attention heads of one rank."""
        ranks = self.attention.ranks
        return replace(config, heads=config.heads // ranks, kv_heads=config.kv_heads // ranks)

    def share_of(self, tensor_name: str) -> float:
        return 1 / (
            self.mlp.ranks if ".mlp." in tensor_name else self.attention.ranks if ".self_attn." in tensor_name else 1
        )


WHOLE = Sharding()
