"""Routers' decisions over a real etcd, with workers that follow when the test says so."""

import asyncio
import json
import random
import time
from contextlib import AsyncExitStack, suppress

import httpx
import msgspec
import pytest

from disagg import etcd as client
from disagg import wire
from disagg.routing import control, etcd_store
from disagg.routing.desired import Desired, RouterStatus
from disagg.routing.state_folder import open_store
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable
from engine.errors import LaunchError
from engine.settings import Settings
from tests.disagg.routing.bench import Bench, ids, output
from tests.etcd import EtcdCluster
from tests.garbage import damaged
from tests.mutations import SCALE

FILE, OTHER = "a" * 32, "b" * 32


@pytest.fixture(scope="module")
def etcd():
    with EtcdCluster() as cluster:
        yield cluster


class Site(AsyncExitStack):
    """One fleet, under a prefix of its own."""

    def __init__(self, etcd, folder):
        super().__init__()
        self.etcd, self.folder, self.url = etcd, folder, f"{etcd.url}/{folder.name}"

    async def router(self, name, *workers, lease=60, fresh=False):
        """Its host has both files already."""
        (weights := self.folder / name).mkdir(exist_ok=True)
        settings = Settings.of(state_store=f"{self.url}?lease={lease}", weights_dir=str(weights), fresh=fresh)
        store = await asyncio.to_thread(open_store, settings.state, "model", 0)
        for file in (FILE, OTHER):
            (weights / f"{file}.safetensors").touch()
            self.callback(store.weights.open(file).release)
        bench = Bench(store=store)
        await store.join(lambda: RouterStatus(store.name, name, "host", "1", "ready", 0, ""), bench.fleet.wake)
        self.push_async_callback(store.leave)
        for worker in workers:
            bench.join(worker)
        return bench

    async def ask(self, request):
        async with client.Etcd(client.Address.parse(self.url)) as etcd:
            return await request(etcd)

    async def saved(self):
        value = await self.ask(lambda etcd: etcd.get("control/state"))
        return value and json.loads(value)


@pytest.fixture
def run(etcd, tmp_path):
    async def main(test):
        async with Site(etcd, tmp_path) as site:
            await test(site)

    return lambda test: asyncio.run(main(test))


async def until(predicate):
    deadline = time.monotonic() + 60
    while not (result := predicate()):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)
    return result


async def result(outcome):
    return (await until(lambda: outcome))[0]


def state(bench):
    return bench.fleet.control.state


async def stage(file, *benches):
    """Each has one worker, `w`, which passes the file."""
    for bench in benches:
        await until(lambda bench=bench: state(bench).staged_file == file)
        bench.follow("w", prepared=wire.Prepared(file, "digest"))


def test_a_call_returns_only_when_the_other_routers_workers_have_followed(run):
    async def test(site):
        first, second = await site.router("first", "w"), await site.router("second", "w")
        record = second.submit()
        outcome = first.call(first.fleet.control.pause("abort"))
        await until(lambda: first.fleet.paused and second.fleet.paused)
        first.follow("w")
        await site.saved(), first.tick()
        assert (outcome, record.finish.reason) == ([], "abort")
        second.follow("w")
        assert await result(outcome) is None
        assert [each.url for each in first.store.routers()] == ["first", "second"]
        assert (await site.router("third")).fleet.paused

    run(test)


def test_an_update_needs_the_workers_of_every_router_and_leaves_a_copy_with_each(run):
    async def test(site):
        first, second = await site.router("first", "w"), await site.router("second", "w")
        outcome = first.call(first.fleet.control.update(OTHER, "bad"))
        await stage(OTHER, first), await until(lambda: state(second).staging)
        second.follow("w", prepared=wire.Prepared(OTHER, error="disk full"))
        assert "disk full (on w)" in str(await result(outcome)) and state(first).weights == wire.Weights()

        first.call(first.fleet.control.update(FILE, "good"))
        await stage(FILE, first, second), await until(lambda: first.fleet.weight_version == "good")
        assert sorted(path.parent.name for path in site.folder.glob(f"*/{FILE}.*.kept")) == ["first", "second"]

    run(test)


def test_a_drain_overtakes_its_routers_update_that_another_routers_worker_holds_up(run):
    async def test(site):
        first, second = await site.router("first", "w"), await site.router("second", "w", "slow")
        update = first.call(first.fleet.control.update(FILE, "v1"))
        await stage(FILE, first, second)
        drains = [first.call(first.fleet.control.drain(each), overtakes=True) for each in ("gone", "slow")]
        await until(lambda: len(state(second).drained) == 2)
        await stage(FILE, first, second)
        assert [await result(each) for each in drains] == [None, None]
        for bench in (first, second):
            await until(lambda bench=bench: bench.fleet.weight_version == "v1")
            bench.follow("w")
        assert await result(update) is None and state(second).drained == ("gone", "slow")

    run(test)


def test_a_router_that_lost_the_lock_before_its_commit_changes_nothing(run):
    async def test(site):
        frozen = await site.router("frozen", "w")
        outcome = frozen.call(frozen.fleet.control.hold())
        assert await result(outcome) is None
        await site.ask(lambda etcd: etcd.revoke(frozen.store._lease))
        error = await result(frozen.call(frozen.fleet.control.relabel("late")))
        assert type(error) is StoreUnavailable and "lost its lease" in str(error) and not await site.saved()
        frozen.fleet.control.release()
        frozen.call(frozen.fleet.control.relabel("again"))
        await until(lambda: frozen.fleet.weight_version == "again")

    run(test)


def test_a_router_learns_from_a_rank_before_it_takes_a_token_of_other_weights(run):
    async def test(site):
        bench = await site.router("late", "w")
        record, newer = bench.submit(), wire.State(50, wire.Weights("v1", FILE, "digest", 50))
        bench.applied["w"] = wire.AppliedState(newer.serial, newer.weights, heard=newer)
        bench.report("w", output(record, 3, 7))
        assert (state(bench), ids(record), record.request.attempt) == (newer, [], 1)

    run(test)


def test_a_wiped_store_gets_the_state_back(run, monkeypatch):
    monkeypatch.setattr(control, "_REPAIR_NANOSECONDS", 1)

    async def test(site):
        bench = await site.router("only")
        assert await result(bench.call(bench.fleet.control.pause("in_place"))) is None
        before, read = state(bench), bench.store.desired
        site.etcd.wipe()
        await until(lambda: bench.tick() or (bench.store.desired is not read and bench.store.desired.paused))
        assert state(await site.router("new")) == before

    run(test)


@pytest.mark.slow
def test_a_store_restored_from_a_backup_gets_the_newer_state_and_loses_its_old_lock(run, monkeypatch):
    monkeypatch.setattr(control, "_REPAIR_NANOSECONDS", 1)

    async def test(site):
        bench = await site.router("only")
        calls = bench.fleet.control
        assert [await result(bench.call(each)) for each in (calls.relabel("old"), calls.hold())] == [None, None]
        site.etcd.back_up(site.folder / "backup")
        calls.release()
        assert [await result(bench.call(each)) for each in (calls.relabel("new"), calls.drain("w"))] == [None, None]
        before = state(bench)
        site.etcd.restore(site.folder / "backup")
        assert b'"old"' in site.etcd.get(f"/{site.folder.name}/control/state")
        await until(lambda: bench.tick() or b'"new"' in site.etcd.get(f"/{site.folder.name}/control/state"))
        assert state(other := await site.router("new")) == before
        assert await result(other.call(other.fleet.control.flush())) is None

    run(test)


def test_a_router_compacts_old_history_but_only_in_an_etcd_that_has_grown(run, monkeypatch):
    monkeypatch.setattr(etcd_store, "_TRIM_SECONDS", 0.01)

    async def test(site):
        def has(revision):
            with suppress(httpx.HTTPStatusError):
                return site.etcd.post("kv/range", {"key": "AA==", "revision": revision})

        for _ in range(3):
            old = (await site.ask(lambda etcd: etcd.transact([], [etcd.putting("k", b"")]))).revision
        await site.ask(lambda etcd: etcd.trim_history(1 << 30, 0))
        assert has(old - 1)
        monkeypatch.setattr(etcd_store, "_TRIM_ABOVE_BYTES", 1), monkeypatch.setattr(etcd_store, "_KEPT_REVISIONS", 20)
        await site.router("only")
        for _ in range(20):
            await site.ask(lambda etcd: etcd.put("k", b""))
        await until(lambda: not has(old))
        assert has(old + 20)

    run(test)


def test_a_save_that_gets_no_answer_is_unknown_and_the_router_follows_what_came_of_it(run, monkeypatch):
    async def test(site):
        bench = await site.router("only")
        assert await result(bench.call(bench.fleet.control.hold())) is None
        with monkeypatch.context() as patch:
            patch.setattr(client, "_ATTEMPT_SECONDS", 0.1), patch.setattr(client, "_REQUEST_SECONDS", 0)
            site.etcd.freeze()
            try:
                error = await result(bench.call(bench.fleet.control.pause("in_place")))
                assert isinstance(error, OutcomeUnknown) and not bench.fleet.paused
                bench.fleet.control.release()
                assert type(await result(bench.call(bench.fleet.control.flush()))) is StoreUnavailable
            finally:
                site.etcd.thaw()
        await until(lambda: bench.store.is_reachable)
        assert await result(bench.call(bench.fleet.control.flush())) is None
        assert bench.fleet.paused == (await site.saved())["desired"].get("paused", False)

    run(test)


@pytest.mark.slow
def test_fresh_discards_nothing_that_another_router_serves(run):
    async def test(site):
        first = await site.router("first", fresh=True)
        blank = state(first)
        assert state(await site.router("second", fresh=True)) == blank
        assert await result(first.call(first.fleet.control.relabel("v1"))) is None
        with pytest.raises(LaunchError, match=r"other routers are serving.*'v1'.*first"):
            await site.router("third", lease=2, fresh=True)
        await site.aclose()
        weights = state(await site.router("third", fresh=True)).weights
        assert weights.version == "default" and weights.is_newer_than(state(first).weights)

    run(test)


def test_adapters_raise_the_version_and_wait_until_no_router_of_the_last_release_is_left(run):
    async def test(site):
        def revise(served):
            return result(bench.call(bench.fleet.control.revise_adapters(lambda old: old._replace(served=served))))

        bench, status = await site.router("new"), RouterStatus("old", "http://old", "host", "0", "ready", 0, "")
        entry = msgspec.json.encode({"version": 1, "status": status, "standing": {"serial": 1 << 62}})
        await site.ask(lambda etcd: etcd.put("control/routers/old", entry))
        assert "http://old is of a release that lacks this" in str(await revise({"a": FILE}))
        assert await revise({}) is None and (await site.saved())["version"] == 1
        await site.ask(lambda etcd: etcd.transact([], [etcd.deleting("control/routers/old")]))
        assert await revise({"a": FILE}) is None and (await site.saved())["version"] == 2
        assert state(await site.router("later")).adapters == {"a": FILE}

    run(test)


@pytest.mark.parametrize("count", [3, pytest.param(25 * SCALE, marks=pytest.mark.slow)])
def test_a_damaged_value_is_never_followed_or_saved_over_and_holds_up_no_call(run, count):
    async def test(site):
        bench, rng = await site.router("only"), random.Random(count)
        calls, put = bench.fleet.control, lambda key, value: site.ask(lambda etcd: etcd.put(f"control/{key}", value))
        assert await result(bench.call(calls.relabel("v1"))) is None
        refusals, entry = 0, await site.ask(lambda etcd: etcd.get(f"control/routers/{bench.store.name}"))
        for turn in range(count):
            before, whole = state(bench), await site.ask(lambda etcd: etcd.get("control/state"))
            await put("state", value := damaged(whole, rng))
            await put(f"routers/{bench.store.name}", damaged(entry, rng))
            await put("lock", damaged(b"nobody 00", rng) if turn else b"")
            if error := await result(bench.call(calls.flush())):
                assert "cannot read the fleet's state" in str(error) and state(bench) == before
                assert await site.ask(lambda etcd: etcd.get("control/state")) == value
                refusals += 1
                await put("state", whole)
                assert await result(bench.call(calls.flush())) is None
            assert (state(bench).weights, state(bench).flushes) == (before.weights, turn + 1)
        print(refusals, "of", count)
        assert refusals > count / 2

    run(test)


def test_version_1_opens_whole_and_no_other_is_guessed_at(run, monkeypatch):
    saved = {"weights": {"version": "7"}, "paused": True, "drained": ["a"], "roles": {"b": "prefill"}, "serial": 9}

    async def test(site):
        async def put(value):
            await site.ask(lambda etcd: etcd.put("control/state", json.dumps(value).encode()))

        await put({"version": 1, "desired": saved})
        bench = await site.router("running")
        assert bench.store.desired == Desired(wire.Weights("7"), None, True, ("a",), False, {"b": "prefill"}, serial=9)
        await put({"version": 3})
        assert "it has version 3" in str(await result(bench.call(bench.fleet.control.resume())))
        with pytest.raises(LaunchError, match=r"it has version 3.*--fresh"):
            await site.router("new")
        monkeypatch.setattr(etcd_store, "_LAUNCH_SECONDS", 0)
        site.etcd.kill()
        try:
            with pytest.raises(LaunchError, match=r"cannot read the fleet's state.*does not answer"):
                await site.router("new", fresh=True)
        finally:
            site.etcd.start(), site.etcd.wait()

    run(test)
