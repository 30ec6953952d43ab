"""What a user says about a load."""

import random
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, NamedTuple, get_args

from baton.bench.load.fields import LoadError, known_values, number, shown, whole
from engine.settings import setting

__all__ = ["DEFAULT_REQUESTS", "KINDS", "MAX_TOKENS", "Lengths", "Load", "LoadError"]

Kind = Literal["random", "shared-prefix", "multi-turn", "trace"]

KINDS = get_args(Kind)
DEFAULT_REQUESTS = 64
MAX_TOKENS = 1 << 24  # beyond any context; a slip of the finger must not fill the memory
_MAX_REQUESTS = 10_000_000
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
    def parse(cls, field: str, value: Any) -> "Lengths":
        """From 128, "64-256" or [64, 256]."""
        ends = re.split(r"(?<=\d)\s*(?:-|\N{EN DASH}|\.\.)", value) if isinstance(value, str) else value
        ends = ends if isinstance(ends, list | tuple) else [ends]
        try:
            counts = [whole(field, each, most=MAX_TOKENS) for each in ends]
        except LoadError:
            counts = []
        if len(counts) not in (1, 2) or counts[0] > counts[-1]:
            wanted = f"a count from 1 to {MAX_TOKENS:,} or a rising range such as 64-256"
            raise LoadError(field, f"must be {wanted}, got {shown(value)}")
        return cls(counts[0], counts[-1])

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.low, self.high)

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


@dataclass(frozen=True)
class Load:
    """Without `rate` or `concurrency`, everything arrives at once, or a trace at its own times.

    Both of them count conversations. Outside multi-turn loads, a conversation is one request.
    """

    kind: Kind = setting("random", "What the prompts have in common.", aliases=("load",))
    requests: int | None = setting(None, f"Requests, turns included. Default: {DEFAULT_REQUESTS}, or a whole trace.")
    concurrency: int | None = setting(None, "Most requests open at once; without a rate, always that many.")
    rate: float | None = setting(None, "Poisson arrivals a second. A trace is stretched to this mean rate.")
    input_tokens: Lengths = setting(Lengths(128, 128), "New tokens in each prompt: a count, or a range like 64-256.")
    output_tokens: Lengths = setting(Lengths(128, 128), "Tokens in each reply: a count, or a range.")
    prefix_tokens: int = setting(512, "shared-prefix: tokens in each prefix.")
    prefixes: int = setting(4, "shared-prefix: how many there are.")
    turns: int = setting(4, "multi-turn: requests in each conversation.")
    think_seconds: float = setting(0.0, "multi-turn: time from the end of a reply to the next turn.")
    trace: str | None = setting(None, "A JSONL file to replay: Mooncake's, or what `baton bench --record` wrote.")
    block_tokens: int = setting(512, "trace: tokens for each of the hash_ids.")
    max_input_tokens: int | None = setting(None, "trace: longer prompts are cut to this.")
    seed: int = setting(0, "Decides lengths, arrivals and which prompts share a prefix.")

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise LoadError("kind", f"must be one of {', '.join(KINDS)}, got {shown(self.kind)}")
        if self.kind == "trace" and not (self.trace and isinstance(self.trace, str)):
            raise LoadError("trace", "must name a file")
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None or each.default is not None:
                object.__setattr__(self, each.name, value := _checked(each.name, value))
            if value != each.default and self.kind not in (kinds := _KINDS_OF.get(each.name, KINDS)):
                raise LoadError(each.name, f"has no effect on a {self.kind} load, only on: {', '.join(kinds)}")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Load":
        """From flags or from a config file. Naming a trace is enough to choose that kind."""
        given = known_values(values, [each.name for each in fields(cls)])
        kind = given.get("kind", "trace" if "trace" in given else "random")
        given["kind"] = str(kind).strip().lower().replace("_", "-")
        return cls(**given)

    def as_json(self) -> dict[str, Any]:
        """The fields that apply to this kind, as `parse` takes them."""
        values = asdict(self).items()
        applying = {name: value for name, value in values if self.kind in _KINDS_OF.get(name, KINDS)}
        return {name: str(value) if isinstance(value, Lengths) else value for name, value in applying.items()}


def _checked(name: str, value: Any) -> Any:
    match name:
        case "kind" | "trace":
            return value
        case "input_tokens" | "output_tokens":
            return Lengths.parse(name, value)
        case "rate" | "think_seconds":
            return number(name, value, zero=name == "think_seconds")
        case "seed":
            return whole(name, value, least=0)
    return whole(name, value, most=MAX_TOKENS if name.endswith("_tokens") else _MAX_REQUESTS)
