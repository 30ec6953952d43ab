"""The requests that clients draw."""

import json
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"  # their replies have text, but no tokens
ROUTES = GENERATE, COMPLETIONS, CHAT, RESPONSES, MESSAGES
CONTEXT_LENGTH = 1024
CALL_BEGIN, CALL_END = '<tool_call>\n{"name": "%s", "arguments": ', "}\n</tool_call>"  # the hermes format

Json = dict[str, Any]

_WORDS = "the a one sea rain north stone train letter across under sails listens returns café 雪 🙂".split()  # noqa: SIM905
_LONGEST_HISTORY = 300  # tokens


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TOOLS = {
    "weather": _object(city={"enum": ["Oslo", "Lima"]}, days={"type": "integer", "minimum": 1, "maximum": 99}),
    "note": _object(text={"type": "string", "maxLength": 12}),
}
_SCHEMAS = [_object(ok={"type": "boolean"}, rows={"type": "array", "items": each}) for each in _TOOLS.values()]
_GRAMMARS = [  # few, so that the workers' caches of them stop growing early
    {"regex": "([0-9]{3}-[a-f]{2} )+!{900}"},
    {"regex": "[a-z ]{20,60}\\."},
    {"ebnf": 'root ::= term (" + " term){8,}\nterm ::= [a-z]+ | "(" term " * " term ")"'},
    *({"json_schema": json.dumps(schema)} for schema in _SCHEMAS),
]
_SAMPLINGS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20},
    {"top_k": 40, "top_p": 0.8, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "repetition_counts_prompt": True},
    {"top_k": 8, "min_p": 0.1, "presence_penalty": 0.5, "logit_bias": {"70": 2}},
]
_EVERY_DEFAULT = {"temperature": 1, "top_p": 1, "min_p": 0, "top_k": -1, "repetition_penalty": 1}  # chat has its own


@dataclass(frozen=True)
class Request:
    route: str
    body: Json
    native: Json  # the same for /generate, less the prompt: no other route can go on from the middle of a reply
    adapter: str  # a name that neither has yet, since a plain engine knows the adapter by its content
    features: frozenset[str]


class Traffic:
    """One client's requests. Prompts share their beginnings with every client's, or go on from an earlier reply."""

    def __init__(
        self, rng: random.Random, tokenize: Callable[[str], list[int]], new_tokens: int, adapters: Sequence[str]
    ) -> None:
        self._rng, self._tokenize, self._new_tokens, self._adapters = rng, tokenize, new_tokens, adapters
        self._histories: deque[list[int]] = deque(maxlen=4)

    def remember(self, prompt_and_reply: list[int]) -> None:
        if len(prompt_and_reply) <= _LONGEST_HISTORY:
            self._histories.append(prompt_and_reply)

    def draw(self, route: str = "") -> Request:
        rng = self._rng
        route = route or rng.choice([GENERATE, COMPLETIONS, CHAT, *ROUTES])
        has_tokens = route not in (RESPONSES, MESSAGES)
        sampling = _EVERY_DEFAULT | rng.choice(_SAMPLINGS) | {"n": rng.choice([1, 1, 1, 2, 4]) if has_tokens else 1}
        tools, grammar = Json(), Json()
        if route == CHAT and rng.random() < 0.5:
            tools, grammar = _tool_fields(rng.choice(["auto", "required", *_TOOLS]))
        elif rng.random() < 0.3:
            grammar = rng.choice(_GRAMMARS)
        else:
            sampling |= rng.choice([{}, {"ignore_eos": True}, {"stop": ["et"]} if has_tokens else {}])
        limit = rng.randint(1, self._new_tokens) if rng.random() < 0.5 and not tools else self._new_tokens
        seed, has_logprobs, top = rng.randrange(1 << 31), rng.random() < 0.85, rng.choice([0, 0, 2])
        has_masks = route in (GENERATE, CHAT) and rng.random() < 0.5
        masks = {"return_sampling_mask": has_masks, "sampling_logprobs_mode": rng.choice(["selected", "support"])}
        native = masks | {
            "sampling_params": sampling | grammar | {"max_new_tokens": limit, "sampling_seed": seed},
            "return_logprob": has_logprobs,
            "top_logprobs_num": top,
            "return_text_in_logprobs": True,
        }
        openai = sampling | {"max_tokens": limit, "seed": seed, "return_token_ids": True}
        messages = [{"role": "user", "content": self._text()}]
        if route == GENERATE:
            prompt = self._prompt_ids()
            scored = rng.randrange(len(prompt)) if rng.random() < 0.15 else -1
            body = native | {"input_ids": prompt, "logprob_start_len": scored}
        elif route == COMPLETIONS:
            body = openai | _as_openai(grammar) | {"prompt": self._prompt_ids()}
            body |= {"logprobs": top} if has_logprobs else {}
        elif route == RESPONSES:
            body = sampling | _as_typed(grammar, "text") | {"input": messages, "max_output_tokens": limit, "seed": seed}
        elif route == MESSAGES:
            body = sampling | _as_typed(grammar, "output_config") | {"messages": messages, "max_tokens": limit}
            body |= {"seed": seed}
        else:
            body = openai | masks | (tools or _as_openai(grammar)) | {"return_meta_info": True}
            body |= {"messages": messages, "logprobs": has_logprobs}
            body |= {"top_logprobs": top} if has_logprobs else {}
        body |= {"stream": rng.random() < 0.6, "cache_salt": str(rng.random()) if rng.random() < 0.2 else ""}
        adapter = rng.choice(self._adapters) if self._adapters and rng.random() < 0.5 else ""
        features = {
            route: True,
            "streamed" if body["stream"] else "unstreamed": True,
            "grammar": grammar,
            "masks": has_masks,
            "adapter": adapter,
            "n > 1": sampling["n"] > 1,
        }
        return Request(route, body, native, adapter, frozenset(name for name, has in features.items() if has))

    def _text(self) -> str:
        shared = random.Random(self._rng.randrange(4)).choices(_WORDS, k=self._rng.choice([0, 12, 30]))
        return " ".join(shared + self._rng.choices(_WORDS, k=self._rng.randint(1, 20)))

    def _prompt_ids(self) -> list[int]:
        history = self._rng.choice(self._histories) if self._histories and self._rng.random() < 0.3 else []
        return history + self._tokenize(self._text())


def _as_openai(grammar: Json) -> Json:
    if "json_schema" not in grammar:
        return grammar
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": json.loads(grammar["json_schema"])}}}


def _as_typed(grammar: Json, field: str) -> Json:
    if "json_schema" not in grammar:
        return grammar
    return {field: {"format": {"type": "json_schema", "schema": json.loads(grammar["json_schema"])}}}


def _tool_fields(choice: str) -> tuple[Json, Json]:
    """Chat's fields, and the grammar that they stand for."""
    names = [choice] if choice in _TOOLS else list(_TOOLS)
    fields: Json = {
        "tools": [{"type": "function", "function": {"name": name, "parameters": _TOOLS[name]}} for name in names],
        "tool_choice": {"type": "function", "function": {"name": choice}} if choice in _TOOLS else choice,
    }
    if choice == "auto":
        return fields, {}
    arguments = {name: {"type": "json_schema", "json_schema": _TOOLS[name]} for name in names}
    tags = [{"type": "tag", "begin": CALL_BEGIN % name, "content": arguments[name], "end": CALL_END} for name in names]
    calls: Json = {"type": "or", "elements": tags}
    fields["parallel_tool_calls"] = False  # chat ends at a repeated call, which /generate cannot tell
    return fields, {"structural_tag": json.dumps({"type": "structural_tag", "format": calls})}
