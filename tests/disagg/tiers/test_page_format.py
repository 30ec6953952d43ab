"""A record is trusted only if every byte of it is right, and any other is refused in one way."""

import random

import pytest

from disagg.tiers import page_format
from disagg.tiers.page_format import OVERHEAD, Damaged, decode, encode, store_key
from engine.identity import digest_of
from engine.schedule.tier_requests import PageKey

IDENTITY, KEY, PAGE = digest_of("weights"), PageKey(bytes(range(16))), random.Random(0).randbytes(96)


def record_of(identity=IDENTITY, key=KEY, page=PAGE):
    return b"".join(encode(identity, key, memoryview(page)))


RECORD = record_of()


def mutations(rng):
    for bit in range(8 * len(RECORD)):
        yield (int.from_bytes(RECORD) ^ 1 << bit).to_bytes(len(RECORD))
    for length in range(len(RECORD)):
        yield from (RECORD[:length], RECORD[length + 1 :], RECORD[:length].ljust(len(RECORD), b"\0"))
    for _ in range(5000):
        start, end = sorted(rng.choices(range(len(RECORD) + 1), k=2))
        length = rng.choice((end - start, end - start, rng.randrange(300)))
        yield RECORD[:start] + rng.choice((rng.randbytes(length), b"\xff" * length, RECORD[:length])) + RECORD[end:]


def test_no_changed_record_passes():
    assert decode(RECORD, IDENTITY, KEY, len(PAGE)) == PAGE and len(RECORD) == OVERHEAD + len(PAGE)
    reasons = set()
    for record in set(mutations(random.Random(1))) - {RECORD}:
        with pytest.raises(Damaged) as refusal:
            decode(record, IDENTITY, KEY, len(PAGE))
        reasons.add(str(refusal.value))
    assert len(reasons) == 3


def test_a_whole_record_of_anything_else_is_refused(monkeypatch):
    others = [record_of(digest_of("others")), record_of(key=PageKey(bytes(16))), record_of(key=PageKey(KEY.name, True))]
    keys = {store_key(KEY, 96), store_key(KEY, 97), store_key(PageKey(KEY.name, True), 96), store_key(KEY, 96, 1)}
    with monkeypatch.context() as patch:
        patch.setattr(page_format, "PAGE_FORMAT_VERSION", 2)
        others.append(record_of())
        assert len({*keys, store_key(KEY, 96)}) == 5
    for record in others:
        with pytest.raises(Damaged, match="header"):
            decode(record, IDENTITY, KEY, len(PAGE))
