"""The sampling fields that all generation routes share, and the requests that they describe."""

import secrets
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field

from engine.errors import RequestError
from engine.request import MAX_LOGIT_BIAS, MAX_STOP_TOKENS, SamplingParams
from server.limits import MAX_N, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from server.model import ServedModel
from server.protocol.body import Body, Integer, Items
from server.protocol.constraints import Constraint
from server.text.detokenizer import Detokenizer, TextOptions

_PASSED_THROUGH = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "repetition_counts_prompt",
    "frequency_penalty",
    "presence_penalty",
)


@dataclass(frozen=True)
class TokenizedRequest:
    """One sample of one prompt."""

    id: str
    prompt: list[int]
    params: SamplingParams
    text: TextOptions
    cache_salt: str = ""
    grammar_field: str = ""  # to blame if a worker refuses the grammar
    resumed: tuple[int, ...] = ()  # output tokens that an earlier request emitted
    detokenizer: Detokenizer | None = None  # has read those, and is for one choice to go on with
    aliases: tuple[str, ...] = ()  # ids that it shares with other requests, and can be aborted by
    with_logprobs: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.resumed)

    @property
    def logprobs_per_token(self) -> int:
        return self.with_logprobs + self.params.top_logprobs + len(self.params.probe_ids)


@dataclass(frozen=True)
class Recipe:
    """What a request's sampling fields ask for, whatever the prompt."""

    given: dict[str, Any]  # fields of SamplingParams
    text: TextOptions
    grammar_field: str
    n: int
    vocab_size: int

    def reqs(
        self,
        id: str,
        prompt: list[int],
        cache_salt: str | None,
        batch_id: str = "",
        with_logprobs: bool = False,
        **route_params: Any,
    ) -> list[TokenizedRequest]:
        """The `n` requests for a prompt.

        `route_params` are the SamplingParams that each route spells in its own way, and its defaults for the others.
        """
        values = {name: value for name, value in route_params.items() if value is not None} | self.given
        if not 0 < values.get("top_k", 0) < self.vocab_size:
            values["top_k"] = 0
        values.setdefault("seed", secrets.randbits(53))  # survives a client that holds numbers as doubles
        params = SamplingParams(**values)
        return [
            TokenizedRequest(
                id if self.n == 1 else f"{id}_{choice}",
                prompt,
                replace(params, choice=choice),
                self.text,
                cache_salt or "",
                self.grammar_field,
                aliases=(id, batch_id or id),
                with_logprobs=with_logprobs,
            )
            for choice in range(self.n)
        ]


class SamplingFields(Body):
    temperature: float | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repetition_counts_prompt: bool | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_LOGIT_BIAS)] | None = None
    n: Annotated[Integer, Field(ge=1, le=MAX_N)] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    regex: str | None = None
    ebnf: str | None = None

    def constraints(self) -> list[Constraint]:
        """Those that were given. Each route adds its own fields."""
        both = [Constraint("regex", "regex", self.regex or ""), Constraint("ebnf", "ebnf", self.ebnf or "")]
        return [each for each in both if each.source]

    def recipe(self, model: ServedModel, min_new_tokens: int | None) -> Recipe:
        """Make one for all the prompts that share these fields: its grammar, bias and stop strings may be large."""
        given = {name: value for name in _PASSED_THROUGH if (value := getattr(self, name)) is not None}
        stop_ids = {*(self.stop_token_ids or ()), *(() if self.ignore_eos else model.eos_ids)}
        minimum = min_new_tokens or 0
        if constraint := self._only_constraint(minimum):  # a finished text can only end, even under ignore_eos
            given["grammar"] = constraint.grammar(model.eos_ids or tuple(sorted(stop_ids)))
            stop_ids.update(model.eos_ids)
        given |= {
            "min_new_tokens": minimum,
            "logit_bias": self._bias_by_id(),
            "stop_token_ids": tuple(sorted(stop_ids)),
        }
        text = TextOptions(
            self._stop_strings(), bool(self.no_stop_trim), self.skip_special_tokens is not False, minimum
        )
        return Recipe(given, text, constraint.field if constraint else "", self.n or 1, model.config.vocab_size)

    def _only_constraint(self, min_new_tokens: int) -> Constraint | None:
        if not (given := self.constraints()):
            return None
        if len(given) > 1:
            raise RequestError(given[0].field, f"and {given[1].field} cannot both be given")
        if min_new_tokens:
            raise RequestError(given[0].field, "cannot go with a minimum number of tokens: its text may end sooner")
        return given[0]

    def _bias_by_id(self) -> dict[int, float]:
        try:
            return {int(key): bias for key, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise RequestError("logit_bias", "must have token ids as its keys") from None

    def _stop_strings(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if len(stops) > MAX_STOP_STRINGS:
            raise RequestError("stop", f"has {len(stops)} strings; the limit is {MAX_STOP_STRINGS}")
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            raise RequestError("stop", f"has a string longer than the limit of {MAX_STOP_CHARACTERS} characters")
        return tuple(stop for stop in stops if stop)


def as_batch(prompt: Any) -> tuple[list[str | list[int]], bool]:
    """The prompts in a field that holds a text, token ids or a list of either, and whether it was such a list."""
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt], False
    return prompt, True
