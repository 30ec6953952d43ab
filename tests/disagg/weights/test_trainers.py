"""Updates over gloo from a trainer that stays alive."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.disagg.weights.support import Weights, announcement, assert_serves, load, ok, refused, rows
from tests.disagg.weights.trainer import Remote, split, weights_of

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def joined(launched):
    with Remote(launched[0].url) as trainer:
        yield trainer, trainer.join()


@pytest.fixture
def trainer(joined):
    return joined[0]


def assert_aborted_with_a_row_for_each_token(reply):
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert [row[1] for row in reply["meta_info"]["output_token_logprobs"]] == reply["output_ids"]


def test_slime(fleet, trainer, new):
    assert_aborted_with_a_row_for_each_token(trainer.slime(new.folder))
    assert_serves(fleet, new, "1")


def test_miles(fleet, trainer, old, new):
    assert_aborted_with_a_row_for_each_token(trainer.miles(new.folder))
    assert_serves(fleet, new, "2")
    trainer.miles_0_0_2(old.folder)
    assert_serves(fleet, old, "3")


def test_areal(fleet, trainer, old, new):
    assert_aborted_with_a_row_for_each_token(trainer.areal(new.folder))
    assert_serves(fleet, new, "0")
    trainer.areal_from_disk(old.folder)
    assert_serves(fleet, old, "0")


def test_old_weights_serve_under_their_own_label_until_the_update_ends(fleet, trainer, old, new):
    for bucket in split(new.names, 2):
        ok(fleet, "/begin_weight_update")
        assert trainer.send(new.folder, bucket)[1]["weight_version"] == "0"
        assert ok(fleet, "/update_weight_version", {"new_version": "1"})["weight_version"] == "0"
        assert_serves(fleet, old, "0")
    assert ok(fleet, "/end_weight_update")["weight_version"] == "1"
    assert_serves(fleet, new, "1")


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"load_format": "flattened_bucket"}])
def test_a_call_with_every_tensor_is_an_update_by_itself(fleet, trainer, new, options):
    status, reply = trainer.send(new.folder, new.names, weight_version="1", **options)
    assert (status, reply["weight_version"]) == (200, "1")
    assert_serves(fleet, new, "1")


def test_tensors_that_are_left_out_keep_their_values(fleet, trainer, old, new, edited):
    some, rest = split(new.names, 2)
    folder = edited(old.folder, {name: value for name, value in weights_of(new.folder).items() if name in some})
    load(fleet, folder, "mixed")
    mixed = Weights(folder, rows(fleet))
    assert mixed.rows not in (old.rows, new.rows)
    load(fleet, old.folder, "0")

    ok(fleet, "/pause_generation")
    trainer.send(new.folder, some, weight_version="1")
    ok(fleet, "/continue_generation")
    assert_serves(fleet, mixed, "1")
    trainer.send(new.folder, rest, weight_version="2")
    ok(fleet, "/end_weight_update")
    assert_serves(fleet, new, "2")


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        ({"name": "model.nrom.weight", "shape": [48]}, "no tensor model.nrom.weight"),
        ({"name": NORM, "shape": [3, 100000]}, "has shape [3, 100000]"),
        ({"name": NORM, "shape": [48], "dtype": "int32"}, "is int32"),
        ({"name": NORM, "shape": [48], "load_format": "delta"}, "load_format is not supported"),
    ],
)
def test_a_bad_bucket_is_received_and_spoils_its_update(fleet, trainer, old, new, tensor, reason):
    before, after = split(new.names, 2)
    ok(fleet, "/pause_generation")
    assert trainer.send(new.folder, before, weight_version="1")[0] == 200
    refused(trainer.send_filled(**tensor), reason, "0")
    assert trainer.send(new.folder, after, weight_version="1")[0] == 200
    refused(fleet.post("/continue_generation"), reason, "0")
    assert_serves(fleet, old, "0")


@pytest.mark.parametrize(("change", "reason"), [({"dtypes": ["bf16"]}, "no dtype bf16"), ({"shapes": 1}, "shapes")])
def test_after_an_unreadable_bucket_only_a_whole_model_counts(fleet, trainer, old, new, change, reason):
    bad = announcement(new.folder, [NORM]) | change
    ok(fleet, "/pause_generation")
    refused(fleet.post("/update_weights_from_distributed", bad), reason, "0")
    trainer.send(new.folder, new.names[1:])
    refused(fleet.post("/end_weight_update"), reason, "0")

    refused(fleet.post("/update_weights_from_distributed", bad), reason, "0")
    trainer.send(new.folder, new.names, weight_version="1")
    ok(fleet, "/continue_generation")
    assert_serves(fleet, new, "1")


def test_an_update_that_the_workers_refuse_still_ends_the_pause(fleet, trainer, old):
    ok(fleet, "/pause_generation")
    assert trainer.send_filled(NORM, [48], float("inf"), weight_version="1")[0] == 200
    refused(fleet.post("/continue_generation"), NORM, "0")
    assert_serves(fleet, old, "0")


def test_weights_from_disk_replace_an_open_update(fleet, trainer, old, new):
    ok(fleet, "/pause_generation")
    trainer.send_filled(NORM, [48], weight_version="never")
    load(fleet, new.folder, "1")
    ok(fleet, "/continue_generation")
    assert_serves(fleet, new, "1")


def test_repeating_an_init_keeps_the_group(fleet, joined, new):
    trainer, init = joined
    ok(fleet, "/init_weights_update_group", init)
    assert trainer.send(new.folder, new.names, weight_version="1")[0] == 200
    assert_serves(fleet, new, "1")


def test_a_call_is_completed_though_its_client_hangs_up(fleet, trainer, new):
    body, address = json.dumps(announcement(new.folder, new.names) | {"weight_version": "1"}), urlsplit(fleet.url)
    head = f"POST /update_weights_from_distributed HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        trainer.send_unannounced(new.folder, new.names[:1])
    trainer.send_unannounced(new.folder, new.names[1:])
    fleet.wait_until(lambda: {worker["weight_version"] for worker in fleet.workers()} == {"1"})
    assert_serves(fleet, new, "1")


def test_groups_send_at_once_and_one_may_hold_several_fleets(fleet, impatient, trainer, new):
    trainer.join("both", others=[impatient.url])
    trainer.send(new.folder, new.names, group="both", others=[impatient.url], weight_version="1")
    assert_serves(fleet, new, "1")
    assert_serves(impatient, new, "1")

    first, last = split(new.names, 2)
    ok(fleet, "/pause_generation")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ok, fleet, "/update_weights_from_distributed", announcement(new.folder, first))
        trainer.send_unannounced(new.folder, first[:1])
        assert trainer.send(new.folder, last, group="both", others=[impatient.url], weight_version="2")[0] == 200
        ending = pool.submit(ok, fleet, "/continue_generation")
        trainer.send_unannounced(new.folder, first[1:])
        assert held.result()["success"] and ending.result()["weight_version"] == "2"
    assert_serves(fleet, new, "2")
    ok(impatient, "/end_weight_update"), ok(impatient, "/destroy_weights_update_group", {"group_name": "both"})


def test_a_partial_update_needs_every_stage_alive(fleet, trainer, old, new):
    first, _ = split(new.names, 2)
    trainer.join("stage")
    ok(fleet, "/pause_generation")
    trainer.send(new.folder, first, weight_version="1")
    trainer.vanish("stage")
    refused(fleet.post("/continue_generation"), "group stage was lost", "0")
    assert_serves(fleet, old, "0")

    trainer.join("stage")
    ok(fleet, "/pause_generation")
    trainer.send(new.folder, first, group="stage", weight_version="1")
    ok(fleet, "/destroy_weights_update_group", {"group_name": "stage"})
    refused(fleet.post("/continue_generation"), "it was destroyed", "0")
    assert_serves(fleet, old, "0")


def test_a_continue_does_not_commit_half_of_an_update_that_was_begun(fleet, trainer, old, new):
    ok(fleet, "/pause_generation"), ok(fleet, "/begin_weight_update")
    trainer.send(new.folder, new.names[:3], weight_version="1")
    refused(fleet.post("/continue_generation"), f"has 3 of {len(new.names)} tensors", "0")
    assert_serves(fleet, old, "0")
    trainer.send(new.folder, new.names[3:], weight_version="1")
    ok(fleet, "/end_weight_update")
    assert_serves(fleet, new, "1")


def test_a_continue_does_not_commit_the_start_of_a_step_like_the_last(fleet, trainer, old, new):
    first, rest = split(new.names, 2)
    trainer.send(old.folder, new.names)
    ok(fleet, "/pause_generation")
    trainer.send(new.folder, first, weight_version="1")
    refused(fleet.post("/continue_generation"), "stays open", "0")
    assert_serves(fleet, old, "0")
    trainer.send(new.folder, rest, weight_version="1")
    ok(fleet, "/continue_generation")
    assert_serves(fleet, new, "1")

    for version, end in (("2", "/end_weight_update"), ("3", "/continue_generation")):  # told once, it may send less
        ok(fleet, "/pause_generation")
        trainer.send(new.folder, first, weight_version=version)
        assert ok(fleet, end)["weight_version"] == version


def test_a_continue_during_a_bucket_of_the_first_step_commits_nothing(fleet, trainer, old, new):
    first, rest = split(new.names, 2)
    ok(fleet, "/pause_generation")
    address = urlsplit(fleet.url)
    with ThreadPoolExecutor() as pool, closing(HTTPConnection(address.netloc, timeout=60)) as operator:
        call = pool.submit(ok, fleet, "/update_weights_from_distributed", announcement(new.folder, first))
        trainer.send_unannounced(new.folder, first[:1])
        operator.request("POST", "/continue_generation")
        fleet.get("/health")  # the router has read the earlier call by now
        trainer.send_unannounced(new.folder, first[1:])
        reply = operator.getresponse()
        refused([reply.status, json.load(reply)], "stays open", "0")
        assert call.result()["success"]
    assert_serves(fleet, old, "0")
    trainer.send(new.folder, rest, weight_version="1")
    assert_serves(fleet, new, "1")


def test_the_rest_of_an_update_that_was_refused_at_its_end_is_no_update(fleet, trainer, old, new):
    ok(fleet, "/pause_generation"), ok(fleet, "/begin_weight_update")
    refused(trainer.send_filled(NORM, [47]), "shape", "0")
    refused(fleet.post("/end_weight_update"), "shape", "0")
    trainer.send(new.folder, new.names[1:], weight_version="1")
    refused(fleet.post("/continue_generation"), "shape", "0")
    assert_serves(fleet, old, "0")


def test_a_restarted_trainer_replaces_a_whole_update_that_was_never_ended(fleet, trainer, old, new):
    trainer.join("again")
    ok(fleet, "/pause_generation")
    trainer.send(old.folder, old.names, group="again", weight_version="never")
    trainer.vanish("again")
    trainer.join("again")
    for bucket in split(new.names, 3):
        trainer.send(new.folder, bucket, group="again", weight_version="1")
    ok(fleet, "/continue_generation"), ok(fleet, "/destroy_weights_update_group", {"group_name": "again"})
    assert_serves(fleet, new, "1")


def test_destroying_a_group_frees_a_call_that_waits_in_it(fleet, trainer, old, new):
    trainer.join("stuck")
    with ThreadPoolExecutor() as pool:
        body = announcement(new.folder, new.names, "stuck")
        call = pool.submit(fleet.post, "/update_weights_from_distributed", body)
        trainer.send_unannounced(new.folder, new.names[:1], "stuck")
        ok(fleet, "/destroy_weights_update_group", {"group_name": "stuck"})
        refused(call.result(), "it was destroyed", "0")
    assert_serves(fleet, old, "0")
