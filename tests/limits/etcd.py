"""The limits on what routers keep in a real etcd."""

import asyncio
import json
import random
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from disagg.etcd import Address, Etcd, EtcdError
from engine.errors import LaunchError
from server.limits import MAX_STORED_BYTES
from server.store.etcd import EtcdResponses
from server.store.interface import Stored, StoreError, Turn
from server.store.sweeper import Sweeper
from tests.etcd import EtcdCluster
from tests.limits.case import RESPONSES, WORKS, Case, around, listed_limits, outcome, reaching
from tests.limits.fleets import paused, store
from tests.server.mocked import mocked_fleet
from tests.services import program

_ADDRESS_SPACE = 4096  # MiB, of which etcd touches little
_SLACK = 32 << 10  # more than a response counts for beside its random bytes
_ADDED_REVISIONS = 1_000_000


async def _sweep(url, limit):
    async with Etcd(Address.parse(url)) as etcd:
        sweeper = Sweeper(etcd, limit)
        await sweeper.make_room(limit)
        await sweeper.make_room(0)  # which waits for a sweep
        await sweeper.close()


def _kept(url, sizes, first=0, limit=MAX_STORED_BYTES):
    """Which responses are there once those from `first` on have been stored. No body holds bytes this random."""

    async def run():
        ids, responses = [f"resp_{at:032x}" for at in range(len(sizes))], EtcdResponses(Etcd(Address.parse(url)), limit)
        try:
            for id, size in [*zip(ids, sizes, strict=True)][first:]:
                await responses.put(b"", Stored(b"{}", Turn(id, None, [random.Random(id).randbytes(size)], [])))
            await _sweep(url, limit)
            return [await responses.response(b"", id) == b"{}" for id in ids]
        finally:
            await responses.close()

    return asyncio.run(run())


def _first_gone(kept):
    assert all(kept[1:])
    return WORKS if kept[0] else "the oldest has gone"


def one_response(_, part):
    size = int(part * listed_limits()["All stored responses"])
    with EtcdCluster() as etcd:
        try:
            past = _first_gone(_kept(etcd.url, [size]))
        except StoreError as error:
            past = str(error).replace(f"the limit is {size}", "that is too many")
        return _first_gone(_kept(etcd.url, [size - _SLACK])), past


def all_responses(_, limit):
    sizes = [limit // 8 - _SLACK] * 8
    with EtcdCluster() as etcd:
        return _first_gone(_kept(etcd.url, sizes)), _first_gone(_kept(etcd.url, [*sizes, 8 * _SLACK], first=8))


def empty_responses(_, least):
    """In a smaller store, since the real one holds 32,768. Their own bytes are about 60."""
    with EtcdCluster() as etcd:
        return tuple(
            _first_gone(_kept(f"{etcd.url}/{each}", [0] * 16, limit=16 * each)) for each in (least + 99, least)
        )


class _Inflating(BaseHTTPRequestHandler):
    """Stands before a real etcd, and changes the size and the age that it reports, so that both are exact."""

    def do_POST(self):
        body, proxy = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        if (path := self.path.removeprefix("/v3/")) == "watch":  # only a hint, so it may go unanswered
            self.rfile.read()
            return
        if path == "kv/compaction":
            proxy.kept, reply = proxy.revision - int(body["revision"]), {"header": {}}
        else:
            reply = proxy.etcd.post(path, body)
        if is_status := path == "maintenance/status":
            proxy.revision = int(reply["header"]["revision"]) + _ADDED_REVISIONS
            reply |= {"dbSizeInUse": str(proxy.size), "header": {"revision": str(proxy.revision)}}
        with suppress(ConnectionError):
            self.wfile.write(b"HTTP/1.0 200 \r\ncontent-type: application/json\r\n\r\n" + json.dumps(reply).encode())
        proxy.sweeps += 0.5 * is_status  # each asks twice


@contextmanager
def _inflated(size):
    with EtcdCluster() as etcd, ThreadingHTTPServer(("127.0.0.1", 0), _Inflating) as proxy, ExitStack() as stack:
        proxy.etcd, proxy.size, proxy.sweeps, proxy.kept = etcd, size, 0, None
        proxy.url = f"etcd://127.0.0.1:{proxy.server_port}?lease=600"
        Thread(target=proxy.serve_forever).start()
        stack.callback(proxy.shutdown)
        yield proxy


def full_etcd(rigs, limit):
    with _inflated(limit) as proxy:
        flags = "--state-store", proxy.url
        with mocked_fleet(rigs.tiny, *flags) as (fleet, _):  # a router reads the size after its first write
            before, kept = proxy.sweeps, store(fleet, "a").json()
            fleet.wait_until(lambda: proxy.sweeps >= before + 1)
            within, proxy.size = outcome(store(fleet, "a", store=True)), limit + 1
        with mocked_fleet(rigs.tiny, *flags) as (fleet, _):
            past = fleet.wait_until(lambda: outcome(store(fleet, "a", store=True)).removeprefix(WORKS))
            assert fleet.get(f"{RESPONSES}/{kept['id']}").json() == kept
            with paused(fleet):  # the control state still has room
                return within, past


def _fill(etcd, size):
    """With another program's keys. The last values are small, since etcd copies a key's neighbours as it writes."""
    command = program("etcdctl"), "--endpoints", etcd.hosts[0], "put"
    for at in range(2000):
        if (left := size - int(etcd.post("maintenance/status", {})["dbSizeInUse"])) <= 0:
            return
        value = b"a" * (1_400_000 if left > 8 << 20 else 1 << 16)
        subprocess.run([*command, f"/other/{size}/{at}"], input=value, check=True, capture_output=True, timeout=60)
    raise AssertionError("it does not fill")


def filled_etcd(rigs, limit):
    """To a mebibyte under and over. Once the other keys are deleted, the router makes room by itself."""
    with EtcdCluster(1, "--unsafe-no-fsync", "--backend-batch-limit=1") as etcd:
        flags = "--state-store", f"{etcd.url}?lease=600"
        _fill(etcd, limit - (1 << 20))
        with mocked_fleet(rigs.tiny, *flags) as (fleet, _):
            kept = store(fleet, "a").json()
            asyncio.run(_sweep(etcd.url, MAX_STORED_BYTES))  # it raises if etcd is full
            within = outcome(store(fleet, "a", store=True))
        _fill(etcd, limit + (1 << 20))
        with mocked_fleet(rigs.tiny, *flags) as (fleet, _):
            past = fleet.wait_until(lambda: outcome(store(fleet, "a", store=True)).removeprefix(WORKS))
            with paused(fleet):
                assert fleet.get(f"{RESPONSES}/{kept['id']}").json() == kept
            etcd._control("--endpoints", etcd.hosts[0], "del", "--prefix", f"/other/{limit - (1 << 20)}/1")
            fleet.wait_until(lambda: outcome(store(fleet, "a", store=True)) == WORKS)
    return within, past


def unchecked_bytes(_, size):
    """etcd fills just after a router has looked, and the router stores so much before its next response."""

    async def run():
        async with Etcd(Address.parse(proxy.url)) as etcd:
            sweeper = Sweeper(etcd, MAX_STORED_BYTES)
            await sweeper._sweep()
            proxy.size = 1 << 40
            try:
                await sweeper.make_room(size)
                await sweeper.make_room(0)
            except EtcdError as error:
                return str(error)
            finally:
                await sweeper.close()
            return WORKS

    with _inflated(0) as proxy:
        return asyncio.run(run())


def _revisions_left(rigs, size):
    """By a router, which looks as it starts. None if it leaves all."""
    with _inflated(size) as proxy:
        with rigs.bare("--state-store", proxy.url) as (router, _):
            router.wait_until(lambda: proxy.sweeps)
            with paused(router):  # these round trips come after any compaction has been sent
                pass
        return proxy.kept


def history(rigs, size):
    return WORKS if _revisions_left(rigs, size) is None else "it is compacted"


def history_of_responses(_, size):
    with _inflated(size) as proxy:
        asyncio.run(_sweep(proxy.url, MAX_STORED_BYTES))
        return WORKS if proxy.kept is None else f"{proxy.kept} revisions are left"


def silent_router(rigs, seconds):
    """Load can only lengthen the wait, so it is etcd that says how long the lease is."""
    with (
        EtcdCluster() as etcd,
        rigs.bare("--state-store", etcd.url) as (silent, _),
        ExitStack() as stack,
    ):
        (lease,) = etcd.post("lease/leases", {})["leases"]
        router, _ = stack.enter_context(rigs.bare("--state-store", etcd.url))
        silent.process.send_signal(signal.SIGSTOP)
        stack.callback(silent.process.send_signal, signal.SIGCONT)
        start = time.monotonic()
        granted = etcd.post("lease/keepalive", lease)["result"]["TTL"]  # its last word, at a known time
        with paused(router):
            lasted = time.monotonic() - start
            assert lease not in etcd.post("lease/leases", {})["leases"]
    return WORKS if lasted >= seconds else f"it lasted {lasted} s", f"it is gone after {granted} s"


def lease_option(_, seconds):
    try:
        Address.parse(f"etcd://127.0.0.1:1?lease={seconds}")
    except LaunchError as error:
        return str(error)
    return WORKS


def _case(limit, shape, trial, refusal):
    return Case(limit, shape, "own", trial, refusal, _ADDRESS_SPACE)


CASES = [
    _case("may take # of the limit", "random bytes", one_response, "bytes, and that is too many"),
    _case("All stored responses", "in etcd", all_responses, "the oldest has gone"),
    _case("counts for at least #", "empty", empty_responses, "the oldest has gone"),
    _case("Bytes in use in etcd", "as reported", full_etcd, "503 .*more than # bytes in use"),
    _case("Bytes in use in etcd", "really filled", filled_etcd, "503 .*more than # bytes in use"),
    _case("once it has stored # more", "as reported", around(unchecked_bytes), "bytes in use"),
    _case("| Up to # | All |", "as reported", around(history), "it is compacted"),
    _case("The last # revisions", "as reported", reaching(lambda it, _: _revisions_left(it, 1 << 29)), "stops at #"),
    _case("Over #, while they store", "as reported", around(history_of_responses), "^0 revisions are left"),
    _case("counts as gone. Default: #", "a frozen router", silent_router, "gone after # s"),
    _case("It may be from # to 3,600", "a lease", around(lease_option, -1), "must be # to"),
    _case("It may be from 2 to #", "a lease", around(lease_option), "to # seconds"),
]
