"""Sampling masks and routed experts are large, and kept until their reply is sent, so the router counts their bytes."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from disagg.routing.record import Record
from engine.request import Finish, RequestOutput

_ADVICE = "ask for a smaller top_k or top_p, or fewer tokens"
_EXPERTS_ADVICE = "ask for a later routed_experts_start_len, or fewer tokens"


class MaskBudget:
    def __init__(self, most_each: int, most_in_all: int) -> None:
        self._most_each, self._most_in_all = most_each, most_in_all
        self._spent: Counter[Record] = Counter()
        self._total = 0

    def spend(self, record: Record, output: RequestOutput) -> RequestOutput:
        """The output itself, or else its tokens before the one that passes the request's own budget, and a refusal."""
        if not self._take(record, len(output.experts)):
            refusal = self._refusal("routed experts", _EXPERTS_ADVICE, "return_routed_experts")
            return replace(output, tokens=[], experts=b"", finish=refusal)
        for index, token in enumerate(output.tokens):
            if not self._take(record, len(token.mask) + len(token.mask_logprobs)):
                refusal = self._refusal("masks", _ADVICE, "return_sampling_mask")
                return replace(output, tokens=output.tokens[:index], finish=refusal)
        return output

    def evictions(self) -> Iterator[tuple[Record, Finish]]:
        """The open requests to end, largest first, while all together have too much."""
        while self._total > self._most_in_all and (running := [each for each in self._spent if not each.finish]):
            largest = max(running, key=self._spent.__getitem__)
            self.release(largest)
            why = f"open requests have over {self._most_in_all} bytes of masks and experts (--max-total-mask-bytes)"
            advice = _ADVICE if largest.request.params.mask else _EXPERTS_ADVICE
            yield largest, Finish("error", f"{why}, and this one had the most; {advice}")

    def release(self, record: Record) -> None:
        self._total -= self._spent.pop(record, 0)

    def _take(self, record: Record, size: int) -> bool:
        if fits := self._spent[record] + size <= self._most_each:
            self._spent[record] += size
            self._total += size
        return fits

    def _refusal(self, what: str, advice: str, field: str) -> Finish:
        why = f"the {what} passed the budget of {self._most_each} bytes (--max-mask-bytes); {advice}"
        return Finish("refused", why, field)
