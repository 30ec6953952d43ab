"""Responses in etcd, where every router finds them. Each turn is written once, and names the one before."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import msgspec

from disagg.etcd import Entry, Etcd, EtcdError
from server.limits import MAX_STORED_BYTES
from server.store.interface import MOST_AT_ONCE, Stored, StoreError, Turn
from server.store.layout import (
    FIRST_PIECE_BYTES,
    PIECE_BYTES,
    PIECES_AT_ONCE,
    RESPONSES_VERSION,
    Input,
    Note,
    Place,
    joined,
    pieces_of,
)
from server.store.sweeper import Sweeper

T = TypeVar("T")

log = logging.getLogger(__name__)

_BYTES_PER_NOTE = 4096  # far more than one takes, which keeps the index short enough to read whole
_LARGEST_PART = 8  # one response may take this part of the limit
_INLINE_BYTES = 1 << 15
_PROBE_SECONDS = 0.5  # in which a write succeeds if etcd is back


class EtcdResponses:
    def __init__(self, etcd: Etcd, limit: int = MAX_STORED_BYTES) -> None:
        self._etcd, self._limit, self._sweeper = etcd, limit, Sweeper(etcd, limit)
        self._failure = ""  # of the latest write
        self._writes = 0

    async def put(self, caller: bytes, stored: Stored) -> None:
        if self._failure and self._writes:  # while etcd is down, only one reply at a time waits long to find that out
            await asyncio.sleep(_PROBE_SECONDS)
            if self._failure:
                raise StoreError(self._failure)
        place, turn = Place.of(caller, stored.turn.id), stored.turn
        assert place
        self._writes += 1
        try:
            if not await self._write(place, stored) and turn.before:  # that has gone since the request read it
                whole = Turn(turn.id, None, turn.before.conversation() + turn.input, turn.output)
                await self._write(place, Stored(stored.response, whole))
        except EtcdError as error:
            if not self._failure:
                log.warning("responses are not being stored: %s", error)
            self._failure = str(error)
            raise StoreError(self._failure) from None
        else:
            self._failure = ""
        finally:
            self._writes -= 1

    async def response(self, caller: bytes, id: str) -> bytes | None:
        if not (place := Place.of(caller, id)):
            return None
        entries = await self._read_parts([place], ["response"])
        return await _unpacked(entries, partial(joined, entries, place, "response", bytes))

    async def turn(self, caller: bytes, id: str) -> Turn | None:
        if not (place := Place.of(caller, id)):
            return None
        line: dict[str, Turn] = {}
        ids = [id]
        while ids:
            places = list(map(place.other, ids))
            entries = await self._read_parts(places, ["input", "output"], place.index("response"))
            found = await _unpacked(entries, partial(_turns, entries, places))
            if place.index("response") not in entries or not found or found[0][0].id in line:
                return None
            line |= {turn.id: turn for turn, _ in found}
            ids = found[-1][1]
        for later, earlier in itertools.pairwise(line.values()):
            later.before = earlier
        return line[id]

    async def outputs(self, caller: bytes, ids: list[str]) -> dict[str, list[bytes]]:
        if not (places := [place for id in ids if (place := Place.of(caller, id))]):
            return {}
        entries = await self._read_parts(places, ["output"], *(place.index("response") for place in places))
        kept = [place for place in places if place.index("response") in entries]
        found = await _unpacked(entries, lambda: [joined(entries, place, "output", list[bytes]) for place in kept])
        return {place.id: output for place, output in zip(kept, found, strict=True) if output is not None}

    async def delete(self, caller: bytes, id: str) -> bool:
        if not (place := Place.of(caller, id)):
            return False
        etcd, keys = self._etcd, (place.index("response"), place.data("response"))
        with _as_store_error():
            outcome = await etcd.transact([_exists(etcd, keys[0])], list(map(etcd.deleting, keys)))
        if was_there := outcome.succeeded or outcome.was_repeated:
            await self._sweeper.release(place)
        return was_there

    async def close(self) -> None:
        await self._sweeper.close()
        await self._etcd.close()

    async def _read_parts(self, places: list[Place], parts: list[str], *other_keys: str) -> dict[str, Entry]:
        wanted = list(itertools.product(places, parts))
        entries = await self._read(*(place.piece(part, 0) for place, part in wanted), *other_keys)
        for place, part in wanted:
            last = 0
            while (entry := entries.get(place.piece(part, last))) and len(entry.value) >= FIRST_PIECE_BYTES:
                entries |= await self._read(*(place.piece(part, last + 1 + at) for at in range(PIECES_AT_ONCE)))
                last += PIECES_AT_ONCE
        return entries

    async def _read(self, *keys: str) -> dict[str, Entry]:
        with _as_store_error():
            return (await self._etcd.transact([], list(map(self._etcd.reading, keys)))).entries

    async def _write(self, place: Place, stored: Stored) -> bool:
        """False if the turn before it is not there. The index goes first, so that a sweep finds whatever is written."""
        etcd, before = self._etcd, stored.turn.before
        size, batches = await _offloaded(stored.size + stored.turn.size, partial(_batches, place, stored))
        if size > self._limit // _LARGEST_PART:
            raise StoreError(f"it takes {size} bytes, and the limit is {self._limit // _LARGEST_PART}")
        await self._sweeper.make_room(size)
        first, *rest = ([etcd.putting(*pair) for pair in batch.items()] for batch in batches)
        conditions = []
        if before:  # the touch marks it as used, and fails any sweep that has not seen this turn
            conditions = [_exists(etcd, key := place.other(before.id).index("turn"))]
            first.append({"request_put": etcd.putting(key, b"")["request_put"] | {"ignore_value": True}})
        if not (await etcd.transact(conditions, first)).succeeded:
            return False
        for puts in rest:
            if not (await etcd.transact([_exists(etcd, place.index("response"))], puts)).succeeded:
                raise StoreError("it gave way to newer ones while it was being written")
        return True


def _batches(place: Place, stored: Stored) -> tuple[int, list[dict[str, bytes]]]:
    """The size that it counts for, and the keys to put in each transaction."""
    turn, earlier = stored.turn, [each.id for each in stored.turn.line()[1 : MOST_AT_ONCE + 1]]
    parts = {
        "turn": pieces_of(place, "input", Input(earlier, turn.input)) | pieces_of(place, "output", turn.output),
        "response": pieces_of(place, "response", stored.response),
    }
    sizes = {name: _BYTES_PER_NOTE + sum(map(len, pieces.values())) for name, pieces in parts.items()}
    notes = {name: Note(RESPONSES_VERSION, size, earlier[0] if earlier else "") for name, size in sizes.items()}
    batches = [{place.index(name): msgspec.json.encode(note) for name, note in notes.items()}]
    for key, piece in (parts["turn"] | parts["response"]).items():
        if sum(map(len, batches[-1].values())) >= PIECE_BYTES:
            batches.append({})
        batches[-1][key] = piece
    return sum(sizes.values()), batches


def _turns(entries: Mapping[str, Entry], places: list[Place]) -> list[tuple[Turn, list[str]]]:
    """Each with the ids of those before it. They end early at one that was written again, with all before it inside."""
    found: list[tuple[Turn, list[str]]] = []
    for place in places:
        if found and found[-1][1][:1] != [place.id]:
            break
        input, output = joined(entries, place, "input", Input), joined(entries, place, "output", list[bytes])
        if input is None or output is None:
            return []
        found.append((Turn(place.id, None, input.items, output), input.earlier))
    return found


def _exists(etcd: Etcd, key: str) -> dict[str, object]:
    return etcd.has_revision(key, 0) | {"result": "GREATER"}


async def _unpacked(entries: Mapping[str, Entry], work: Callable[[], T]) -> T:
    return await _offloaded(4 * sum(len(entry.value) for entry in entries.values()), work)  # as text shrinks


async def _offloaded(size: int, work: Callable[[], T]) -> T:
    return work() if size < _INLINE_BYTES else await asyncio.to_thread(work)


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except EtcdError as error:
        raise StoreError(str(error)) from None
