"""The limits on what is kept: pages in tiers, stored conversations, traces and spans."""

import fcntl
import os
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

from baton.sim.clock import Clock
from benchmarks.trace_summary import read_trace
from disagg.tiers import folder_store, redis_store
from disagg.tiers.folder_store import FOLDER, LEDGER
from disagg.tiers.lane import Lane
from disagg.tiers.launch import open_store, open_tiers
from disagg.tiers.page_format import OVERHEAD
from disagg.tiers.saver import Saver
from disagg.tiers.stored_pages import StoredPages
from engine.limits import GIB
from engine.schedule.tier_requests import PageKey
from engine.settings import CacheSettings
from engine.trace.file import TraceFile
from server.monitoring import otlp
from server.monitoring.tracer import open_tracer
from tests.disagg.tiers.support import PATIENT, page_files
from tests.disagg.tiers.test_queues import Thread
from tests.disagg.tiers.test_stores import KEYS, SIZE, put
from tests.disagg.tiers.valkey import Valkey
from tests.disagg.transfer import test_transfer
from tests.engine.trace.test_trace import JOB, named
from tests.engines import generate, running
from tests.limits.bodies import BODY, CONTAINERS, HI, response, turns
from tests.limits.case import RESPONSES, WORKS, Case, around, outcome, reaching, send
from tests.limits.clocks import WORKER_SECONDS, timeout_case
from tests.processes import wait_until
from tests.server.monitoring.test_traces import collecting

OLDEST, UNUSED, NEWEST, LATE, *BALLAST = KEYS[:4] + [f"{at:032x}" for at in range(4096)]


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def _tier(**settings):
    with ExitStack() as cleanup:
        yield open_tiers(CacheSettings(**settings), WORKER_SECONDS, cleanup)[0].store


def _evictions(store, size, add_ballast):
    """It is filled to the last byte, and then gets one more."""

    def lost():
        keys = {"the oldest": OLDEST, "the least recently used": UNUSED, "the newest": NEWEST, "ballast": BALLAST[0]}
        return " and ".join(name for name, key in keys.items() if not store.has([key])[0]) or WORKS

    put(store, [OLDEST, UNUSED])
    add_ballast(size - 3 * SIZE)
    store.touch([OLDEST])
    put(store, [NEWEST])
    within = lost()
    store.put({LATE: (b"a", memoryview(b""))})
    assert store.has([LATE]) == [True]
    return within, lost()


def full_folder(_, gibibytes):
    with _folder() as folder, _tier(kv_store=folder.as_uri()) as store:

        def add_ballast(size):
            put(store, BALLAST[:1])
            os.truncate(*folder.rglob(f"{BALLAST[0]}.page"), size)
            (folder / FOLDER / LEDGER).unlink()  # so the files are counted again

        return _evictions(store, gibibytes * GIB, add_ballast)


def full_valkey(rigs, gibibytes):
    with ExitStack() as stack:
        stack.callback((valkey := Valkey(rigs.folder)).kill)
        store = stack.enter_context(_tier(kv_store=valkey.url))

        def add_ballast(size):
            """A small record, which the store's script is told is large."""
            valkey.client.set(redis_store.PAGES + BALLAST[0], "a")
            names = redis_store.ORDER, redis_store.USED, redis_store.PAGES
            valkey.client.eval(redis_store._USE, 2, *names, store.capacity, BALLAST[0], size)

        return _evictions(store, gibibytes * GIB, add_ballast)


def valkeys_memory(rigs, times):
    """A page of a power of two, with its header, is rounded up most."""
    size, page = 128 << 20, (bytes(OVERHEAD), memoryview(bytes(1 << 18)))
    with ExitStack() as stack:
        stack.callback((valkey := Valkey(rigs.folder)).kill)
        valkey.client.config_set("maxmemory", int(times * size))
        store = open_store(valkey.url, size, PATIENT)
        try:
            for key in BALLAST[:600]:
                store.put({key: page})
        except OSError as error:
            return str(error)
        return "nothing is evicted" if store.has(BALLAST[:1])[0] else WORKS


def full_host(gibibytes):
    with _tier(kv_host_cache_size=gibibytes) as store:

        def add_ballast(size):
            """Joining one part copies nothing, so all these records share their bytes."""
            count, rest = divmod(size, len(shared := bytes(32 << 20)))
            store.put(dict.fromkeys(BALLAST[:count], (shared,)) | {BALLAST[count]: (bytes(rest),)})

        return _evictions(store, gibibytes * GIB, add_ballast)


def _excess(page_bytes, pages):
    """The most pages by which a rank's files exceed a folder that has room for so many."""
    room, counts, thread = pages * (page_bytes + OVERHEAD), [], Thread()
    with _folder() as folder:

        def count_and_lock(*arguments, lock=folder_store.try_lock):
            counts.append(sum(path.stat().st_size for path in folder.rglob("*.page*")))
            return lock(*arguments)

        stored = StoredPages(open_store(folder.as_uri(), room, PATIENT), "0" * 32, (page_bytes, 0), range)
        saver = Saver(Lane(thread, list, PATIENT, Counter(), "store", "write"), [Mock()], stored.sizes, Counter(), "")
        saver.save(PageKey(b"%016d" % at, False) for at in range(2 * pages))
        with patch.object(folder_store, "try_lock", count_and_lock):
            for _ in range(2 * pages):
                saver.advance(stored, lambda places, _: memoryview(bytes(len(places) * page_bytes)), 0)
                thread.run()
                saver.lane.advance(0)
        assert len(page_files(folder)) == pages
    return (max(counts) - room) / (page_bytes + OVERHEAD)


def small_pages(_, limit):
    return int(_excess(limit // 128, 256) * (limit // 128))


def large_pages(_, limit):
    """Two of the first size make a batch, and not even one of the second."""
    within, past = _excess(limit // 2, 4), _excess(limit + 1, 4)
    return WORKS if within == 2 else f"{within:g} pages", f"{past:g} page"


def abandoned_file(_, seconds):
    """The folder is full, so the next write looks for room."""
    with _folder() as folder:
        put(store := open_store(folder.as_uri(), SIZE, PATIENT), [OLDEST])
        (partial := Path(f"{page_files(folder)[0]}.{'0' * 16}.partial")).touch()
        now, store = partial.stat().st_mtime_ns + seconds * 10**9, open_store(folder.as_uri(), SIZE, PATIENT)
        with patch.object(folder_store, "time", SimpleNamespace(time_ns=lambda: now)):
            put(store, [NEWEST])
        return WORKS if partial.exists() else "it is removed"


def frozen_holder(_):
    clock = Clock()
    clock.at(600, Mock(side_effect=AssertionError("it waits for ever")))
    time = Mock(time_ns=int, sleep=lambda seconds: clock.run(deadline=clock.now + seconds))
    with _folder() as folder, _tier(kv_store=folder.as_uri()) as store:
        put(store, [OLDEST])
        with (folder / FOLDER / LEDGER).open() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            with patch.multiple(folder_store, time=time, WatchClock=lambda: lambda: clock.now):
                put(store, [NEWEST])
        assert all(store.has([OLDEST, NEWEST]))
    return clock.now / WORKER_SECONDS


def next_direct_read(failures):
    """Requests keep coming, and every read fails. The time after so many, without its doublings."""

    def measure(_):
        with patch.object(test_transfer, "TIMEOUT", WORKER_SECONDS):
            site, times = test_transfer.Site(test_transfer.LIMITS, direct="pd"), []
        site.breaks = lambda: times.append(site.now) or True
        while len(times) <= failures and site.now < 600:
            site.submit(id := str(site.now), test_transfer.PROMPT[:9], test_transfer.SamplingParams(1), salt=id)
            site.drain()
        return (times[failures] - times[failures - 1]) / 2 ** (failures - 1)

    return measure


def going_on(first_of, second_of):
    """Neither request is past the limit by itself."""

    def attempt(fleet, size):
        first = send(fleet, RESPONSES, response(first_of(size), stream=False)).raise_for_status().json()
        found = outcome(send(fleet, RESPONSES, second_of(size, first) | {"previous_response_id": first["id"]}))
        fleet.http.delete(f"{fleet.url}{RESPONSES}/{first['id']}").raise_for_status()
        return found

    return attempt


def stored_bytes(fleet, limit):
    """The rest of the bodies, and the first reply, are within the slack."""
    attempt = going_on(
        lambda size: [HI | {"kept": "a" * (size // 2)}],
        lambda size, _: response([HI | {"kept": "a" * (size // 2)}], store=False),
    )
    return around(attempt, 1024)(fleet, limit - 1024)


def stored_lists(fleet, limit):
    """A body's own are counted apart, so it takes two turns to store too many."""

    def attempt(_, count):
        previous, each = None, [HI | {"kept": [[]] * (count // 2)}]
        for input in (each, each, "Hi"):
            reply = send(fleet, RESPONSES, response(input, stream=False, previous_response_id=previous))
            previous = reply.json().get("id")
        return outcome(reply)

    return around(attempt, 32)(fleet, limit - 32)


stored_items = going_on(lambda _: turns(99), lambda n, first: response(turns(n - 99 - len(first["output"]))))


def full_trace(rigs, megabytes):
    """Earlier lines fill most of it. It ends within a line of the size, and later steps add nothing."""
    limit, line = megabytes * 10**6, ',{"ph":"M","name":"earlier"}'.ljust(999) + "\n"

    def step_and_write():
        generate(engine, [JOB])
        engine.executor.wait_until_idle()
        engine.loop.tracer.close()
        return path.stat().st_size

    with _folder() as folder:
        earlier = TraceFile(str(path := folder / "trace.json"), 2 * limit, "")
        for _ in range(limit // (100 * len(line)) - 2):
            earlier.add([100 * line])
        with running(rigs.tiny, profile=str(path)) as engine:
            sizes = [step_and_write() for _ in range(30)]
        assert named(read_trace(path)["rank"]["host"], "launch")
    assert sizes[0] < sizes[-2] == sizes[-1]
    return WORKS if sizes[-1] > limit - 1024 else f"it stops at {sizes[-1]}", f"{limit - sizes[-1]} bytes are left"


@contextmanager
def _stuck_tracer():
    """Its collector has taken one span, and does not answer until it is woken."""
    with (
        patch.dict(os.environ, OTEL_EXPORTER_OTLP_TIMEOUT=str(PATIENT)),
        collecting() as (collector, _),
        open_tracer(collector.url, "tiny") as tracer,
    ):
        collector.awake.clear()
        tracer.begin("GET", "/first", {}, "").end(200, False)
        wait_until(lambda: collector.bodies)
        yield tracer, collector


def queued_spans(_, count):
    with _stuck_tracer() as (tracer, collector):
        for at in range(count):
            tracer.begin("GET", f"/{at}", {}, "").end(200, False)
        collector.awake.set()
        wait_until(lambda: collector.spans()[-1].name == f"GET /{count - 1}")
        return f"{lost} is lost" if (lost := count + 1 - len(collector.spans())) else WORKS


def last_spans(_):
    """The flush is real, and only the wait for it is skipped."""
    waits = []

    class Flush(threading.Thread):
        def join(self, timeout=600):
            super().join(0.2)
            waits.append(timeout if self.is_alive() else 0)

    with _stuck_tracer() as (tracer, collector):
        with patch.object(otlp, "threading", SimpleNamespace(Thread=Flush)):
            tracer.close()
        collector.awake.set()
    return sum(waits)


STORE_SIZE, BATCH = "`--kv-store` may take. Default: `#`", "one batch for each rank: # of pages"
UNUSED_GOES, WORKER_TIMEOUT = "^the least recently used$", "is given up. Default: `#`"
_STACKS = 1024  # MiB, never touched, for the threads that a case starts

CASES = [
    Case(STORE_SIZE, "a folder with a sparse file", "own", full_folder, UNUSED_GOES, _STACKS),
    Case(STORE_SIZE, "Valkey, by the store's account", "own", full_valkey, UNUSED_GOES, _STACKS),
    Case("`maxmemory` to at least # times", "set lower", "own", around(valkeys_memory, -0.05), "maxmemory", _STACKS),
    Case(BATCH, "small pages", "own", reaching(small_pages), "stops at #"),
    Case(BATCH, "large pages", "own", large_pages, "^1 page", 128),
    Case("once they are # old", "a killed writer's", "own", around(abandoned_file), "it is removed"),
    replace(
        timeout_case("writes for # of `--worker-timeout`", "a frozen holder", frozen_holder, 0.001), mebibytes=_STACKS
    ),
    timeout_case(WORKER_TIMEOUT, "NIXL's first retry", next_direct_read(1), 0.5),
    timeout_case(WORKER_TIMEOUT, "NIXL's third retry", next_direct_read(3), 0.5),
    Case(BODY, "with stored items", "mocked", stored_bytes, "400 .*stored items; the limit is #", 256),
    Case(CONTAINERS, "in stored items", "mocked", stored_lists, "413 .*stored conversation has more than # lists", 128),
    Case("Messages", "with stored items", "mocked", around(stored_items), "400 .*earlier ones; the limit is #", 128),
    Case("the trace stops growing. Default: `#`", "an engine", "own", full_trace, r"^\d+ bytes are left", 2 * _STACKS),
    Case("a thread with a queue of #", "a stuck collector", "own", around(queued_spans), "^1 is lost", _STACKS),
    replace(timeout_case("delays a shutdown by at most #", "a stuck collector", last_spans, 0.01), mebibytes=_STACKS),
]
