"""How a position turns queries and keys. `engine/layers/rope.py` makes the tables."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rope:
    kind: str = "default"
    theta: float = 10000.0
    original_positions: int = 0
    factor: float = 1.0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    # Stored state knows some models by the repr of the fields above, so further ones stay out of it.
    attn_factor: float = field(default=1.0, repr=False)
    extrapolation_factor: float = field(default=1.0, repr=False)
    partial_rotary_factor: float = field(default=1.0, repr=False)
    pair_factors: tuple[float, ...] = field(default=(), repr=False)  # LongRoPE's

    def width(self, head_dim: int) -> int:
        """How many of a head's first numbers it pairs up. A proportional one pairs all, and leaves some still."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.partial_rotary_factor)
