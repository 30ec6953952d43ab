"""Keeps open on a rank the LoRA adapters that the state names, and any that its requests use. No I/O and no clock.

A request may outlive its adapter's name, and then come to a rank that has let the adapter go. It is fetched again.
"""

from collections.abc import Callable, Collection

from disagg import wire
from disagg.staging import StagedAdapter, StagedWeights
from disagg.workers.reconciler import Download, StartDownload
from engine.errors import LaunchError

_MOST_AT_ONCE = 2  # each has chunks on their way, and then a thread


class AdapterShelf:
    def __init__(self, download: StartDownload, close: Callable[[str], object]) -> None:
        """A download ends by opening its adapter, and `close` undoes that."""
        self.verdict: wire.Prepared | None = None  # on the staged adapter
        self._download, self._close = download, close
        self._state = wire.State(serial=0)
        self._named: set[str] = set()  # by the state
        self._coming: dict[str, Download] = {}
        self._open: dict[str, Download] = {}  # each holds its file, for ranks and routers that lack it

    @property
    def is_preparing(self) -> bool:
        return bool(self._coming)

    def has_those_of(self, state: wire.State) -> bool:
        return all(id in self._open for id in state.adapters.values())

    def receive(self, chunk: wire.WeightBytes) -> None:
        if download := self._coming.get(chunk.file):
            download.receive(chunk)

    def advance(self, state: wire.State, in_use: Collection[str], now: float) -> dict[str, str]:
        """Gives those `in_use` that it cannot get, and why. Raises LaunchError if the fleet serves such a one."""
        if state is not self._state:
            self.verdict = self.verdict if state.ticket == self._state.ticket else None
            self._state, self._named = state, set(state.adapters.values())
        staged = state.staged_file if isinstance(state.staging, StagedAdapter) else None
        if not (self._named or staged or in_use or self._open or self._coming):
            return {}
        needed = self._named.union(in_use, [staged] if staged and not (self.verdict and self.verdict.error) else ())
        failures = {id: why for id, why in self._finish(now).items() if id in needed}
        for id in sorted(self._open.keys() - needed):
            self._close(id)
            self._open.pop(id).close()
        if lacking := needed.difference(self._open, self._coming, failures):
            room = max(0, _MOST_AT_ONCE - len(needed.intersection(self._coming)))
            for id in sorted(lacking, key=lambda id: (id not in in_use, id))[:room]:
                self._coming[id] = self._download(StagedWeights(id))
        if staged and state.ticket and not self.verdict and (staged in self._open or staged in failures):
            error = failures.get(staged, "")
            self.verdict = wire.Prepared(state.ticket, "" if error else staged, error)
        for name, id in state.adapters.items() if failures else ():
            if id in failures:
                advice = f"unload it, or, {wire.HOW_TO_START_AFRESH}"
                raise LaunchError(f"cannot load the adapter {name!r}: {failures[id]}; {advice}")
        return {id: why for id, why in failures.items() if id in in_use}

    def close(self) -> None:
        for download in (*self._coming.values(), *self._open.values()):
            download.close()

    def _finish(self, now: float) -> dict[str, str]:
        """Even one that is no longer needed runs to its end, since its thread may yet open it."""
        failures = {}
        for id, download in list(self._coming.items()):
            download.advance(now)
            if not (result := download.result):
                continue
            del self._coming[id]
            if not result.error and result.digest == id:
                self._open[id] = download
                continue
            failures[id] = result.error or "its file is damaged"
            if not result.error and result.digest not in self._open:
                self._close(result.digest)
            download.close()
        return failures
