"""The preallocated buffers that kernels work on. Integers are int32 and reals float32.

Every size that changes between steps lives in device memory, so one graph serves many steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from engine.request import MAX_LOGIT_BIAS, MAX_PROBES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
INT, REAL = torch.int32, torch.float32


class IntParam(IntEnum):
    """Columns of `Rows.ints`."""

    PROMPT_LENGTH = 0
    MIN_LENGTH = 1  # stop tokens are banned at positions below this
    TOP_K = 2  # 0 is off
    TOP_LOGPROBS = 3
    BIAS_COUNT = 4
    STOP_COUNT = 5
    NOISE_LOW = 6  # the two halves of a 64-bit hash of (seed, choice)
    NOISE_HIGH = 7
    MASK_MODE = 8
    PROBE_COUNT = 9
    REPETITION_START = 10  # the first position that the repetition penalty counts; at most PROMPT_LENGTH


class MaskMode(IntEnum):
    """Which logprobs come with a sampling mask."""

    OFF = 0
    SELECTED = 1  # the sampled token's
    SUPPORT = 2  # every member's


class RealParam(IntEnum):
    """Columns of `Rows.reals`."""

    TEMPERATURE = 0  # 0 is greedy
    TOP_P = 1
    MIN_P = 2
    REPETITION_PENALTY = 3
    FREQUENCY_PENALTY = 4
    PRESENCE_PENALTY = 5


class Span(IntEnum):
    """Columns of `Spans.table`. A span is the run of positions that one row computes in one pass."""

    ROW = 0
    BEGIN = 1
    END = 2
    OUTPUTS = 3  # how many of its last tokens need logits
    SAMPLES = 4  # 1 if its last output chooses a new token
    FUTURE = 5  # 1 if only the FutureMap knows where it begins; END is then the most tokens it may take
    LAG = 6  # positions before it that the drafter has yet to compute
    OFFSET = 7  # set by `layout`: the batch index of its first token
    PICK = 8  # set by `layout` and `publish`: the index of the output that `stash` takes


class State(IntEnum):
    """Columns of `Rows.states`."""

    SLOT = 0  # the rolling page that holds the row's own recurrent state
    START = 1  # a span that begins here starts from the snapshot before it, or from zeros, and not from the slot


class Rows:
    """One row per running request. The host writes here only behind the WAR barrier."""

    def __init__(self, new: Allocate, rows: int, length: int, page_size: int, rolls: bool = True) -> None:
        self.page_size = page_size
        self.tokens = new((rows, length), INT)  # the prompt, what was emitted, then drafts
        self.pages = new((rows, -(-length // page_size)), INT)
        # The windowed layers' pages. Or, for the recurrent state at each page's end, a snapshot's page or -1.
        self.rolling = new((rows, self.pages.shape[1] if rolls else 1), INT)
        self.states = new((rows, len(State)), INT)
        self.ints = new((rows, len(IntParam)), INT)
        self.reals = new((rows, len(RealParam)), REAL)
        self.bias_ids = new((rows, MAX_LOGIT_BIAS), INT)
        self.bias_values = new((rows, MAX_LOGIT_BIAS), REAL)
        self.stop_ids = new((rows, MAX_STOP_TOKENS), INT)
        self.probe_ids = new((rows, MAX_PROBES), INT)


class Futures:
    """Per row, what a step leaves for the next one and the host does not know yet."""

    def __init__(self, new: Allocate, rows: int) -> None:
        self.lengths = new((rows,), INT)  # positions with valid KV; cleared when resolved
        self.ends = new((rows,), INT)  # tokens in the row, the stashed token and drafts included
        self.missed = new((1,), INT)  # how many lengths were resolved without having been published


class Spans:
    def __init__(self, new: Allocate, spans: int) -> None:
        self.count = new((1,), INT)
        self.table = new((spans, len(Span)), INT)
        self.confidence = new((spans,), REAL)  # the sum of the logprobs of this step's drafts


class Batch:
    """Spans laid end to end: one ragged batch."""

    def __init__(self, new: Allocate, rows: Rows, spans: Spans, tokens: int, outputs: int) -> None:
        self.rows = rows
        self.spans = spans
        self.token_count = new((1,), INT)
        self.token_ids = new((tokens,), INT)
        self.token_rows = new((tokens,), INT)
        self.positions = new((tokens,), INT)
        self.output_count = new((1,), INT)
        self.output_index = new((outputs,), INT)  # which token of the batch each output belongs to


class Samples:
    """One entry per output of a batch."""

    def __init__(self, new: Allocate, outputs: int) -> None:
        self.ids = new((outputs,), INT)
        self.logprobs = new((outputs,), REAL)
        self.top_ids = new((outputs, MAX_TOP_LOGPROBS), INT)
        self.top_logprobs = new((outputs, MAX_TOP_LOGPROBS), REAL)


class Details:
    """What only some rows want to know about their outputs, in records of 32-bit words. A record holds:

    - the logprob of each of the row's `probe_ids`;
    - then, if the row has a `MaskMode` and the output is sampled, the number of tokens in its mask;
    - their ids, rising, or if that would take more than `bitmap_words`, bit t % 32 of word t // 32 for each token t;
    - the sampled token's logprob within the mask or, for `MaskMode.SUPPORT`, each member's by rising id.

    Records lie in any order from word 0 on, with no gaps. So the host can bound what a step will write, and queue one
    copy of that much before the step runs.
    """

    def __init__(self, new: Allocate, outputs: int, vocab_size: int) -> None:
        self.bitmap_words = -(-vocab_size // 32)
        self.starts = new((outputs,), INT)  # unwritten for an output that has nothing to record, or a NaN logprob
        self.words = new((outputs * (MAX_PROBES + 1 + self.bitmap_words + vocab_size),), INT)


class Routing:
    """Which tokens go to which experts. Each pairing has a slot, and slots are numbered by expert, then by token."""

    def __init__(self, new: Allocate, tokens: int, experts: int, per_token: int) -> None:
        self.tokens = new((experts, tokens), INT)
        self.slots = new((experts, tokens), INT)
        self.counts = new((experts,), INT)
        self.offsets = new((experts + 1,), INT)  # each expert's first slot
        self.choices = new((tokens, per_token), INT)  # each token's slots, rising
        self.weights = new((tokens, per_token), REAL)


@dataclass(frozen=True)
class Scoring:
    """How a router's logits rank and weigh experts. Of equals the first ranks highest, and NaN ranks lowest.

    Weights are a softmax and ranks are the logits or, with `sigmoid`, both are each logit's sigmoid.
    """

    sigmoid: bool = False
    bias: Tensor | None = None  # added to each expert's rank
    groups: int = 1  # equal runs of experts, each ranked by the sum of its two highest ranks
    kept_groups: int = 1  # the experts of the others rank lowest
    scale: float = 1.0  # on the weights, once they are normalised
    expert_scales: Tensor | None = None  # likewise, for each expert

    def __post_init__(self) -> None:
        if not self.sigmoid and (self.bias is not None or self.groups > 1):
            raise ValueError("only a sigmoid router can have a selection bias or groups")
        if not 1 <= self.kept_groups <= self.groups:
            raise ValueError(f"a router cannot keep {self.kept_groups} of {self.groups} groups")


SOFTMAX = Scoring()


class TokenPool:
    """Where each data-parallel rank's tokens lie among those of all. A rank has room for as many as it voted."""

    def __init__(self, new: Allocate, ranks: int, tokens: int) -> None:
        self.edges = new((ranks + 1,), INT)
        self.own_rows = new((tokens,), INT)


@dataclass(frozen=True)
class Attention:
    """One attention layer: its shape, its position encoding, and its part of every page."""

    heads: int
    kv_heads: int
    head_dim: int  # even
    # [positions, n]: the cosines of a position's angles, then their sines. They turn the first n numbers of a head.
    rotation: Tensor | None
    # [pages, kv_heads * 2 * page_size * head_dim] in the device's dtype, with a stride between pages.
    # Heads are outermost; the order within a head is the device's own. Unwritten slots hold any bits.
    kv: Tensor
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    first: int = 0  # positions below this are hidden from all
    q_norm: Tensor | None = None  # RMS norm weights over each head, applied before rotation
    k_norm: Tensor | None = None
    eps: float = 0.0
    v_norm: Tensor | None = None
    scale: float | None = None  # on the product of a query and a key; positive. None is 1 / sqrt(head_dim)
    soft_cap: float = 0.0  # a scaled score s becomes soft_cap * tanh(s / soft_cap); 0 is off
    sinks: Tensor | None = None  # for each head, one more term of its softmax, which has no value
    stores: bool = True  # if not, `kv` is an earlier layer's, and this one has only queries

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads * self.stores) * self.head_dim


@dataclass(frozen=True)
class Convolution:
    """silu(the bias + each channel's weights times its last inputs)"""

    weights: Tensor  # [channels, taps], the oldest input's first
    bias: Tensor | None
    window: Tensor  # [rolling pages, channels * (taps - 1)]. Heads are outermost, in the device's own order within.


@dataclass(frozen=True)
class Recurrence:
    """One recurrent layer. A token's inputs are queries, keys, values, a step for each head, and any strengths.

    The first three are convolved. Then each head, with its key head's q and k, updates its matrix S:

        step = clamp(softplus(step + step_bias))
        S *= exp(-exp(log_rate) * step)
        S += outer(k, u)
        out = q S + skip * v

    u is step * v. With `delta_rule` it is sigmoid(strength) * (v - k S), k has length 1, and q 1 / sqrt(key_dim).
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool
    state: Tensor  # [rolling pages, heads * key_dim * value_dim], laid out as a window is
    keys: Convolution  # of the queries too
    values: Convolution
    log_rates: Tensor
    step_bias: Tensor
    step_range: tuple[float, float]
    skip: Tensor | None
    positions: Tensor  # [rows, 1]: how many tokens are in the row's slot
    drafts: Tensor | None  # [rows, drafts * inputs]: the inputs of the drafts after those

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


@dataclass(frozen=True)
class Latents:
    """One layer of latent attention: all heads have one key for each position, and its first numbers are its value."""

    kv: Tensor  # the keys, as `store_hidden` writes them
    scale: float  # on the product of a query and a key; positive
    first: int = 0  # positions below this are hidden from all
    # [tokens, k]: the positions that each token sees, rising. One with fewer than k to choose from has fewer.
    selection: Tensor | None = None


class Suffixes:
    """A drafter's memory of what the model was likely to say after each run of tokens, and how far to trust it.

    An entry is a 64-bit key, how often that was seen, and its likeliest tokens. Each of those is a word that holds
    the token's mean probability, out of CERTAIN, above its id. Each table keys runs of one length, in one scope.
    """

    TABLES = GUESSES = 8
    ENTRY_WORDS = 3 + GUESSES
    ID_BITS, CERTAIN = 20, 2047
    MOST_SEEN = 16  # from then on, the mean is a moving one
    LONGEST_RUN = 16
    # A row's own text gives its best match for each position modulo PLACES, among the last WINDOW.
    PLACES, LONGEST_MATCH, WINDOW = 64, 32, 1 << 16
    SHARPNESS = 1.4  # a mean over many contexts is flatter than the distribution in any one
    SIGNS, WIDEST_LEAD = 6, 4.0  # that a guess is right; one is its lead over the next best

    def __init__(self, new: Allocate, rows: int, slots: int) -> None:
        self.entries = new((self.TABLES * slots, self.ENTRY_WORDS), INT)
        self.scopes = new((rows, 4), INT)  # two 64-bit hashes; a row meets only the entries made under one of its own
        self.tables = new((self.TABLES, 2), INT)  # which of those, and the length of its runs
        self.entry_weights = new((self.TABLES, 1 + self.MOST_SEEN), INT)  # by how often it was seen
        self.match_weights = new((1 + self.LONGEST_MATCH,), INT)  # by length; the first is the weight of ignorance
        self.trust = new((2, self.SIGNS), REAL)  # of greedy rows and of the others: each sign's part in the log-odds
        self.floor = new((1,), REAL)  # the least chance at which a draft is made
