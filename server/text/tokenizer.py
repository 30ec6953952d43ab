"""The model's tokenizer, and the bytes that each of its tokens stands for."""

import os
from collections.abc import Iterable
from functools import cache, cached_property, partial
from pathlib import Path

from engine.families.config import read_optional_json
from engine.grammar.spelling import Spelling
from engine.weights.tokenizer import load_tokenizer


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the workers
        loaded = load_tokenizer(folder)
        self.backend, self.named_tokens = loaded.backend, loaded.named_tokens
        spelling = Spelling(self.backend)
        self.token_bytes = cache(spelling.bytes_of)  # what a token adds to a text; it may be a part of a character
        self.opening_bytes = partial(spelling.bytes_of, opening=True)  # the same, if it is the text's first
        self.size: int = self.backend.get_vocab_size()
        self.special_ids = spelling.special_ids
        self.config = read_optional_json(folder / "tokenizer_config.json")
        self.added_tokens = [token.content for token in self.backend.get_added_tokens_decoder().values()]

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def named_id(self, name: str) -> int | None:
        """The id of "eos_token", say."""
        return self.backend.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def special_ids_of(self, spellings: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted(self.special_ids.intersection(map(self.backend.token_to_id, spellings))))

    def control_tokens(self, frame: str) -> set[str]:
        """The special tokens, and any other added ones that `frame`, a template's own text, marks turns with."""
        return {
            token.content
            for token in self.backend.get_added_tokens_decoder().values()
            if token.special or (token.content.startswith(("<", "[")) and token.content in frame)
        }

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike encode(), the batch call releases the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        shown = [id for id in ids if not (skip_special_tokens and id in self.special_ids)]
        pieces = [*map(self.opening_bytes, shown[:1]), *map(self.token_bytes, shown[1:])]
        return b"".join(pieces).decode(errors="replace")

    def token_text(self, id: int) -> str:
        """A label for a logprob row. A part of a character is spelled out, so that no two tokens share a label."""
        piece = self.token_bytes(id)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
