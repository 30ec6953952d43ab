"""The features that must work in pairs, the pairs that cannot, and the cases that cover the rest."""

import csv
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_name("cases.csv")  # plan.py writes it

# The cases of a kind take its families in turn, and those of a checkpoint its layouts in tests/quantized.py.
FAMILIES = {
    "dense": ("llama", "qwen3", "olmo2", "granite"),
    "windowed": ("gemma3", "gemma4 edge", "mistral", "gpt-oss"),
    "MoE": ("glm4 moe", "qwen3 moe", "minimax m2"),
    "hybrid": ("qwen3.5 moe", "nemotron 3", "qwen3 next", "granite 4 h"),
    "latent": ("deepseek v3.2", "deepseek v3", "glm5"),
}
PREDICTING = {"glm4 moe", "qwen3.5 moe", "qwen3 next", *FAMILIES["latent"]}  # whose checkpoints have layers for NEXTN
ROUNDINGS = "int8", "int4", "fp8"
CHECKPOINTS = {
    "FP8 checkpoint": ("fp8 blocks", "fp8 channels", "mxfp8"),
    "integer checkpoint": ("awq", "gptq act-order", "w4a16", "w8a8"),
    "FP4 checkpoint": ("nvfp4", "mxfp4", "nvfp4 modelopt"),
}
RANKS = {
    "one": {},
    "tp": {"tp_size": 2},
    "dp": {"dp_size": 2},
    "dp attention": {"dp_size": 2, "enable_dp_attention": True},
    "nodes": {"tp_size": 2, "nnodes": 2},
}
STEPS = {
    "usual": {},
    "small": {"page_size": 8, "chunked_prefill_size": 44},
    "eager": {"disable_overlap_schedule": True, "disable_graph": True},
}
AT_LAUNCH = {
    "model": tuple(FAMILIES),
    "format": ("bf16", *ROUNDINGS, *CHECKPOINTS),
    "drafter": ("none", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "multi-layer", "DFLASH", "NEXTN"),
    "ranks": tuple(RANKS),
    # A prefill worker divides its pages as the decode worker does, which NIXL needs, unless they are resharded.
    "transfer": ("colocated", "zmq", "zmq resharded", "nixl"),
    "tier": ("none", "host", "folder", "Valkey"),
    "steps": tuple(STEPS),
}
APIS = {"HTTP": ("generate", "completions", "chat", "responses", "messages"), "Python": ("LLM.generate", "LLM.chat")}
GRAMMARS = "none", "regex", "schema", "EBNF", "tag"
ADAPTERS = "none", "layers", "embeddings"
DISTURBANCES = (  # in the order that a case takes them
    *("none", "retraction", "pause", "retracting pause", "update in place", "update", "release", "adapter reload"),
    *("drain", "worker kill", "router kill"),
)
FACTORS = AT_LAUNCH | {
    "api": APIS["HTTP"] + APIS["Python"],
    "grammar": GRAMMARS,
    "adapter": ADAPTERS,
    "disturbance": DISTURBANCES,
}


class Refusal(NamedTuple):
    """A launch that has `first` and `second` stops, with a message that has both `words`."""

    first: tuple[str, str]
    second: tuple[str, str]
    words: tuple[str, str]
    row: str  # as docs/promise.md lists it


REFUSALS = [
    Refusal(("model", "dense"), ("drafter", "NEXTN"), ("{model} has no", "NEXTN"), "A dense model and `NEXTN`"),
    Refusal(("model", "windowed"), ("drafter", "NEXTN"), ("{model} has no", "NEXTN"), "A windowed model and `NEXTN`"),
    Refusal(("front", "Python"), ("ranks", "nodes"), ("`LLM`", "nnodes"), "`LLM` and `nnodes`"),
]
# `LLM` has no call for these, and no router but its own.
NOT_IN_PYTHON = "pause", "retracting pause", "update in place", "drain", "router kill"


class Ask(NamedTuple):
    api: str
    grammar: str
    adapter: str


class Wave(NamedTuple):
    """Streams that run together, and meet one disturbance."""

    disturbance: str
    asks: list[Ask]


@dataclass(frozen=True)
class Case:
    """One fleet."""

    number: int
    model: str
    format: str
    drafter: str
    ranks: str
    transfer: str
    tier: str
    steps: str
    front: str
    family: str
    layout: str  # of a quantized checkpoint
    disturbances: tuple[str, ...]

    def __str__(self):
        return "-".join([str(self.number), *(getattr(self, name) for name in (*AT_LAUNCH, "front"))]).replace(" ", "_")

    @property
    def waves(self):
        """Each has every API of its front, every grammar and every adapter, matched up in another way."""
        return [Wave(each, self._asks(self.number + index)) for index, each in enumerate(self.disturbances)]

    def _asks(self, turn):
        shifts = (APIS[self.front], 0), (GRAMMARS, turn), (ADAPTERS, turn // len(GRAMMARS))
        return [Ask(*(values[(at + by) % len(values)] for values, by in shifts)) for at in range(len(GRAMMARS))]

    def pairs(self):
        launch = {name: getattr(self, name) for name in AT_LAUNCH}
        streams = (launch | ask._asdict() | {"disturbance": each} for each, asks in self.waves for ask in asks)
        return {frozenset(pair) for stream in streams for pair in combinations(stream.items(), 2)}


def cases(back_end=""):
    with TABLE.open() as table:
        rows = [row | {"disturbances": tuple(row["disturbances"].split("+"))} for row in csv.DictReader(table)]
    return [Case(number, **row) for number, row in enumerate(rows) if row["transfer"].startswith(back_end)]


def every_pair():
    values = [[(name, value) for value in values] for name, values in FACTORS.items()]
    return {frozenset(pair) for two in combinations(values, 2) for pair in product(*two)}


def impossible_pairs():
    def spelled(name, value):
        return [("api", api) for api in APIS[value]] if name == "front" else [(name, value)]

    listed = [each[:2] for each in REFUSALS] + [(("front", "Python"), ("disturbance", it)) for it in NOT_IN_PYTHON]
    return {frozenset(pair) for first, second in listed for pair in product(spelled(*first), spelled(*second))}
