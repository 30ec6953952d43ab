"""Keeps the responses in etcd within their bound, so that they never fill the quota that the control state needs.

Each router sweeps once it has written a small part of the bound, and writes little more until it has.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from disagg.etcd import Entry, Etcd, EtcdError
from server.store.interface import Stored, Turn
from server.store.layout import SHARDS, Note, Place
from server.store.ledger import Ledger

MOST_ETCD_BYTES = 1 << 30  #: Bytes in use in etcd, past which no response is stored. Its default quota is twice that.

_SWEEPS_PER_LIMIT = 32
_DELETIONS = 60  # in a transaction, which may have 128 operations
_REST = 4  # times as long as a sweep took, before the next that is only for deletions
_WAIT_SECONDS = 20

_decode_note = msgspec.json.Decoder(Note).decode


class Sweeper:
    def __init__(self, etcd: Etcd, limit: int) -> None:
        self._etcd, self._limit, self._step = etcd, limit, limit // _SWEEPS_PER_LIMIT
        self._unswept = self._step  # so that a router which never lives long still sweeps
        self._is_full = self._is_due = False
        self._is_pressing, self._lock = asyncio.Event(), asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    async def make_room(self, size: int) -> None:
        """Before writing so much. Raises EtcdError."""
        if self._must_wait:
            try:
                async with asyncio.timeout(_WAIT_SECONDS), self._lock:
                    while self._must_wait:
                        await self._sweep()
                        if self._is_full:
                            raise EtcdError(f"{self._etcd.address} has more than {MOST_ETCD_BYTES} bytes in use")
            except TimeoutError:
                raise EtcdError(f"{self._etcd.address} is too slow in making room") from None
        self._unswept += size
        if self._unswept > self._step and not self._lock.locked():
            self._is_pressing.set()  # or writers would soon have to wait for a sweep of their own
            self.sweep_soon()

    async def release(self, place: Place) -> None:
        """Its response is deleted, so its turn goes too, unless another goes on from that. Most need no sweep."""
        etcd, key = self._etcd, place.index("turn")
        reading = etcd.reading(key)
        never_touched = reading["request_range"] | {"target": "VERSION", "result": "EQUAL", "version": "1"}
        with suppress(EtcdError, ValueError):
            outcome = await etcd.transact(
                [never_touched], [reading, *map(etcd.deleting, (place.index(), place.data()))]
            )
            if outcome.succeeded and not _decode_note(outcome.entries[key].value).before:
                return
        self.sweep_soon()

    def sweep_soon(self) -> None:
        self._is_due = True
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._sweep_while_due())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    @property
    def _must_wait(self) -> bool:
        return self._is_full or self._unswept > 2 * self._step

    async def _sweep_while_due(self) -> None:
        while self._is_due:
            began = time.monotonic()
            with suppress(EtcdError):  # a write will meet it too, and say so
                async with self._lock:
                    await self._sweep()
            self._is_pressing.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_REST * (time.monotonic() - began)):
                    await self._is_pressing.wait()

    async def _sweep(self) -> None:
        etcd, unswept, self._is_due = self._etcd, self._unswept, False
        scans = [await etcd.transact([], [etcd.reading(shard)]) for shard in SHARDS]
        index, began = {key: entry for scan in scans for key, entry in scan.entries.items()}, scans[0].revision
        doomed = await asyncio.to_thread(_doomed, index, began, self._limit)
        for at in range(0, len(doomed), _DELETIONS):
            batch = doomed[at : at + _DELETIONS]
            # A turn is touched when another goes on from it, which the scan may have missed.
            untouched = [etcd.has_revision(place.index("turn"), began + 1) | {"result": "LESS"} for place, _ in batch]
            keys = [key for place, part in batch for key in (place.index(part), place.data(part))]
            if not (await etcd.transact(untouched, list(map(etcd.deleting, keys)))).succeeded:
                self.sweep_soon()
                return
        await etcd.trim_history(2 * self._limit, kept_revisions=0)  # until then, etcd keeps what was deleted
        self._is_full = await etcd.bytes_in_use() > MOST_ETCD_BYTES
        self._unswept -= unswept


def _doomed(index: Mapping[str, Entry], began: int, limit: int) -> list[tuple[Place, str]]:
    """What to delete: a place's response, or all of it. A turn comes after those that go on from it.

    What was touched after the scan began is left for the next.
    """
    notes: dict[str, dict[Place, Note]] = {"turn": {}, "response": {}}
    for key, entry in sorted(index.items(), key=lambda pair: pair[1].revision):
        with suppress(ValueError, KeyError, RecursionError):  # it is not ours to judge
            *_, owner, id, name = key.split("/")
            notes[name][Place(owner, id)] = _decode_note(entry.value)
    turns = {place: Turn(place.id, None, [], [], note.size) for place, note in notes["turn"].items()}
    ledger, responses = Ledger(limit), notes["response"]
    for place, turn in turns.items():
        turn.before = turns.get(place.other(notes["turn"][place].before))
    for place, turn in turns.items():
        if place in responses:
            ledger.add(place.owner.encode(), Stored(b"", turn, responses[place].size))
    ledger.trim()
    unheld = {turn: place for place, turn in turns.items() if not turn.holders}
    fresh = {turn for place, turn in turns.items() if index[place.index("turn")].revision > began}
    followers = Counter(turn.before for turn in unheld)
    leaves = [turn for turn in unheld if not followers[turn] and turn not in fresh]
    for turn in leaves:  # it grows
        followers[turn.before] -= 1
        if turn.before in unheld and not followers[turn.before] and turn.before not in fresh:
            leaves.append(turn.before)
    held = (place for place, turn in turns.items() if place in responses and turn.holders and turn not in fresh)
    evicted = [(place, "response") for place in held if not ledger.get(place.owner.encode(), place.id)]
    return evicted + [(unheld[turn], "") for turn in leaves]
