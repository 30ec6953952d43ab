"""The sizes of one engine. `budget` has the rules that choose them."""

from dataclasses import dataclass

GIB = 1 << 30
GPU_DEFAULTS = {"mem_fraction_static": 0.9, "chunked_prefill_size": 2048}
MOST_ADAPTER_BYTES = 4 << 30  #: An adapter's slot on one rank, within which a place must fit in an int32
MOST_DRAFT_LAG = 64  # positions of all rows; from about there a pass costs its arithmetic, and waiting saves nothing


@dataclass(frozen=True)
class Limits:
    context_length: int
    pages: int
    page_size: int
    rows: int
    step_tokens: int
    drafts: int = 0  # the most that a drafter proposes for a row; 0 without a drafter
    pooled_ranks: int = 1  # how many ranks' tokens go through the MLP together
    pooled_rank: int = 0
    rolling_pages: int = 0
    window: int = 0  # the positions that rolling pages must reach back, unless they hold recurrent state
    adapters: int = 0  # the most in one plan
    adapter_rank: int = 0
    adapter_bytes: int = 0  # of each slot; a rank has `adapters` of them for each of `pooled_ranks`
    reserves_adapters: bool = False  # their memory and graphs are made at launch

    @property
    def recurrent(self) -> bool:
        return self.rolling_pages > 0 and not self.window

    @property
    def margin(self) -> int:
        """The last tokens of a prompt or a reply that the next turn may write differently, at no cost in reuse."""
        return self.page_size // 2

    @property
    def rolling_per_row(self) -> int:
        """The most that a decoding row holds: a window, or a slot and a snapshot, and what its steps write."""
        ahead = self.pages_for(self.margin + self.slack + 2)
        if not self.window:
            return 2 + ahead
        return min(self.pages_for(self.window - 1) + 1 + ahead, self.pages_for(self.row_length))

    @property
    def chunk_pages(self) -> int:
        """For the chunk in flight and the next."""
        return 2 * self.pages_for(self.step_tokens)

    @property
    def slack(self) -> int:
        """Positions past a request's end that drafts may touch: the step in flight, the next, and its drafts."""
        return 3 * (self.drafts + 1) if self.drafts else 0

    @property
    def row_length(self) -> int:
        return self.context_length + self.slack

    @property
    def spans(self) -> int:
        return min(self.rows, self.step_tokens)

    @property
    def outputs(self) -> int:
        """Rows of logits in a step. Scoring a prompt is worth a batch even where few requests run."""
        return min(self.step_tokens, max(self.rows * (self.drafts + 1), 64))

    @property
    def pass_tokens(self) -> int:
        """A drafter's pass also covers its lag, and the tokens just sampled and drafted."""
        return self.step_tokens + (MOST_DRAFT_LAG + self.spans * (self.drafts + 1) if self.drafts else 0)

    def pages_for(self, positions: int) -> int:
        return -(-positions // self.page_size)
