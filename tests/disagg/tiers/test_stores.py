"""Each store keeps its size, evicts the least recently used, and touches nothing that is not its own."""

import os
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from disagg.tiers import redis_store
from disagg.tiers.folder_store import FOLDER, LEDGER, FolderStore
from disagg.tiers.launch import open_store
from disagg.tiers.memory_store import MemoryStore
from disagg.tiers.stored_pages import Chain, StoredPages
from engine.errors import LaunchError
from tests.disagg.tiers.support import PATIENT, page_files
from tests.disagg.tiers.valkey import PASSWORD, free_port
from tests.garbage import damaged
from tests.mutations import SCALE

SIZE, ROOM = 100, 10
KEYS = [random.Random(number).randbytes(16).hex() for number in range(400)]


def record(key):
    return key.encode().ljust(SIZE, b".")


def put(store, keys):
    for key in keys:
        store.put({key: (record(key)[:40], memoryview(record(key)[40:]))})


def kept(store):
    return [key for key, is_there in zip(KEYS, store.has(KEYS), strict=True) if is_there]


@pytest.fixture(params=["memory", "folder", "valkey"])
def connect(request, tmp_path):
    """Each call gives what another worker would have."""
    if request.param == "memory":
        store = MemoryStore(ROOM * SIZE)
        return lambda: store
    url = tmp_path.as_uri() if request.param == "folder" else request.getfixturevalue("valkey").url
    return lambda: open_store(url, ROOM * SIZE, PATIENT)


def test_records_come_back_until_they_are_dropped(connect):
    put(connect(), KEYS[:2])
    store = connect()
    assert list(store.get(KEYS[:3], SIZE + 1)) == [*map(record, KEYS[:2]), None]
    assert list(store.get(KEYS[:1], 7)) == [record(KEYS[0])[:7]]
    store.drop([KEYS[0], KEYS[5]])
    assert store.has(KEYS[:3]) == store.touch(KEYS[:3]) == [False, True, False]


def test_workers_share_one_order_of_eviction(connect):
    stores, order, rng = [connect() for _ in range(3)], [], random.Random(0)
    for _ in range(150):
        store, key = rng.choice(stores), rng.choice(KEYS[:25])
        assert store.touch([key]) == [key in order]
        put(store, [key])  # twice is once
        order = [*(each for each in order if each != key), key][-ROOM:]
    assert set(kept(stores[0])) == set(order)


@pytest.mark.parametrize("connect", ["folder", "valkey"], indirect=True)
def test_the_size_holds_when_workers_write_at_once(connect):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: put(connect(), KEYS[first : first + 60]), range(0, 120, 30)))
    assert len(kept(connect())) == ROOM


def test_a_read_stops_before_a_damaged_page_and_the_next_write_mends_it(connect):
    store, rng = connect(), random.Random(0)
    store.capacity = 1 << 20  # or records of many lengths under one key would fill it
    pages = StoredPages(store, "0" * 32, (8, 4), lambda end: range(end - 1, end))
    chain, data = Chain(0, [bytes([each]) * 16 for each in range(4)]), memoryview(rng.randbytes(36))
    keys = [*chain.keys(range(4)), *chain.keys(range(3, 4), rolling=True)]
    for _ in range(30 * SCALE):
        pages.write(keys[:4], data[:32]), pages.write(keys[4:], data[32:])
        assert pages.read(chain, range(4)) == (4, data, "")
        (key,) = pages._keys([keys[place := rng.randrange(5)]])
        (whole,) = store.get([key], 2 * SIZE)
        if (changed := damaged(whole, rng)) != whole:
            store.drop([key]), store.put({key: (changed, memoryview(b""))})
            count, payload, _ = pages.read(chain, range(4))
            assert (count, payload) == (min(place, 3), data[: 8 * count])


def test_a_folder_is_private_and_eviction_spares_other_files(tmp_path):
    store, root = FolderStore(tmp_path, ROOM * SIZE), tmp_path / FOLDER
    root.mkdir(mode=0o777)
    put(store, KEYS[:5])
    assert not any(path.stat().st_mode & 0o077 for path in (root, *root.rglob("*")))
    inner, name = page_files(root)[0].parent, f"{KEYS[-1]}.page"
    (root / "mine").mkdir()
    others = [tmp_path / name, root / name, root / "mine" / name, inner / "notes.page", inner / f"{name}.bak"]
    abandoned, unfinished = (inner / f"{name}.{digit * 16}.partial" for digit in "01")
    for path in (*others, abandoned):
        path.write_bytes(bytes(50 * SIZE))
        os.utime(path, (1, 1))
    unfinished.touch()
    (root / "00").symlink_to(root / "mine")
    put(store, keys := [key for key in KEYS[5:60] if key[:2] != "00"])
    assert kept(store) == keys[-ROOM:]
    assert all(path.exists() for path in (*others, unfinished)) and not abandoned.exists()


@pytest.mark.parametrize("ledger", [None, b"", b"1 12\n", b"\xff" * 99, b"1 " + b"9" * 20 + b"\n"])
def test_a_lost_or_damaged_ledger_is_counted_again(tmp_path, ledger):
    put(FolderStore(tmp_path, ROOM * SIZE), KEYS[:7])
    path = tmp_path / FOLDER / LEDGER
    path.unlink() if ledger is None else path.write_bytes(ledger)
    put(store := FolderStore(tmp_path, ROOM * SIZE), KEYS[7:12])
    assert kept(store) == KEYS[2:12]


def test_a_writer_that_freezes_with_the_lock_loses_it_and_keeps_the_size_when_it_thaws(tmp_path, monkeypatch):
    frozen, other = (FolderStore(tmp_path, ROOM * SIZE, patience=0.02) for _ in range(2))
    rename = os.rename

    def freeze(*paths):
        monkeypatch.setattr(os, "rename", rename)
        put(other, KEYS[1 : ROOM + 1])
        assert kept(other) == KEYS[1 : ROOM + 1]
        rename(*paths)

    monkeypatch.setattr(os, "rename", freeze)
    put(frozen, KEYS[:1])
    assert os.rename is rename and len(kept(other)) == ROOM


def test_a_writer_with_much_to_evict_shows_that_it_is_not_frozen(tmp_path, monkeypatch):
    put(FolderStore(tmp_path, 40 * SIZE), KEYS[:40])
    ledger, unlink, signs = tmp_path / FOLDER / LEDGER, os.unlink, []

    def evict(path):
        signs.append(ledger.stat().st_mtime_ns)  # which is what those who wait for the lock watch
        os.utime(ledger, ns=(0, 0))
        unlink(path)

    monkeypatch.setattr(os, "unlink", evict)
    put(FolderStore(tmp_path, ROOM * SIZE), KEYS[40:41])
    assert len(signs) == 41 - ROOM and all(signs)


def test_a_folder_that_another_user_could_have_filled_is_not_read(tmp_path, monkeypatch):
    put(store := FolderStore(tmp_path, SIZE), KEYS[:1])
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(OSError, match="not a folder of this user's"):
        list(store.get(KEYS[:1], SIZE))


def test_a_write_that_fails_leaves_nothing_behind(tmp_path):
    store, limits = FolderStore(tmp_path, ROOM * SIZE), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            put(store, KEYS[:1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.slow
def test_tls_needs_a_certificate_that_is_trusted_and_names_the_host(valkey, tmp_path, monkeypatch):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "authority")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both")
    valkey.kill()
    valkey.start("--tls-port", str(port), "--tls-cert-file", both, "--tls-key-file", both, "--tls-auth-clients", "no")
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}"
    with pytest.raises(OSError, match="certificate"):
        open_store(url, SIZE, PATIENT).has(KEYS[:1])
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority"))
    with pytest.raises(OSError, match="mismatch"):
        open_store(url.replace("127.0.0.1", "localhost"), SIZE, PATIENT).has(KEYS[:1])
    put(store := open_store(url, SIZE, PATIENT), KEYS[:1])
    assert kept(store) == KEYS[:1]


def test_valkey_keeps_other_keys_and_mends_its_accounts(valkey):
    store, client = open_store(valkey.url, ROOM * SIZE, PATIENT), valkey.client
    client.mset(others := {KEYS[0]: b"mine", "baton-kv:page:notes": b"mine"})
    put(store, KEYS[:8])
    client.delete(redis_store.USED, redis_store.PAGES + KEYS[1])  # as the server's own eviction would
    put(store, KEYS[8:20])
    assert kept(store) == KEYS[10:20] and client.mget(others) == [b"mine"] * 2
    client.delete(redis_store.ORDER)
    store.touch(KEYS[10:20])
    put(store, KEYS[20:22])
    assert kept(store) == KEYS[12:22]
    client.set(redis_store.USED, -1000 * SIZE)
    put(store, KEYS[22:24])
    assert kept(store) == KEYS[14:24]
    client.lpush(redis_store.PAGES + KEYS[0], "not a string")
    assert store.get(KEYS[:1], SIZE) == [b""] and store.touch(KEYS[:1]) == [False]


def test_valkeys_errors_quote_neither_the_password_nor_a_page(valkey):
    valkey.client.config_set("maxmemory", 1)
    with pytest.raises(OSError, match="maxmemory") as full:
        put(open_store(valkey.url, SIZE, PATIENT), KEYS[:1])
    with pytest.raises(OSError, match="password") as refused:
        open_store(valkey.url.replace(PASSWORD, "mistaken"), SIZE, PATIENT).has(KEYS[:1])
    assert KEYS[0] not in str(full.value) and "mistaken" not in str(refused.value)


@pytest.mark.parametrize(
    "url",
    [
        *("/secret", "file://secret", "file:///secret%00", "s3://secret", "redis://", "redis://:secret"),
        *("redis://:secret/x@h", "redis://:secret@h:port", "redis://:secret@h:1/db", "redis://h?password=secret"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(LaunchError, match="must be file:///DIR") as refusal:
        open_store(url, SIZE, 1)
    assert "secret" not in str(refusal.value)


def test_without_the_redis_package_the_launch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, redis_store.__name__)
    with pytest.raises(LaunchError, match=r"baton-serve\[redis\]"):
        open_store("redis://127.0.0.1:1", SIZE, 1)
