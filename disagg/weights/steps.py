"""Where one of a trainer's steps ends if it does not say, and how long to wait for it. No I/O and no clock."""

from collections.abc import Collection, Hashable, Set


class Step:
    """The buckets that have been announced for one update."""

    def __init__(self, required: Set[str], previous: "Step | None" = None, optional: Set[str] = frozenset()) -> None:
        """`previous` is the step that is being served. A whole step need not have the `optional` tensors."""
        self.has_failed = False
        self._required, self._known = required, required | optional
        self._names: set[str] = set()
        self._first: set[str] | None = None  # the first bucket's
        self._version: str | None = None
        self._senders: dict[str, Hashable] = {}  # of each tensor, in the order that they came
        self._usual = previous._sequences() if previous else {}

    @property
    def is_blank(self) -> bool:
        """It has had only tensors that change nothing, such as a tied head after the last step was whole."""
        return not self._names and not self.has_failed

    @property
    def falls_short(self) -> bool:
        """It has gone just as the previous step went, and that one had more."""
        sent = self._sequences()
        is_start = all(self._usual.get(sender, [])[: len(names)] == names for sender, names in sent.items())
        return bool(sent) and is_start and sent != self._usual

    def add(self, names: Collection[str], version: str | None, sender: Hashable = None) -> None:
        if self.is_blank:
            self._first = set(names) & self._known
        self._names |= set(names) & self._known
        self._version = version or self._version
        if not self._senders.keys().isdisjoint(names):  # the trainer has started over
            self._senders = {}
        self._senders |= {name: sender for name in names if name in self._known}

    def ends_before(self, names: Collection[str], version: str | None) -> bool:
        """Whether this bucket belongs to the next step."""
        if self._required <= set(names) or (version and self._version and version != self._version):
            return True
        # After a failure, a tensor that comes again may be a retry from the middle of the step.
        return not ((self._first or set()) if self.has_failed else self._names).isdisjoint(names)

    def _sequences(self) -> dict[Hashable, list[str]]:
        """Senders may take turns differently at each step, but each keeps its own order."""
        sequences: dict[Hashable, list[str]] = {}
        for name, sender in self._senders.items():
            sequences.setdefault(sender, []).append(name)
        return sequences


class Silence:
    """How long it is since a trainer or an operator made progress. A call that is under way has its own deadline."""

    def __init__(self, bucket_timeout: float, trainer_timeout: float, now: float) -> None:
        self._bucket_timeout, self._trainer_timeout = bucket_timeout, trainer_timeout
        self._calls, self._since = 0, now

    def call_begins(self) -> None:
        self._calls += 1

    def call_ends(self, now: float) -> None:
        self._calls, self._since = self._calls - 1, now

    def restart(self, now: float) -> None:
        """Another router has heard something."""
        self._since = now

    def ends_step(self, now: float) -> bool:
        return not self._calls and now - self._since > self._bucket_timeout

    def ends_hold(self, now: float) -> bool:
        """A hold is a pause or a begun update."""
        return not self._calls and now - self._since > self._trainer_timeout
