"""All that the front end knows about the model: its name, its text formats and its sampling defaults."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from engine.errors import PromptTooLong, RequestError
from engine.families.config import load_config, read_optional_json
from engine.parts.routing_layout import RoutingLayout
from engine.settings import ModelSettings
from server.lanes import Lanes
from server.limits import CHARACTERS_PER_TOKEN, MAX_REQUEST_TOKENS, MAX_SHORT_CONTEXT_CHARACTERS, MAX_TEXT_CHARACTERS
from server.text.control import ChatEncoder
from server.text.template import load_template
from server.text.tokenizer import Tokenizer
from server.tools.dialect import Dialect
from server.tools.formats import template_for

T = TypeVar("T")

_INLINE_SIZE = 2048  # characters or tokens; below this, a thread costs more than it saves
_CHAT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ServedModel:
    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        self.name = settings.served_model_name or settings.model_path
        self.created = int(time.time())
        self.config = load_config(folder)
        self.routing = RoutingLayout.of(self.config)
        self.tokenizer = Tokenizer(folder)
        fallback = template_for(self.tokenizer.added_tokens)
        self.template = load_template(folder, self.tokenizer, settings.chat_template, fallback)
        self.dialect = Dialect(self.template, settings)
        control_tokens = self.tokenizer.control_tokens(self.dialect.frame()) | self.dialect.reserved_tokens
        self.chat_encoder = ChatEncoder(self.tokenizer, control_tokens)
        # Some chat models name their end-of-turn token only in the tokenizer's config.
        eos_ids = {*self.config.eos_token_ids, self.tokenizer.named_id("eos_token")}
        eos_ids.update(self.tokenizer.special_ids_of([self.dialect.calls.end_token]))
        self.eos_ids = tuple(sorted(id for id in eos_ids if id is not None and 0 <= id < self.config.vocab_size))
        suggested = read_optional_json(folder / "generation_config.json")
        self.chat_defaults = {
            name: suggested[name] for name in _CHAT_DEFAULTS if isinstance(suggested.get(name), int | float)
        }
        self._lanes = Lanes()

    def adapter_of(self, name: str | None) -> str:
        """The adapter that a request's `model` names, as NAME or as SGLang's BASE:NAME. Empty for the base model."""
        bases = self.name, "default"  # SGLang's clients send that when they have no name
        if not name or name in bases:
            return ""
        return next((name[len(base) + 1 :] for base in bases if name.startswith(f"{base}:")), "") or name

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Do `work`, off the event loop if its `size` would stall other streams."""
        return work() if size < _INLINE_SIZE else await self._lanes.run(size, work)

    def text_limit(self, context_length: int) -> int:
        """The most characters in one text. The tokenizer needs up to 400 bytes for each."""
        fitting = CHARACTERS_PER_TOKEN * context_length
        return min(max(fitting, MAX_SHORT_CONTEXT_CHARACTERS), MAX_TEXT_CHARACTERS)

    def encode_prompt(
        self, text: str, limit: int, add_special_tokens: bool = True, templated: bool = False
    ) -> list[int]:
        """`limit` is the context length. `templated` is for what a chat template wrote, its own BOS included."""
        if not text:  # checked here, since a BOS token would hide it
            raise RequestError("prompt", "is empty")
        if len(text) > limit and len(text) > min(limit * self.tokenizer.longest_token, self.text_limit(limit)):
            raise PromptTooLong(f"has {len(text)} characters, too many for the context length of {limit}", limit)
        return self.chat_encoder.encode(text) if templated else self.tokenizer.encode(text, add_special_tokens)

    async def encode_prompts(
        self, prompts: list[str | list[int]], context_length: int, add_special_tokens: bool = True
    ) -> list[list[int]]:
        def encode() -> list[list[int]]:
            encoded, count = [], 0
            for each in prompts:
                ids = self.encode_prompt(each, context_length, add_special_tokens) if isinstance(each, str) else each
                if (count := count + len(ids)) > MAX_REQUEST_TOKENS:  # now, not once the rest is tokenized too
                    raise RequestError("prompt", f"has more tokens than the limit of {MAX_REQUEST_TOKENS}")
                encoded.append(ids)
            return encoded

        return await self.offload(sum(len(each) for each in prompts if isinstance(each, str)), encode)
