"""Buckets that come as safetensors bytes."""

import asyncio
import base64
import pickle
import random
import socket

import pytest
import torch
from safetensors import deserialize
from safetensors.torch import save

from disagg.weights.errors import UpdateFailed
from disagg.weights.orders import Receive
from disagg.weights.upload import Upload
from engine.weights.header import STORED_DTYPES
from server.limits import MAX_BODY_BYTES
from tests.disagg.weights.support import assert_serves, ok, refused
from tests.disagg.weights.trainer import split, weights_of
from tests.garbage import damaged
from tests.mutations import SCALE

ROUTE, NORM = "/update_weights_from_tensor", "model.norm.weight"
ONE = save({NORM: torch.ones(48)})


def post(fleet, data, **query):
    return fleet.http.post(fleet.url + ROUTE, content=data, params=query)


def as_json(*entries, **fields):
    return {"serialized_named_tensors": [base64.b64encode(each).decode() for each in entries], **fields}


def buckets(weights, count):
    tensors = weights_of(weights.folder)
    return [save({name: tensors[name].float() for name in names}) for names in split(weights.names, count)]


def test_raw_and_base64_buckets_make_one_update(fleet, old, new):
    first, second = buckets(new, 2)
    assert "is held" in post(fleet, first, weight_version=1, flush_cache="false").json()["message"]
    assert_serves(fleet, old, "0")
    ok(fleet, ROUTE, as_json(second, second, weight_version="1", load_format=None))
    assert_serves(fleet, new, "1")


def test_a_raw_body_may_be_larger_than_any_other(fleet, new):
    ignored = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(MAX_BODY_BYTES // 4)}
    assert post(fleet, save(weights_of(new.folder) | ignored), weight_version=1).status_code == 200
    assert_serves(fleet, new, "1")


def test_the_last_resume_ends_a_step_that_leaves_tensors_out(fleet):
    ok(fleet, "/release_memory_occupation")
    assert post(fleet, ONE, weight_version=1).json()["weight_version"] == "0"
    assert ok(fleet, "/resume_memory_occupation")["weight_version"] == "1"


def test_the_last_resume_says_so_if_a_step_was_refused_or_stays_open(fleet, old, new):
    ok(fleet, "/sleep"), post(fleet, ONE[:-1])
    refused(fleet.post("/wake_up"), "the memory stays released", "0")
    ok(fleet, "/wake_up")
    assert_serves(fleet, old, "0")
    first, second = buckets(new, 2)
    post(fleet, first, weight_version=1), post(fleet, second, weight_version=1)
    ok(fleet, "/sleep"), post(fleet, first, weight_version=2)
    refused(fleet.post("/wake_up"), "stays open", "1")
    assert_serves(fleet, new, "1")
    assert post(fleet, second, weight_version=2).json()["weight_version"] == "2"


def test_a_begin_discards_what_an_earlier_trainer_posted(fleet, old, new):
    ok(fleet, "/begin_weight_update"), post(fleet, buckets(new, 2)[0], weight_version=1)
    ok(fleet, "/begin_weight_update"), ok(fleet, "/end_weight_update")
    assert_serves(fleet, old, "0")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(pickle.dumps([(NORM, [1.0])]), "a pickle, which could run code", id="pickle"),
        pytest.param(as_json(pickle.dumps(1), pickle.dumps(2)), "safetensors.torch.save", id="pickles in base64"),
        pytest.param({"serialized_named_tensors": ["?"]}, "is not base64", id="not base64"),
        pytest.param(as_json(ONE, save({NORM: torch.zeros(48)})), "entries that differ", id="shards"),
        pytest.param(ONE[:-1], "end before", id="short"),
        pytest.param(ONE + b"x", "more bytes", id="long"),
        pytest.param(ONE.replace(b"[48]", b"[47]"), "do not match its shape", id="header"),
        pytest.param(save({NORM: torch.ones(47)}), "expected [48]", id="shape"),
        pytest.param(save({NORM: torch.ones(48, dtype=torch.bool)}), "weights must be one of", id="dtype"),
    ],
)
def test_a_bad_bucket_is_refused_with_its_step(fleet, old, new, data, reason):
    ok(fleet, "/begin_weight_update"), post(fleet, buckets(new, 2)[0])
    refused(fleet.post(ROUTE, data) if isinstance(data, dict) else post(fleet, data), reason, "0")
    refused(fleet.post("/end_weight_update"), "discarded", "0")
    assert_serves(fleet, old, "0")


def test_a_damaged_upload_in_any_pieces_is_refused_or_gives_what_the_library_reads(tmp_path):
    async def received(data):
        async def chunks():
            cuts = sorted(rng.choices(range(len(data) + 1), k=3))
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                yield data[start:end]

        await (upload := Upload(chunks())).read_header()
        offsets = {each.name: 100 * index for index, each in enumerate(upload.tensors)}
        await upload.receive(Receive(upload.tensors, False, str(path), offsets))
        return {each.name: (each, path.read_bytes()[offsets[each.name] :]) for each in upload.tensors}

    async def fuzz():
        for _ in range(300 * SCALE):
            path.write_bytes(b"")
            try:
                ours = await received(data := damaged(whole, rng))
            except UpdateFailed:
                continue
            if all(each.dtype in STORED_DTYPES for each, _ in ours.values()):  # the schema refuses any other
                taken.append(theirs := dict(deserialize(data)))
                assert ours.keys() == theirs.keys()
                for name, (each, written) in ours.items():
                    assert (STORED_DTYPES[each.dtype], [*each.shape]) == (theirs[name]["dtype"], theirs[name]["shape"])
                    assert written.startswith(theirs[name]["data"])

    rng, path, taken = random.Random(0), tmp_path / "staged", []
    whole = save({"a": torch.arange(6.0).view(2, 3), "empty": torch.ones(0, 2), "b": torch.arange(5).bfloat16()})
    asyncio.run(fuzz())
    print(len(taken), "taken")
    assert 20 * SCALE < len(taken) < 150 * SCALE


@pytest.mark.slow
def test_a_router_serves_on_after_damaged_uploads(fleet, old):
    rng, statuses = random.Random(0), []
    for _ in range(60 * SCALE):
        ok(fleet, "/begin_weight_update")  # which discards what came before
        data = damaged(ONE[:90], rng) + ONE[90:]
        response = post(fleet, data) if rng.random() < 0.5 else fleet.post(ROUTE, as_json(data))
        statuses.append(response.status_code)
    ok(fleet, "/begin_weight_update"), ok(fleet, "/end_weight_update")
    print({each: statuses.count(each) for each in set(statuses)})
    assert set(statuses) == {200, 400}
    assert_serves(fleet, old, "0")


def test_a_trainer_that_hangs_up_midway_commits_nothing(fleet, store, old, new):
    (data,), (host, port) = buckets(new, 1), fleet.url.removeprefix("http://").split(":")
    cuts, files = fleet.log().count("cut short"), set(store.glob("*.safetensors"))
    with socket.create_connection((host, int(port))) as link:
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(data)}\r\n\r\n"
        link.sendall(head.encode() + data[:-10])
        fleet.wait_until(lambda: set(store.glob("*.safetensors")) - files)
    fleet.wait_until(lambda: fleet.log().count("cut short") > cuts)
    refused(fleet.post("/end_weight_update"), "discarded", "0")
    assert_serves(fleet, old, "0")


@pytest.mark.slow
def test_silence_never_commits_a_part_of_a_model(impatient, old, new):
    earlier = len(impatient.log())
    ok(impatient, "/sleep")
    post(impatient, buckets(new, 2)[0], weight_version=1)
    impatient.wait_until(lambda: "ending the update: the trainer was silent" in impatient.log()[earlier:])
    refused(impatient.post("/wake_up"), "discarded: the trainer was silent", "0")
    ok(impatient, "/wake_up")
    assert_serves(impatient, old, "0")
