"""The device memory that the models of one engine share: the batch, its rows and the pages."""

from copy import copy

from torch import Tensor

from engine.device.buffers import REAL, Batch, Rows, Samples, Spans, TokenPool
from engine.device.interface import Device
from engine.limits import Limits
from engine.parts.cache_layout import CacheLayout


class PageMemory:
    """A page is contiguous, with a piece for each part that stores anything, so it travels in one copy."""

    def __init__(self, pages: Tensor) -> None:
        self.pages = pages
        self.widths: list[int] = []
        self.sharers: list[int] = []  # for each piece, how many ranks hold a different run of it

    def take(self, width: int, sharers: int) -> Tensor:
        start = sum(self.widths)
        assert start + width <= self.pages.shape[1], "a model takes more of a page than it declared"
        self.widths.append(width)
        self.sharers.append(sharers)
        return self.pages[:, start : start + width]

    @property
    def whole_width(self) -> int:
        """Of a page that has every rank's runs."""
        others = sum(width * (sharers - 1) for width, sharers in zip(self.widths, self.sharers, strict=True))
        return self.pages.shape[1] + others


class Workspace:
    def __init__(self, device: Device, limits: Limits, layout: CacheLayout) -> None:
        self.device, self.limits, self.layout, size = device, limits, layout, limits.page_size
        rows = Rows(device.zeros, limits.rows, limits.row_length, size, rolls=limits.rolling_pages > 0)
        self.batch = Batch(device.zeros, rows, Spans(device.zeros, limits.spans), limits.pass_tokens, limits.outputs)
        # A windowed layer is attention like any other, over another block table.
        self.window_batch = copy(self.batch)
        self.window_batch.rows = copy(rows)
        self.window_batch.rows.pages = rows.rolling
        self.samples = Samples(device.zeros, limits.outputs)
        self.token_pool = TokenPool(device.zeros, limits.pooled_ranks, limits.step_tokens)
        self.kv = PageMemory(device.releasable("kv_cache", (limits.pages, size * layout.page_width), device.dtype))
        width, dtype = (layout.state, REAL) if layout.state else (size * layout.window_width, device.dtype)
        self.rolling = PageMemory(device.releasable("kv_cache", (limits.rolling_pages, width), dtype))

    def memory(self, rolling: bool) -> PageMemory:
        return self.rolling if rolling else self.kv

    def take_page_part(self, width: int) -> Tensor:
        """Room in every KV page for `width` numbers per token, which all ranks have."""
        return self.kv.take(width * self.limits.page_size, 1)

    def per_token(self, width: int) -> Tensor:
        return self.device.zeros((self.limits.pass_tokens, width), REAL)

    def per_output(self, width: int) -> Tensor:
        return self.device.zeros((self.limits.outputs, width), REAL)
