"""The router's copy of the served weights, which outlives every worker, and the parts of files that workers ask for."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from disagg import wire
from disagg.routing.membership import Membership
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import Staged, WeightStore


class WeightRelay:
    """Parts pass from whoever has the file to whoever asks. So a router that adopted weights fetches them too."""

    def __init__(
        self, store: WeightStore, membership: Membership, send: Callable[[str, wire.Message], object], timeout: float
    ) -> None:
        self.store = store
        self.staged: Staged | None = None  # the weights being served, if they are an update
        self._members, self._send, self._timeout = membership.members, send, timeout
        self._download: Download | None = None

    def keep(self, file: str | None, now: float) -> None:
        """Hold this file and no other."""
        if self.staged and self.staged.id != file:
            self.staged.release()
            self.staged = None
        if file and not self.staged:
            with suppress(OSError):
                self.staged = self.store.open(file)
        if self._download and (self.staged or self._download.file != file or self._download.result):
            self._download.close()
            self._download = None
        elif file and not self.staged:
            self._download = self._download or Download(file, self.store, self._ask, lambda *_: "", self._timeout)
            self._download.advance(now)

    def receive(self, sender: str, message: wire.ReadWeights | wire.WeightBytes, now: float) -> None:
        match message:
            case wire.ReadWeights() if chunk := read_chunk(self.store, message):
                self._send(sender, chunk)
            case wire.ReadWeights():
                self._ask(replace(message, asker=sender))
            case wire.WeightBytes() if message.asker:
                self._send(message.asker, message)
            case wire.WeightBytes() if self._download:
                self._download.receive(message)
                self.keep(self._download.file, now)

    def _ask(self, request: wire.ReadWeights) -> None:
        if holder := next((each for each in self._members.values() if each.applied.weights.file == request.file), None):
            self._send(holder.id, request)
