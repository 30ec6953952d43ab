"""The fields of `meta_info` that have a row for each output token."""

from base64 import b64encode
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, Literal

import numpy as np
from msgspec import Raw

from engine.request import Token
from server.generation.choice import Choice
from server.http.responses import encode_json
from server.routes.meta_info import input_logprobs, output_logprobs, probe_rows
from server.text.tokenizer import Tokenizer

MaskLogprobs = Literal["selected", "support"]


@dataclass(frozen=True)
class Wanted:
    logprobs: bool = False
    prompt_start: int = -1
    labels: Tokenizer | None = None  # gives each logprob row its text
    masks: MaskLogprobs | None = None  # as SGLang lists them
    flat_masks: MaskLogprobs | None = None  # as slime packs them

    @property
    def mask(self) -> MaskLogprobs | None:
        """What the worker must report."""
        return "support" if self.flat_masks == "support" else self.masks or self.flat_masks


class TokenRows:
    """Keeps one choice's rows as JSON, so that each is encoded once however many events repeat it."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._encoded: dict[str, bytearray] = {}  # lists without their brackets
        self._first = self._end = 0  # of the tokens that they cover
        self._prompt_rows: dict[str, Raw] | None = None

    def catch_up(self, choice: Choice) -> None:
        tokens, self._end = choice.tokens[self._end :], len(choice.tokens)
        for name, rows in self._rows(choice, tokens).items():
            encoded = self._encoded.setdefault(name, bytearray())
            if encoded and rows:
                encoded += b","
            encoded += encode_json(rows)[1:-1]

    def fields(self, choice: Choice, incremental: bool = False) -> dict[str, Any]:
        """With `incremental`, the next call leaves out the rows that this one gives."""
        self.catch_up(choice)
        wanted = self._wanted
        fields: dict[str, Any] = {name: Raw(b"".join((b"[", encoded, b"]"))) for name, encoded in self._encoded.items()}
        if wanted.logprobs:
            if self._prompt_rows is None:
                rows = input_logprobs(choice, wanted.prompt_start, wanted.labels)
                self._prompt_rows = {name: Raw(encode_json(each)) for name, each in rows.items()}
            fields |= self._prompt_rows | {"output_token_logprobs_length": self._end}
        if wanted.masks:
            fields["output_token_sampling_mask_length"] = self._end
        if wanted.flat_masks:
            fields |= _flat_masks(choice.tokens[self._first :], wanted.flat_masks)
        if incremental:
            self._encoded, self._first = {}, self._end
            self._prompt_rows = dict.fromkeys(self._prompt_rows or (), Raw(b"[]"))
        return fields

    def _rows(self, choice: Choice, tokens: list[Token]) -> dict[str, list[Any]]:
        wanted, probe_ids = self._wanted, choice.req.params.probe_ids
        rows: dict[str, list[Any]] = {}
        if wanted.logprobs:
            # slime's trainer compares these with its own, which it takes within the mask.
            shown = [Token(each.id, within_mask(each), each.top) for each in tokens] if wanted.flat_masks else tokens
            rows |= output_logprobs(shown, wanted.labels)
        if probe_ids:
            rows["output_token_ids_logprobs"] = probe_rows(tokens, probe_ids, wanted.labels)
        if wanted.masks:
            rows["output_token_sampling_mask"] = [memoryview(each.mask).cast("i").tolist() for each in tokens]
            rows["output_token_sampling_logprobs"] = [
                memoryview(each.mask_logprobs).cast("f").tolist() if wanted.masks == "support" else within_mask(each)
                for each in tokens
            ]
        return rows


def within_mask(token: Token) -> float:
    logprobs = np.frombuffer(token.mask_logprobs, np.float32)
    return float(logprobs[np.frombuffer(token.mask, np.int32).searchsorted(token.id) if len(logprobs) > 1 else 0])


def packed_top_logprobs(tokens: list[Token], width: int) -> dict[str, Any]:
    """As slime reads them."""
    pairs = np.fromiter(chain.from_iterable(token.top for token in tokens), [("id", "<i4"), ("logprob", "<f4")])
    return {
        "output_topk_token_ids": b64encode(pairs["id"].tobytes()).decode(),
        "output_topk_log_probs": b64encode(pairs["logprob"].tobytes()).decode(),
        "output_topk_shape": [len(tokens), width],
    }


def _flat_masks(tokens: list[Token], logprobs: MaskLogprobs) -> dict[str, str]:
    offsets = np.fromiter(accumulate((len(each.mask) // 4 for each in tokens), initial=0), np.int32)
    packed = {"top_p_token_ids": b"".join(each.mask for each in tokens), "top_p_token_offsets": offsets.tobytes()}
    if logprobs == "support":
        packed["top_p_log_probs"] = b"".join(each.mask_logprobs for each in tokens)
    return {name: b64encode(data).decode() for name, data in packed.items()}
