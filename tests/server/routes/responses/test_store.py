import asyncio
import hashlib
import json
import random

import pytest

from server.http import gate
from server.limits import MAX_BODY_BYTES, MAX_JSON_CONTAINERS
from server.store.interface import Stored, Turn
from server.store.ledger import Ledger


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_kept_until_it_is_deleted(server, stream):
    first = server.respond({"input": "One", "instructions": "Only once", "stream": stream}, "1")
    second = server.respond({"input": "Two", "previous_response_id": first["id"]}, "2")
    path = f"/v1/responses/{first['id']}"
    assert server.send("GET", path).json() == first
    assert server.send("DELETE", path).json() == {"id": first["id"], "object": "response", "deleted": True}
    assert [server.send(method, path).status_code for method in ("GET", "DELETE")] == [404, 404]
    server.respond({"input": "Three", "previous_response_id": second["id"], "store": False})
    turns = ["user: One", "assistant: 1", "user: Two", "assistant: 2", "user: Three", "assistant: "]
    assert server.prompt == "<turn>" + "<b><turn>".join(turns)
    server.send("DELETE", f"/v1/responses/{second['id']}")
    assert server.service.store._ledger.size == 0


@pytest.mark.parametrize(("owner", "other"), [("user", "admin"), ("admin", "user")])
def test_another_keys_response_is_as_if_it_did_not_exist(server, owner, other):
    response = server.post({"input": "Secret"}, key=owner).json()

    def statuses(key):
        bodies = {"input": "Go on", "previous_response_id": response["id"]}, {"input": [{"id": item["id"]}]}
        replies = [server.post(body, key=key) for body in bodies]
        replies += [server.send(method, f"/v1/responses/{response['id']}", key=key) for method in ("GET", "DELETE")]
        return [reply.status_code for reply in replies]

    (item,) = response["output"]
    assert (statuses(other), statuses(owner)) == ([400, 404, 404, 404], [200] * 4)


def keep(server, item):
    asyncio.run(
        server.service.store.put(hashlib.sha256(b"user").digest(), Stored(b"", Turn("resp_a", None, [], [item])))
    )


def test_references_cannot_multiply_a_stored_item_past_the_limit(server):
    keep(server, bytes(1 << 20))
    error = server.post({"input": [{"id": "msg_a_0"}] * 33}).json()["error"]
    assert error["param"] == "input" and f"the limit is {MAX_BODY_BYTES}" in error["message"]


def test_references_cannot_multiply_small_values_past_the_limit(server):
    item = json.dumps({"role": "assistant", "content": "", "unread": [{}] * (MAX_JSON_CONTAINERS // 4)}).encode()
    keep(server, item)
    refused = server.post({"input": [{"id": "msg_a_0"}] * 4})
    assert refused.status_code == 413 and f"more than {MAX_JSON_CONTAINERS} lists" in refused.text


def test_stored_items_take_room_among_the_open_bodies(server, monkeypatch):
    first = server.respond({"input": [{"role": "user", "content": "Hi", "unread": "a" * 2000}]})
    body = {"input": "Go on", "previous_response_id": first["id"]}
    monkeypatch.setattr(gate, "MAX_OPEN_BODY_BYTES", 3000)
    assert [server.post(body).status_code for _ in range(2)] == [200, 200]  # so the room was given back
    monkeypatch.setattr(gate, "MAX_OPEN_BODY_BYTES", 2000)
    assert server.post(body).status_code == 429


def test_the_least_recently_used_give_way():
    store = Ledger(limit=35_000)
    for id in "abcd":
        store.add(b"", Stored(bytes(10_000), Turn(id, None, [], [])))
        store.trim()
        store.get(b"", "a")
    assert [id for id in "abcd" if store.get(b"", id)] == ["a", "c", "d"]


def test_one_key_cannot_push_another_below_an_equal_share():
    store = Ledger(limit=65_000)
    for caller, ids in (b"quiet", "abcde"), (b"loud", "fghijklmnop"):
        for id in ids:
            store.add(caller, Stored(bytes(10_000), Turn(id, None, [], [])))
            store.trim()
    assert [id for id in "abcdefghijklmnop" if store.get(b"quiet", id) or store.get(b"loud", id)] == [*"cdenop"]


def test_the_bound_counts_each_turn_that_is_kept_once():
    """A request may outlast the response that it goes on from, so a turn can come back."""
    rng, store, made, most = random.Random(0), Ledger(limit=60_000), [], 0
    for id in map(str, range(300)):
        made.append(Turn(id, rng.choice([None, *made[-9:]]), [bytes(rng.randrange(2000))], []))
        store.add(b"", Stored(b"", made[-1]))
        store.trim()
        store.remove(b"", str(rng.randrange(len(made))))
        turns = [stored.turn for id in range(len(made)) if (stored := store.get(b"", str(id)))]
        most, expected, reached = max(most, len(turns)), 256 * len(turns), set()
        for turn in turns:
            while turn:
                reached.add(turn)
                turn = turn.before
        assert store.size == expected + sum(turn.size for turn in reached) <= 60_000
    assert 10 < most < 60


@pytest.mark.parametrize("item", [b"", b"[]", b'{"role": "king"}', b'{"a": ' + b"[" * 300])
def test_a_stored_item_that_cannot_be_read_is_refused_by_its_field(server, item):
    keep(server, item)
    for body, field in ({"input": [{"id": "msg_a_0"}]}, "input[0]"), ({"previous_response_id": "resp_a"}, ""):
        error = server.post(body).json()["error"]
        assert error["param"] == (field or "previous_response_id") and "cannot be read" in error["message"]
