"""What a request is and what comes back for it. Every process shares these types."""

from typing import Annotated, Literal, NamedTuple, get_args, get_origin, get_type_hints

from msgspec import Struct

from engine.errors import PromptTooLong, RequestError

MAX_LOGIT_BIAS = 1024  #: Entries in `logit_bias`
MAX_STOP_TOKENS = 256  #: Stop token ids, EOS included
MAX_TOP_LOGPROBS = 128  #: Top logprobs
MAX_PROBES = 4096  #: Ids in `token_ids_logprob`
MAX_PROBE_LOGPROBS = 1 << 22  #: Those ids times the positions of a choice


class Grammar(Struct, frozen=True, forbid_unknown_fields=True):
    """What a reply's text must match."""

    kind: Literal["json_schema", "regex", "ebnf", "structural_tag"]
    source: str
    end_token_ids: tuple[int, ...]  # allowed once the text is complete; they are stop tokens too
    marker_ids: tuple[int, ...] = ()  # special tokens that count as their text, such as Mistral's [TOOL_CALLS]


class Between(NamedTuple):
    """The values that a request may give a parameter."""

    low: float
    high: float


class SamplingParams(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Kernels read a field from the column of the same name in `IntParam` or `RealParam` (engine/device/buffers.py)."""

    # None runs to the context limit; 0 only computes the prompt.
    max_new_tokens: Annotated[int | None, Between(0, 2**63 - 1)] = None
    min_new_tokens: Annotated[int, Between(0, 2**31 - 1)] = 0
    temperature: Annotated[float, Between(0, 100)] = 1.0  # 0 is greedy
    top_k: Annotated[int, Between(0, 2**63 - 1)] = 0  # 0 is off
    top_p: Annotated[float, Between(0, 1)] = 1.0
    min_p: Annotated[float, Between(0, 1)] = 0.0
    repetition_penalty: Annotated[float, Between(0.01, 100)] = 1.0
    repetition_counts_prompt: bool = True  # the other two penalties never do
    frequency_penalty: Annotated[float, Between(-2, 2)] = 0.0
    presence_penalty: Annotated[float, Between(-2, 2)] = 0.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # the model's EOS is here too, unless it is ignored
    seed: Annotated[int, Between(-(2**63), 2**64 - 1)] = 0  # taken modulo 2**64
    choice: int = 0  # which of a prompt's n samples this is
    top_logprobs: Annotated[int, Between(0, MAX_TOP_LOGPROBS)] = 0
    score_from: int | None = None  # the first prompt position that gets a logprob, 1 or more
    grammar: Grammar | None = None
    mask: Literal["selected", "support"] | None = None  # report each token's mask, with one logprob or with all
    probe_ids: tuple[int, ...] = ()  # report these tokens' logprobs wherever there is a logprob
    experts_from: int | None = None  # report the experts that each token went to, from this position of the prompt
    adapter: str = ""  # a LoRA adapter's id, which is of its content. It is here so that an earlier release refuses it.


class Request(Struct, frozen=True):
    """All that a reply depends on. Any worker can take it up from here."""

    id: str
    tokens: list[int]  # the prompt, then whatever was already emitted
    prompt_length: int
    params: SamplingParams
    arrival: int = 0  # its place in every queue, which its client's priority has moved: lower goes first
    attempt: int = 0  # how many times the router has moved it
    cache_salt: str = ""
    alone: bool = False  # it may be what kills its workers, so it is kept away from prefill workers too


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob), likeliest first
    mask: bytes = b""  # int32, rising: the ids that it was sampled from, if they were asked for
    mask_logprobs: bytes = b""  # float32, within the mask: its own, or one for each id
    probes: bytes = b""  # float32: the logprob of each of `probe_ids`


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort", "error", "refused"]  # refused: the request itself is at fault
    message: str = ""
    field: str = ""  # what a refusal blames, if not the grammar


class RequestStats(Struct, omit_defaults=True):
    """How a reply was produced. It never affects the reply."""

    cached_tokens: int = 0
    retractions: int = 0
    verify_steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def add(self, other: "RequestStats") -> None:
        self.cached_tokens += other.cached_tokens
        self.retractions += other.retractions
        self.verify_steps += other.verify_steps
        self.drafted_tokens += other.drafted_tokens
        self.accepted_tokens += other.accepted_tokens


class RequestOutput(Struct, frozen=True, omit_defaults=True, gc=False, rename={"stats": "tally"}):
    """All that one step did for one request. An empty one says that the request was accepted."""

    id: str
    attempt: int
    start: int  # the position of the first of `tokens`
    tokens: list[Token] = []
    scores: list[Token] = []  # the prompt's, from `score_from`; sent once, with the first token or the finish
    stats: RequestStats | None = None  # since the previous output
    finish: Finish | None = None
    experts: bytes = b""  # rows of a `RoutingLayout`, for the positions before the last token that had none yet


_HINTS = get_type_hints(SamplingParams, include_extras=True)
_RANGES = {name: get_args(hint)[1] for name, hint in _HINTS.items() if get_origin(hint) is Annotated}


def check_request(prompt: list[int], params: SamplingParams, vocab_size: int, context_length: int) -> None:
    """Raise RequestError unless a worker can serve this. Kernels trust what passes."""
    if not prompt:
        raise RequestError("prompt", "is empty")
    if len(prompt) + (params.max_new_tokens != 0) > context_length:
        problem = f"has {len(prompt)} tokens, but the context length is {context_length}, reply included"
        raise PromptTooLong(problem, context_length, len(prompt))
    for name, (low, high) in _RANGES.items():
        value = getattr(params, name)
        if value is not None and not low <= value <= high:  # NaN fails too
            raise RequestError(name, f"must be between {low} and {high}, got {value}")
    if params.max_new_tokens is not None and params.min_new_tokens > params.max_new_tokens:
        raise RequestError("min_new_tokens", f"is more than the limit of {params.max_new_tokens} new tokens")
    if params.top_logprobs > vocab_size:
        raise RequestError("top_logprobs", f"is more than the vocabulary's {vocab_size} tokens")
    if params.score_from is not None and not 1 <= params.score_from <= len(prompt):
        raise RequestError("logprob_start_len", f"must lie within the prompt's {len(prompt)} tokens")
    if params.experts_from is not None and not 0 <= params.experts_from <= len(prompt):
        raise RequestError("routed_experts_start_len", f"must lie within the prompt's {len(prompt)} tokens")
    for name, ids, most in (
        ("prompt", prompt, context_length),
        ("logit_bias", list(params.logit_bias), MAX_LOGIT_BIAS),
        ("stop_token_ids", params.stop_token_ids, MAX_STOP_TOKENS),
        ("token_ids_logprob", params.probe_ids, MAX_PROBES),
    ):
        if len(ids) > most:
            raise RequestError(name, f"has {len(ids)} entries; the limit is {most}")
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < vocab_size:
                raise RequestError(name, f"has token id {extreme}, outside the vocabulary (0 to {vocab_size - 1})")
    room = context_length - len(prompt)
    positions = len(prompt) - (params.score_from or len(prompt))
    positions += room if params.max_new_tokens is None else min(room, params.max_new_tokens)
    if len(params.probe_ids) * positions > MAX_PROBE_LOGPROBS:
        raise RequestError(
            "token_ids_logprob",
            f"asks for {len(params.probe_ids)} logprobs at each of {positions} positions;"
            f" the limit is {MAX_PROBE_LOGPROBS} in all",
        )
    for bias in params.logit_bias.values():
        if not -100 <= bias <= 100:
            raise RequestError("logit_bias", f"values must be between -100 and 100, got {bias}")
