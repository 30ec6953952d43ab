"""What a stream asks for, and what it gives, in no API's words."""

import json
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.pairs.factors import Ask

HELD_AT, MOST_TOKENS = 18, 64
PREFIX, PROMPT = 49, 85  # characters, and so tokens. A tier has the prefix's pages, and a prefill worker the rest.
# Replies are of these, so that text gives back the tokens, and even a random drafter is often right.
LETTERS = "abcdef"
_OPENING = "Go on with "  # so all prompts have the same first page, which other adapters and weights must not share
_SAMPLINGS = [
    {"temperature": 1},
    {"temperature": 0.8, "frequency_penalty": 0.1, "top_p": 0.95},
    {"temperature": 1.2, "top_k": 5},
]
_WORD = {"type": "string", "minLength": 42, "maxLength": 42}
SCHEMA = {"type": "object", "properties": {"w": _WORD}, "required": ["w"], "additionalProperties": False}
_TAG = {"type": "tag", "begin": "<x>", "content": {"type": "json_schema", "json_schema": _WORD}, "end": "</x>"}


class Constraint(NamedTuple):
    kind: str
    source: str
    pattern: str  # of the texts that it allows


CONSTRAINTS = {
    "regex": Constraint("regex", "([a-f]{9}-){5}!", "([a-f]{9}-){5}!"),
    "schema": Constraint("json_schema", json.dumps(SCHEMA), r'\{\s*"w":\s*".{42}"\s*\}'),
    "EBNF": Constraint("ebnf", 'root ::= "(" w "+" w ")"\nw ::= [a-f]{24}', r"\([a-f]{24}\+[a-f]{24}\)"),
    "tag": Constraint("structural_tag", json.dumps({"type": "structural_tag", "format": _TAG}), '<x>".{42}"</x>'),
}


@dataclass
class Stream:
    ask: Ask
    seed: int
    # What has come so far. Not every API gives ids and logprobs.
    text: str = ""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    count: int = 0  # of tokens, once it has ended

    @property
    def message(self):
        own = random.Random(self.seed).choices(LETTERS, k=PROMPT - len(f"user: {_OPENING}\nassistant: "))
        return _OPENING + "".join(own)

    @property
    def prompt(self):
        """As the chat template writes it."""
        return f"user: {self.message}\nassistant: "

    @property
    def sampling(self):
        return _SAMPLINGS[self.seed % len(_SAMPLINGS)]

    @property
    def constraint(self):
        return CONSTRAINTS.get(self.ask.grammar)

    @property
    def adapter(self):
        return None if self.ask.adapter == "none" else self.ask.adapter

    def add(self, text, ids=(), logprobs=()):
        self.ids += ids
        self.logprobs += logprobs
        self.text += text
