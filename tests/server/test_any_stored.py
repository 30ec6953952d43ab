"""What a router makes of any bytes under the keys of stored responses. No etcd is needed."""

import zlib
from collections import Counter

import msgspec
import pytest

from disagg.etcd import Entry
from server.store import layout
from server.store.interface import StoreError
from server.store.layout import FIRST_PIECE_BYTES, Input, Note, Place, joined, pieces_of
from server.store.sweeper import _doomed
from tests.mutations import damaged, rounds
from tests.server.work import bytes_taken

PLACE = Place("owner", "resp_0")
NOISE = [b"\0", b"\1", b"\xff", b"\x91" * 2000, b"\xdd\xff\xff\xff\xff", b"\xa1\xff", b'"', b"-", b"9" * 30]


def read(pieces):
    return joined({key: Entry(piece, 1) for key, piece in pieces.items()}, PLACE, "input", Input)


def holding(data):
    return {PLACE.piece("input", 0): b"\1" + zlib.compress(data)}


def test_a_damaged_part_is_never_taken_for_another():
    seen = Counter()
    for rng in rounds(200):
        value = Input(["resp_1"], [rng.randbytes(rng.choice([0, 9, 9, FIRST_PIECE_BYTES])) for _ in range(2)])
        pieces = pieces_of(PLACE, "input", value)
        assert read(pieces) == value
        key = rng.choice(list(pieces))
        pieces[key] = rng.choice([damaged(rng, pieces[key], NOISE), pieces[key][: rng.randrange(99)]])
        rewritten = holding(damaged(rng, msgspec.msgpack.encode(Input(["resp_1"], [b"a"])), NOISE))
        for each in pieces, rewritten:
            try:
                found = read(each)
                assert found in (value, None) or each is rewritten
                seen["missing"] += found is None
            except StoreError:
                seen["refused"] += 1
    assert min(seen.values()) > 40, seen


def test_a_part_cannot_unpack_to_more_than_the_store_holds(monkeypatch):
    monkeypatch.setattr(layout, "MAX_STORED_BYTES", 1 << 16)
    pieces = holding(msgspec.msgpack.encode(Input([], [bytes(1 << 22)])))

    def refuse():
        with pytest.raises(StoreError, match="is damaged"):
            read(pieces)

    assert bytes_taken(refuse) < 1 << 20


def test_a_sweep_of_any_index_keeps_the_bound_and_whole_conversations():
    swept = 0
    for rng in rounds(100):
        places = [Place(rng.choice("ab"), f"resp_{at}") for at in range(20)]
        befores, index, is_damaged = {}, {}, rng.random() < 0.4
        for at, place in enumerate(places):
            earlier = [each for each in places[: None if is_damaged else at] if each.owner == place.owner]
            befores[place] = before = rng.choice([None, None, *earlier[-3:]])
            for name in ["turn", "response"][: rng.choice([1, 2, 2, 2])]:
                note = msgspec.json.encode(Note(1, 10, before.id if before else ""))
                note = damaged(rng, note, NOISE) if is_damaged and rng.random() < 0.2 else note
                index[place.index(name)] = Entry(note, rng.randrange(100))
        for place, part in (doomed := _doomed(index, 100, limit := rng.randrange(400))):
            index = {key: entry for key, entry in index.items() if not key.startswith(place.index(part))}
            # It may be cut short after any deletion.
            kept = [each for each in places if each.index("turn") in index]
            assert is_damaged or all(befores[each] in (None, *kept) for each in kept)
        assert is_damaged or 10 * len(index) <= limit
        swept += bool(doomed)
    assert swept > 50
