"""Tokenizes what a chat template rendered, so that only the template's own text becomes a control token."""

import secrets
from collections.abc import Iterator
from functools import cached_property

import tokenizers

from server.text.authored import Spellings, is_own
from server.text.tokenizer import Tokenizer


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, control_tokens: set[str]) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend
        self._spellings = Spellings(control_tokens)
        self._aliases = {each: f"\uf8ff{secrets.token_hex(16)}" for each in control_tokens}  # no client can guess one
        self._added = dict(sorted(self._backend.get_added_tokens_decoder().items()))
        self._control_ids = frozenset(id for id, token in self._added.items() if token.content in control_tokens)
        unknown = getattr(self._backend.model, "unk_token", None) or tokenizer.named_tokens.get("unk_token")
        self._spelled_ids = {id for id in self._control_ids if self._added[id].content != unknown}
        flags = [self._added[id].normalized or self._added[id].single_word for id in self._control_ids]
        self._always_matched = not any(flags) and not self._backend.encode_special_tokens

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own ids, unless a client's characters are in a control token. Then they are plain text."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        found = [self._added[id].content for id in filter(self._control_ids.__contains__, ids)]
        # If each of the template's spellings is sure to be a token, it is enough that there are no more.
        is_clean = found == self._spellings.all_own(text) if self._always_matched else self._lie_in_own_text(text)
        return ids if is_clean else list(self._encode_with_aliases(text))

    def _lie_in_own_text(self, text: str) -> bool:
        """Whether all control tokens do, apart from white space that they swallow. Offsets make it slower."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        places = (encoding.token_to_chars(at) for at, id in enumerate(encoding.ids) if id in self._control_ids)
        spans = (text[start:end] for start, end in filter(None, places))
        return all(is_own(span[len(span) - len(span.lstrip()) : len(span.rstrip())]) for span in spans)

    def _encode_with_aliases(self, text: str) -> Iterator[int]:
        backend, real_ids = self._aliased
        text = self._spellings.with_own_renamed(self._aliases.__getitem__, text)
        for id in backend.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if id in real_ids:
                yield real_ids[id]
            elif id in self._spelled_ids:  # a Unigram model, say, has it as a piece too
                yield from (piece.id for letter in self._added[id].content for piece in backend.model.tokenize(letter))
            else:
                yield id

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows control tokens only by their aliases, and the real id of each token added to it."""
        backend = tokenizers.Tokenizer(self._backend.model)  # shared, not copied
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        tokens = {id: self._alias(each) if id in self._control_ids else each for id, each in self._added.items()}
        backend.add_tokens(list(tokens.values()))
        return backend, {backend.token_to_id(token.content): id for id, token in tokens.items()}

    def _alias(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        name = self._aliases[token.content]
        return tokenizers.AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
