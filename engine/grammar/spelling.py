"""The bytes that each token stands for. Grammars and the detokenizer must agree on them."""

import json
import re
from typing import Any

import tokenizers

_FALLBACK_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")  # an ASCII byte is a whole character, and needs no care

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Spelling:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder
        steps = _step_types(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)

    def bytes_of(self, id: int, opening: bool = False) -> bytes:
        """What the token adds to a text. SentencePiece drops the leading space of the `opening` token."""
        token = self._tokenizer.id_to_token(id)
        if token is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if self._byte_level:
            if id in self._added or not all(letter in _BYTE_OF_LETTER for letter in token):
                return token.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        join = self._decoder.decode if self._decoder else " ".join
        before = [] if opening else ["a"]
        return join([*before, token])[len(before) :].encode()


def _step_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_types, decoder.get("decoders", [])))
