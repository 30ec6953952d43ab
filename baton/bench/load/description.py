"""What a user says about a load."""

import random
import re
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any, Literal, NamedTuple, get_args

from engine.errors import LaunchError
from engine.settings import SettingsGroup, flag_of, setting

Kind = Literal["random", "shared-prefix", "multi-turn", "trace"]

KINDS = get_args(Kind)
DEFAULT_REQUESTS = 64
MAX_TOKENS = 1 << 24  # beyond any context; a slip of the finger must not fill the memory
MAX_REQUESTS = 10_000_000
_SYNTHETIC = KINDS[:3]
_KINDS_OF = {
    "input_tokens": _SYNTHETIC,
    "output_tokens": _SYNTHETIC,
    "prefix_tokens": ("shared-prefix",),
    "prefixes": ("shared-prefix",),
    "turns": ("multi-turn",),
    "think_seconds": ("multi-turn",),
    "trace": ("trace",),
    "block_tokens": ("trace",),
    "max_input_tokens": ("trace",),
}


class Lengths(NamedTuple):
    """Token counts drawn evenly from `low` to `high`, both included."""

    low: int
    high: int

    @classmethod
    def parse(cls, source: str, text: str) -> "Lengths":
        """From "128" or "64-256"."""
        with suppress(ValueError):
            counts = [int(each) for each in re.split(r"-|\N{EN DASH}|\.\.", text, maxsplit=1)]
            if 1 <= counts[0] <= counts[-1] <= MAX_TOKENS:
                return cls(counts[0], counts[-1])
        raise LaunchError(f"{source} must be a count from 1 to {MAX_TOKENS:,} or a rising range such as 64-256")

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.low, self.high)

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


class Load(SettingsGroup):
    """Without `rate` or `concurrency`, everything arrives at once, or a trace at its own times.

    Both of them count conversations. Outside multi-turn loads, a conversation is one request.
    """

    kind: Kind = setting("random", "What the prompts have in common.", aliases=("load",))
    requests: int | None = setting(
        None, f"Requests, turns included. Default: {DEFAULT_REQUESTS}, or a whole trace.", low=1, high=MAX_REQUESTS
    )
    concurrency: int | None = setting(
        None, "Most requests open at once; without a rate, always that many.", low=1, high=MAX_REQUESTS
    )
    rate: float | None = setting(
        None, "Poisson arrivals a second. A trace is stretched to this mean rate.", positive=True
    )
    input_tokens: Lengths = setting(Lengths(128, 128), "New tokens in each prompt: a count, or a range like 64-256.")
    output_tokens: Lengths = setting(Lengths(128, 128), "Tokens in each reply: a count, or a range.")
    prefix_tokens: int = setting(512, "shared-prefix: tokens in each prefix.", low=1, high=MAX_TOKENS)
    prefixes: int = setting(4, "shared-prefix: how many there are.", low=1, high=MAX_REQUESTS)
    turns: int = setting(4, "multi-turn: requests in each conversation.", low=1, high=MAX_REQUESTS)
    think_seconds: float = setting(0.0, "multi-turn: time from the end of a reply to the next turn.", low=0)
    trace: str | None = setting(None, "A JSONL file to replay: Mooncake's, or what `baton bench --record` wrote.")
    block_tokens: int = setting(512, "trace: tokens for each of the hash_ids.", low=1, high=MAX_TOKENS)
    max_input_tokens: int | None = setting(None, "trace: longer prompts are cut to this.", low=1, high=MAX_TOKENS)
    seed: int = setting(0, "Decides lengths, arrivals and which prompts share a prefix.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind == "trace" and not self.trace:
            raise LaunchError("--trace must name a file")
        for each in fields(self):
            if getattr(self, each.name) != each.default and self.kind not in (kinds := _KINDS_OF.get(each.name, KINDS)):
                raise LaunchError(
                    f"{flag_of(each.name)} has no effect on a {self.kind} load, only on: {', '.join(kinds)}"
                )

    @property
    def title(self) -> str:
        pace = [f"{name} {value:g}" for name in ("rate", "concurrency") if (value := getattr(self, name))]
        return ", ".join(pace) or ("the trace's times" if self.trace else "full speed")

    def as_json(self) -> dict[str, Any]:
        """The fields that apply to this kind, as a config file has them."""
        values = asdict(self).items()
        applying = {name: value for name, value in values if self.kind in _KINDS_OF.get(name, KINDS)}
        return {name: str(value) if isinstance(value, Lengths) else value for name, value in applying.items()}
