"""Which prefill rank a decode rank asks for each transfer. No I/O and no clock."""

from collections import Counter
from collections.abc import Mapping

from disagg.recent import Recent

MOST_REMEMBERED_PROMPTS = 1 << 16
_LENT_PER_COMPUTED = 8  # pages that take about as long to lend as one does to compute
_MEMORY = 0.95  # how much of the estimate of reuse each transfer leaves


class PrefillChoice:
    """The fleet's backlogs are up to a heartbeat old, and every decode rank sees the same ones. If each took the least,
    all would herd there. So a transfer looks at only three ranks. Two follow from the name of a page well into its
    prompt, so that transfers meet if they share much, and not for a system prompt. The third follows from its last.

    The first is its home, or for a conversation the rank of its last turn. It leaves home only if the wait there
    outweighs what the cache may save.
    """

    def __init__(self) -> None:
        self.own: Counter[str] = Counter()  # pages that this rank awaits from each
        self._others: dict[str, int] = {}
        self._served_by = Recent[bytes, str](MOST_REMEMBERED_PROMPTS)  # by the name of a transfer's last page
        self._reuse = 0.5  # the part of recent transfers that their prefill ranks had cached

    def hear(self, backlogs: Mapping[str, int]) -> None:
        """In pages, this rank's own included."""
        self._others = {endpoint: max(0, pages - self.own[endpoint]) for endpoint, pages in backlogs.items()}

    def choose(self, usable: list[str], names: list[bytes], first: int) -> str:
        """For the pages of these names from `first` on."""
        if len(usable) == 1:
            return usable[0]
        landmark = names[max(first, 1 << len(names).bit_length() >> 2)]  # a quarter to half of the way
        rest, keys = usable[:], (landmark[:8], landmark[8:], names[-1][4:])
        candidates = [rest.pop(int.from_bytes(key) % len(rest)) for key in keys[: len(rest)]]
        saved = {candidates[0]: self._reuse * (len(names) - first)}
        turn = next((index for index in reversed(range(first)) if names[index] in self._served_by), None)
        if turn is not None and (last := self._served_by[names[turn]]) in usable:
            candidates.insert(0, last)
            saved = {last: (turn + 1) / _LENT_PER_COMPUTED}
        chosen = min(candidates, key=lambda each: self._others.get(each, 0) + self.own[each] - saved.get(each, 0))
        self._served_by.note(names[-1:], chosen)
        return chosen

    def count(self, endpoint: str, pages: int) -> None:
        """This rank awaits so many more from there, or fewer."""
        self.own[endpoint] += pages
        if not self.own[endpoint]:
            del self.own[endpoint]

    def learn(self, computed: float) -> None:
        """A transfer is complete, and its prefill rank had to compute this part of it."""
        self._reuse = _MEMORY * self._reuse + (1 - _MEMORY) * max(0.0, 1 - computed)
