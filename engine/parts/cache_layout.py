"""What a model keeps in KV pages, which grow with a sequence, and what in rolling pages, which do not."""

from dataclasses import dataclass

from engine.parts.spec import ModelSpec

STATE_BYTES = 4


@dataclass(frozen=True)
class CacheLayout:
    """Numbers that one rank stores. A rolling page holds either the windowed layers' KV, or one recurrent state."""

    page_width: int  # for each token of a KV page
    window: int = 0  # the longest of the windowed layers'
    window_width: int = 0  # for each token of a rolling page
    state: int = 0  # in a rolling page, in float32
    row_numbers: int = 0  # for each draft of each row, in float32

    def rolling_bytes(self, page_size: int, number_bytes: int) -> int:
        return self.window_width * page_size * number_bytes + self.state * STATE_BYTES


def cache_layout(config: ModelSpec, ranks: int = 1, drafter_width: int = 0) -> CacheLayout:
    """For each of so many tensor-parallel ranks. It follows from the models alone, so all workers agree on it."""
    caches, width = [part.cache for part in config.parts], config.rank_page_width(ranks) + drafter_width
    if state := sum(each.state // ranks + each.whole_state for each in caches):
        return CacheLayout(width, state=state, row_numbers=sum(each.row_numbers for each in caches) // ranks)
    windowed = [each for each in caches if 0 < each.window < config.max_positions]
    rolling = sum(each.stored // each.sharers(ranks) for each in windowed)
    return CacheLayout(width - rolling, max((each.window for each in windowed), default=0), rolling)
