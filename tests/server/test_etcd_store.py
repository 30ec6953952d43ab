"""Stored responses in a real etcd."""

import asyncio
import random
import uuid

import pytest

from disagg.etcd import Address, Etcd
from server.store import sweeper
from server.store.etcd import EtcdResponses
from server.store.interface import MOST_AT_ONCE, Stored, StoreError, Turn
from server.store.layout import FIRST_PIECE_BYTES, Place
from tests.etcd import EtcdCluster
from tests.server.dialects import served_model
from tests.server.mocked import mocked_fleet
from tests.server.routes.played import Router

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]

PATH, LIMIT = "/v1/responses", 2 << 20


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def cluster():
    with EtcdCluster(1, "--quota-backend-bytes", 8 * LIMIT) as cluster:
        yield cluster


@pytest.fixture
async def stores(cluster):
    """Makes one for each router, all of one fleet."""
    address, made = Address.parse(f"{cluster.url}/{uuid.uuid4().hex}"), []

    def make(limit=1 << 28):
        made.append(EtcdResponses(Etcd(address), limit))
        return made[-1]

    make.etcd = Etcd(address)
    yield make
    for each in *made, make.etcd:
        await each.close()


async def contents(stores, prefix="responses/"):
    return (await stores.etcd.transact([], [stores.etcd.reading(prefix)])).entries


async def swept(store):
    async with store._sweeper._lock:
        await store._sweeper._sweep()


async def put(store, before=None, size=10, caller=b""):
    """Its bytes cannot be compressed."""
    turn = Turn(f"resp_{uuid.uuid4().hex}", before, [random.randbytes(size)], [b"said", random.randbytes(4)])
    await store.put(caller, Stored(turn.id.encode(), turn))
    return turn


async def test_a_conversation_is_read_anywhere_and_each_turn_is_kept_once(stores):
    routers, turns = [stores(), stores()], [None]
    for at in range(count := MOST_AT_ONCE + 3):
        turns.append(await put(routers[at % 2], turns[-1], 1000))
    for turn in turns[1], *turns[-3:]:
        assert (await stores().turn(b"", turn.id)).conversation() == turn.conversation()
        assert await stores().response(b"", turn.id) == turn.id.encode()
    ids = [turns[1].id, turns[2].id]
    assert await routers[0].outputs(b"", [*ids, "resp_" + "0" * 32]) == {each.id: each.output for each in turns[1:3]}
    assert sum(len(entry.value) for entry in (await contents(stores)).values()) < 2000 * count


async def test_nothing_is_found_with_another_key_or_an_id_that_names_a_prefix(stores):
    turn = await put(store := stores(), caller=b"mine")
    for caller, id in (b"other", turn.id), (b"mine", ""), (b"mine", turn.id + "/"), (b"mine", turn.id + "\n"):
        assert not any([await ask(caller, id) for ask in (store.response, store.turn, store.delete)])
        assert not await store.outputs(caller, [id])
    assert await store.turn(b"mine", turn.id)


async def test_a_response_that_nothing_goes_on_from_is_deleted_whole_with_no_sweep(stores):
    store, asked = stores(), []
    store._sweeper.sweep_soon = lambda: asked.append(True)
    kept, lone = await put(store), await put(store)
    asked.clear()
    assert await store.delete(b"", lone.id) and not asked
    assert {key.split("/")[-2 if "index" in key else -3] for key in await contents(stores)} == {kept.id}
    for turn in kept, await put(store, kept):  # each may be the other's last holder
        asked.clear()
        assert await store.delete(b"", turn.id) and asked


async def test_writes_end_the_rest_after_a_sweep(stores, monkeypatch):
    monkeypatch.setattr(sweeper, "_REST", 1e9)
    store = stores(LIMIT)
    for _ in range(2):
        await put(store, size=LIMIT // 32)
        async with asyncio.timeout(30):
            while store._sweeper._unswept or store._sweeper._lock.locked():
                await asyncio.sleep(0.005)


@pytest.mark.slow
async def test_a_deleted_turn_stays_only_while_another_goes_on_from_it(stores):
    first = await put(store := stores())
    second = await put(store, first)
    assert [await store.delete(b"", first.id) for _ in range(2)] == [True, False]
    await swept(store)
    assert not (
        await store.response(b"", first.id) or await store.turn(b"", first.id) or await store.outputs(b"", [first.id])
    )
    assert (await store.turn(b"", second.id)).conversation() == second.conversation()
    await store.delete(b"", second.id)
    while await contents(stores):
        await asyncio.sleep(0.02)
    third = await put(store, second)  # its request had read the conversation before
    fourth = await put(store, third)
    assert (await store.turn(b"", fourth.id)).conversation() == fourth.conversation()


@pytest.mark.slow
async def test_a_sweep_spares_a_turn_that_was_gone_on_from_after_its_scan(stores, monkeypatch):
    store, other, loop, doomed, later = stores(), stores(), asyncio.get_running_loop(), sweeper._doomed, []
    store._sweeper.sweep_soon = other._sweeper.sweep_soon = lambda: None
    second = await put(store, first := await put(store))
    for turn in first, second, await put(store, second):  # the last goes at once, and the others wait for a sweep
        await store.delete(b"", turn.id)

    def race(*arguments):
        found = doomed(*arguments)
        assert len(found) == 2
        later.append(asyncio.run_coroutine_threadsafe(put(other, second), loop).result(30))
        return found

    monkeypatch.setattr(sweeper, "_doomed", race)
    monkeypatch.setattr(sweeper, "_DELETIONS", 1)
    await swept(store)
    assert (await store.turn(b"", later[0].id)).conversation() == later[0].conversation()


@pytest.mark.slow
async def test_a_turn_may_be_larger_than_a_request_or_a_reply_of_etcd(stores):
    turn = await put(stores(), size=5 << 20)
    for size in range(FIRST_PIECE_BYTES - 200, FIRST_PIECE_BYTES, 25):
        turn = await put(stores(), turn, size)
    assert (await stores().turn(b"", turn.id)).conversation() == turn.conversation()
    with pytest.raises(StoreError, match=f"the limit is {LIMIT // 8}"):
        await put(stores(LIMIT), size=LIMIT // 8)
    await stores.etcd.transact([], [stores.etcd.deleting("responses/")])


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda data: b"\x02" + data[1:], "has format 2"), (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "is damaged")],
)
async def test_what_cannot_be_read_is_an_error_and_what_is_half_written_is_not_there(stores, change, words):
    turn = await put(store := stores())
    ((key, entry),) = (await contents(stores, Place.of(b"", turn.id).data("input"))).items()
    await stores.etcd.put(key, change(entry.value))
    with pytest.raises(StoreError, match=words):
        await store.turn(b"", turn.id)
    await stores.etcd.put(key, entry.value[:-5])
    assert await store.turn(b"", turn.id) is None


@pytest.mark.slow
async def test_routers_can_write_more_than_the_quota_and_keep_another_keys_and_a_used_response(stores):
    routers = [stores(LIMIT), stores(LIMIT)]
    quiet, root = await put(routers[0], caller=b"quiet"), await put(routers[0])

    async def flood(store):
        for at in range(6 * LIMIT // 250_000):
            last = await put(store, root if at % 3 == 0 else None, 250_000)
        return last

    lasts = await asyncio.gather(*map(flood, routers))
    assert LIMIT / 2 < sum(len(entry.value) for entry in (await contents(stores)).values()) < 1.4 * LIMIT
    assert await routers[1].turn(b"quiet", quiet.id) and await routers[1].response(b"", root.id)
    assert any([await routers[0].turn(b"", each.id) for each in lasts])
    await stores.etcd.put("control", b"still works")


@pytest.mark.slow
async def test_nothing_more_is_stored_while_etcd_is_too_full(stores, monkeypatch):
    first = await put(store := stores())
    monkeypatch.setattr(sweeper, "MOST_ETCD_BYTES", 1)
    await swept(store)
    with pytest.raises(StoreError, match="bytes in use"):
        await put(store)
    assert await store.turn(b"", first.id)
    monkeypatch.undo()
    await asyncio.gather(put(store), put(store))


@pytest.mark.slow
async def test_without_etcd_a_response_is_served_and_what_needs_the_store_says_so(cluster, stores, tmp_path):
    router = Router(served_model(tmp_path, "plain"), 0)
    router.service.store, http, body = stores(), router.http, {"input": "Hi", "seed": 1}
    first = (await http.post(PATH, json=body)).json()
    cluster.kill()
    try:
        whole, streamed = (await http.post(PATH, json=body)).json(), (await router.stream(PATH, body))[-1].data
        for response in whole, streamed["response"]:
            assert (response["status"], response["store"]) == ("completed", False)
        needs = {"store": True}, {"previous_response_id": first["id"]}, {"input": [{"id": first["output"][0]["id"]}]}
        refusals = [await http.post(PATH, json=body | fields) for fields in needs]
        refusals += [await http.request(method, f"{PATH}/{first['id']}") for method in ("GET", "DELETE")]
        assert {(each.status_code, each.json()["error"]["code"]) for each in refusals} == {(503, "store_unavailable")}
        failed = (await router.stream(PATH, body | {"store": True}))[-1]
        assert "does not answer" in failed.data["response"]["error"]["message"]
    finally:
        cluster.start()
        cluster.wait()
    (completed,) = await router.stream(PATH, body | {"store": True}, failed.id)
    assert completed.data["sequence_number"] == failed.data["sequence_number"]
    for response in first, completed.data["response"]:
        assert (await http.get(f"{PATH}/{response['id']}")).json() == response


@pytest.mark.slow
def test_a_response_outlives_the_router_that_made_it(cluster, tiny):
    flags, body = ("--state-store", f"{cluster.url}/outlives"), {"max_output_tokens": 4, "ignore_eos": True}
    with mocked_fleet(tiny, *flags) as (other, _):
        with mocked_fleet(tiny, *flags) as (maker, _):
            first = maker.post(PATH, body | {"input": "One"}).json()
            maker.process.kill()
        assert other.get(f"{PATH}/{first['id']}").json() == first
        items = [{"role": "user", "content": "One"}, *first["output"], {"role": "user", "content": "Two"}]
        stored, resent = (
            other.post(PATH, body | fields).json()["usage"]["input_tokens"]
            for fields in ({"input": "Two", "previous_response_id": first["id"]}, {"input": items})
        )
        assert stored == resent > first["usage"]["input_tokens"] + 4
        assert other.http.delete(f"{other.url}{PATH}/{first['id']}").json()["deleted"]
