"""The sampling fields that all APIs share, and the requests that they describe."""

import dataclasses
import json
import secrets
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from msgspec.structs import replace
from pydantic import Field

from engine.errors import RequestError
from engine.request import MAX_LOGIT_BIAS, MAX_STOP_TOKENS, SamplingParams
from server.limits import MAX_N, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from server.model import ServedModel
from server.protocol.body import Integer, Items, Name, Priority
from server.protocol.constraints import Constraint, ConstraintFields
from server.text.detokenizer import Detokenizer, TextOptions
from server.tools.parser import ReplyParser

T = TypeVar("T")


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
    parser: ReplyParser | None = None  # for one choice too, if its text may have reasoning or calls
    aliases: tuple[str, ...] = ()  # ids that it shares with other requests, and can be aborted by
    with_logprobs: bool = False
    priority: int = 0
    adapter: str = ""  # its name, which stands for whatever content it has when the request is admitted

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
    priority: int
    extra_key: str  # parts the cache, as a salt does
    adapter: str = ""

    def with_outer(self, priority: int | None, extra_key: str | None, adapter: str | None, field: str) -> "Recipe":
        """With those that a request gives beside its `sampling_params`. `field` is the one that names the adapter."""
        return dataclasses.replace(
            self,
            priority=_agreed({"sampling_params.priority": self.priority, "priority": priority}, "priorities") or 0,
            extra_key=_agreed({"sampling_params.extra_key": self.extra_key, "extra_key": extra_key}, "keys") or "",
            adapter=_agreed({"sampling_params.lora_path": self.adapter, field: adapter}, "adapters") or "",
        )

    def reqs(
        self,
        id: str,
        prompt: list[int],
        cache_salt: str | None = None,
        batch_id: str = "",
        with_logprobs: bool = False,
        **own_params: Any,
    ) -> list[TokenizedRequest]:
        """The `n` requests for a prompt.

        `own_params` are the SamplingParams that each API spells in its own way, and its defaults for the others.
        """
        values = {name: value for name, value in own_params.items() if value is not None} | self.given
        if not 0 < values.get("top_k", 0) < self.vocab_size:
            values["top_k"] = 0
        values.setdefault("seed", secrets.randbits(53))  # survives a client that holds numbers as doubles
        params = SamplingParams(**values)
        salt = json.dumps([cache_salt or "", self.extra_key]) if self.extra_key else cache_salt or ""
        return [
            TokenizedRequest(
                id if self.n == 1 else f"{id}_{choice}",
                prompt,
                replace(params, choice=choice),
                self.text,
                salt,
                self.grammar_field,
                aliases=(id, batch_id or id),
                with_logprobs=with_logprobs,
                priority=self.priority,
                adapter=self.adapter,
            )
            for choice in range(self.n)
        ]


class SamplingFields(ConstraintFields):
    """A field with the name of one of SamplingParams goes to the engine as it is, unless `recipe` converts it."""

    generates = True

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
    include_stop_str_in_output: bool | None = None  # vLLM's name for it
    skip_special_tokens: bool | None = None
    priority: Priority | None = None
    extra_key: Name | None = None
    lora_path: Name | None = None  # an adapter's name, as in SGLang

    def model_name(self) -> str | None:
        return getattr(self, "model", None)

    def adapter_name(self, model: ServedModel) -> str:
        """Empty for the base model."""
        return _agreed({"lora_path": self.lora_path, "model": model.adapter_of(self.model_name())}, "adapters") or ""

    def recipe(
        self, model: ServedModel, min_new_tokens: int | None, constraints: list[Constraint] | None = None
    ) -> Recipe:
        """Make one for all the prompts that share these fields: its grammar, bias and stop strings may be large.

        `constraints` replace its own.
        """
        given = {name: value for name in _SHARED_NAMES if (value := getattr(self, name)) is not None}
        stop_ids = {*(self.stop_token_ids or ()), *(() if self.ignore_eos else model.eos_ids)}
        minimum = min_new_tokens or 0
        if constraint := _only(self.constraints() if constraints is None else constraints, minimum):
            given["grammar"] = constraint.grammar(model.eos_ids or tuple(sorted(stop_ids)))
            stop_ids.update(model.eos_ids)  # a finished text can only end, even under ignore_eos
        given |= {
            "min_new_tokens": minimum,
            "logit_bias": self._bias_by_id(),
            "stop_token_ids": tuple(sorted(stop_ids)),
        }
        keeps_stop = bool(self.no_stop_trim or self.include_stop_str_in_output)
        text = TextOptions(self._stop_strings(), keeps_stop, self.skip_special_tokens is not False, minimum)
        field = constraint.field if constraint else ""
        vocab_size, adapter = model.config.vocab_size, self.adapter_name(model)
        return Recipe(given, text, field, self.n or 1, vocab_size, self.priority or 0, self.extra_key or "", adapter)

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


_SHARED_NAMES = SamplingFields.model_fields.keys() & set(SamplingParams.__struct_fields__)


def _only(given: list[Constraint], min_new_tokens: int) -> Constraint | None:
    if len(given) > 1:
        raise RequestError(given[0].field, f"and {given[1].field} cannot both be given")
    if given and min_new_tokens:
        raise RequestError(given[0].field, "cannot go with a minimum number of tokens: its text may end sooner")
    return given[0] if given else None


def _agreed(by_field: dict[str, T | None], plural: str) -> T | None:
    """The value of two fields that mean the same. One that is 0 or empty gives none, as clients send their defaults."""
    (first, one), (second, other) = by_field.items()
    if one and other and one != other:
        raise RequestError(first, f"and {second} name two different {plural}")
    return one or other


def as_batch(prompt: Any) -> tuple[list[str | list[int]], bool]:
    """The prompts in a field that holds a text, token ids or a list of either, and whether it was such a list."""
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt], False
    return prompt, True
