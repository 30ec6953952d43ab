"""The device memory that the models of one engine share: the batch, its rows and the KV pages."""

from torch import Tensor

from engine.device.buffers import REAL, Batch, Rows, Samples, Spans, TokenPool
from engine.device.interface import Device
from engine.limits import Limits


class Workspace:
    def __init__(self, device: Device, limits: Limits, page_width: int) -> None:
        """`page_width` is how many numbers all the models together store for each token."""
        self.device, self.limits = device, limits
        rows = Rows(device.zeros, limits.rows, limits.row_length, limits.page_size)
        self.batch = Batch(device.zeros, rows, Spans(device.zeros, limits.spans), limits.pass_tokens, limits.outputs)
        self.samples = Samples(device.zeros, limits.outputs)
        self.token_pool = TokenPool(device.zeros, limits.pooled_ranks, limits.step_tokens)
        # A page is contiguous, the drafter's part included, so it travels in one copy.
        self.pages = device.zeros((limits.pages, limits.page_size * page_width), device.dtype)
        self._taken = 0

    def take_page_part(self, width: int) -> Tensor:
        """Room in every page for `width` numbers per token."""
        start, self._taken = self._taken, self._taken + width * self.limits.page_size
        assert self._taken <= self.pages.shape[1], "a model takes more of a page than it declared"
        return self.pages[:, start : self._taken]

    def per_token(self, width: int) -> Tensor:
        return self.device.zeros((self.limits.pass_tokens, width), REAL)

    def matrix_input(self, width: int, ranks: int = 1) -> Tensor:
        """For each token of so many ranks, numbers that only a matrix reads."""
        return self.device.zeros((ranks * self.limits.pass_tokens, width), self.device.input_dtype)

    def per_output(self, width: int) -> Tensor:
        return self.device.zeros((self.limits.outputs, width), REAL)
