"""Sampling masks are kept until their reply is sent, and can be a vocabulary wide, so the router counts their bytes."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from disagg.routing.record import Record
from engine.request import Finish, RequestOutput

_ADVICE = "ask for a smaller top_k or top_p, or fewer tokens"


class MaskBudget:
    def __init__(self, most_each: int, most_in_all: int) -> None:
        self._most_each, self._most_in_all = most_each, most_in_all
        self._spent: Counter[Record] = Counter()
        self._total = 0

    def spend(self, record: Record, output: RequestOutput) -> RequestOutput:
        """The output itself, or else its tokens before the one that passes the request's own budget, and a refusal."""
        for index, token in enumerate(output.tokens):
            size = len(token.mask) + len(token.mask_logprobs)
            if self._spent[record] + size > self._most_each:
                why = f"the masks passed the budget of {self._most_each} bytes (--max-mask-bytes); {_ADVICE}"
                refusal = Finish("refused", why, "return_sampling_mask")
                return replace(output, tokens=output.tokens[:index], finish=refusal)
            self._spent[record] += size
            self._total += size
        return output

    def evictions(self) -> Iterator[tuple[Record, Finish]]:
        """The open requests to end, largest first, while all together have too much."""
        while self._total > self._most_in_all and (running := [each for each in self._spent if not each.finish]):
            largest = max(running, key=self._spent.__getitem__)
            self.release(largest)
            why = f"open requests have over {self._most_in_all} bytes of masks (--max-total-mask-bytes)"
            yield largest, Finish("error", f"{why}, and this one had the most; {_ADVICE}")

    def release(self, record: Record) -> None:
        self._total -= self._spent.pop(record, 0)
