"""The router's copy of the served weights, which outlives every worker, and the parts of files that workers ask for."""

from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from disagg import wire
from disagg.routing.membership import Membership
from disagg.staging import StagedWeights
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import Staged, WeightStore

_MOST_AT_ONCE = 3


class WeightRelay:
    """Parts pass from whoever has the file to whoever asks. So a router that did not stage it fetches it too."""

    def __init__(
        self,
        store: WeightStore,
        membership: Membership,
        send: Callable[[str, wire.Message], object],
        timeout: float,
        in_use: Collection[str],
    ) -> None:
        """`in_use` has the adapters of the open requests, at any time."""
        self.store, self._in_use = store, in_use
        self._members, self._send, self._timeout = membership.members, send, timeout
        self._state = wire.State(0)
        self._held: dict[str, Staged] = {}
        self._downloads: dict[str, Download] = {}

    @property
    def staged(self) -> Staged | None:
        """The weights being served, if they are an update."""
        return self._held.get(self._state.weights.file or "")

    def keep(self, state: wire.State, now: float) -> None:
        """Hold the files that it names and those that requests use, and no other."""
        self._state, files = state, state.files.union(self._in_use)
        for file in self._held.keys() - files:
            self._held.pop(file).release()
        for file in files - self._held.keys():
            with suppress(OSError):
                if staged := self.store.open(file):
                    self._held[file] = staged
        lacking = files - self._held.keys()
        for file, download in list(self._downloads.items()):
            if file not in lacking or download.result:
                self._downloads.pop(file).close()
        for file in sorted(lacking, key=lambda file: file != state.staged_file):
            if file not in self._downloads and len(self._downloads) < _MOST_AT_ONCE and self._holder_of(file):
                self._downloads[file] = Download(
                    StagedWeights(file), self.store, self._ask, lambda *_: "", self._timeout
                )
        for download in self._downloads.values():
            download.advance(now)

    def receive(self, sender: str, message: wire.ReadWeights | wire.WeightBytes, now: float) -> None:
        match message:
            case wire.ReadWeights() if chunk := read_chunk(self.store, message):
                self._send(sender, chunk)
            case wire.ReadWeights():
                self._ask(replace(message, asker=sender))
            case wire.WeightBytes() if message.asker:
                if message.asker in self._members:
                    self._send(message.asker, message)
            case wire.WeightBytes() if download := self._downloads.get(message.file):
                download.receive(message)
                self.keep(self._state, now)

    def _ask(self, request: wire.ReadWeights) -> None:
        if holder := self._holder_of(request.file):
            self._send(holder, request)

    def _holder_of(self, file: str) -> str | None:
        is_loaded = file in self._state.adapters.values()
        for member in self._members.values():
            applied, prepared = member.applied, member.applied.prepared
            has_staged = prepared and prepared.file == file and not prepared.error
            if applied.weights.file == file or has_staged or (is_loaded and applied.serial == self._state.serial):
                return member.id
        return None
