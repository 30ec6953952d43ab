"""The router's copy of the served weights, which outlives every worker, and the parts of files that workers ask for."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from disagg import wire
from disagg.routing.membership import Membership
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import Staged, WeightStore


class WeightRelay:
    """Parts pass from whoever has the file to whoever asks. So a router that did not stage it fetches it too."""

    def __init__(
        self, store: WeightStore, membership: Membership, send: Callable[[str, wire.Message], object], timeout: float
    ) -> None:
        self.store = store
        self._members, self._send, self._timeout = membership.members, send, timeout
        self._state = wire.State(0)
        self._held: dict[str, Staged] = {}
        self._downloads: dict[str, Download] = {}

    @property
    def staged(self) -> Staged | None:
        """The weights being served, if they are an update."""
        return self._held.get(self._state.weights.file or "")

    def keep(self, state: wire.State, now: float) -> None:
        """Hold the files that it names, and no other."""
        self._state, files = state, {file for file in (state.weights.file, state.staging) if file}
        files = {file for file in files if not wire.is_memory_check(file)}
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
        for file in lacking:
            if file not in self._downloads and self._holder_of(file):
                self._downloads[file] = Download(file, self.store, self._ask, lambda *_: "", self._timeout)
        for download in self._downloads.values():
            download.advance(now)

    def receive(self, sender: str, message: wire.ReadWeights | wire.WeightBytes, now: float) -> None:
        match message:
            case wire.ReadWeights() if chunk := read_chunk(self.store, message):
                self._send(sender, chunk)
            case wire.ReadWeights():
                self._ask(replace(message, asker=sender))
            case wire.WeightBytes() if message.asker:
                self._send(message.asker, message)
            case wire.WeightBytes() if download := self._downloads.get(message.file):
                download.receive(message)
                self.keep(self._state, now)

    def _ask(self, request: wire.ReadWeights) -> None:
        if holder := self._holder_of(request.file):
            self._send(holder, request)

    def _holder_of(self, file: str) -> str | None:
        for member in self._members.values():
            prepared = member.applied.prepared
            if member.applied.weights.file == file or (prepared and prepared.file == file and not prepared.error):
                return member.id
        return None
