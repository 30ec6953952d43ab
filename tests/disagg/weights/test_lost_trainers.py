"""A trainer that dies or freezes never leaves half of its weights behind."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.disagg.weights.support import announcement, assert_serves, holds_one_copy, ok, receivers, refused
from tests.disagg.weights.trainer import Remote, split


def test_killed_inside_a_bucket_and_then_between_buckets(fleet, old, new, store):
    first, middle, _ = split(new.names, 3)
    ok(fleet, "/pause_generation")
    with Remote(fleet.url) as trainer, ThreadPoolExecutor() as pool:
        trainer.join()
        trainer.send(new.folder, first, weight_version="1")
        call = pool.submit(fleet.post, "/update_weights_from_distributed", announcement(new.folder, middle))
        trainer.send_unannounced(new.folder, middle[:2])
        trainer.kill()
        refused(call.result(), "group trainer", "0")
    refused(fleet.post("/continue_generation"), "discarded", "0")
    assert_serves(fleet, old, "0")

    ok(fleet, "/pause_generation")
    with Remote(fleet.url) as trainer:
        trainer.join()
        assert trainer.send(new.folder, first, weight_version="1")[0] == 200
    refused(fleet.post("/continue_generation"), "was lost", "0")
    assert_serves(fleet, old, "0")
    fleet.wait_until(lambda: holds_one_copy(store))


def test_a_restarted_trainer_must_start_over_and_its_whole_update_outlives_it(fleet, old, new):
    first, rest = split(new.names, 2)
    ok(fleet, "/pause_generation")
    with Remote(fleet.url) as trainer, Remote(fleet.url) as restarted:
        trainer.join()
        trainer.send(new.folder, first)
        trainer.kill()
        restarted.join()
        restarted.send(new.folder, rest)
        refused(fleet.post("/end_weight_update"), "another trainer took", "0")
        restarted.send(new.folder, new.names, weight_version="1")
    ok(fleet, "/continue_generation")
    assert_serves(fleet, new, "1")


@pytest.mark.slow
def test_a_silent_trainer_is_given_up(impatient, old, new):
    first, rest = split(new.names, 2)

    def announce_the_rest():
        return impatient.post("/update_weights_from_distributed", announcement(new.folder, rest))

    with Remote(impatient.url) as trainer:
        for silence in ("inside a bucket", "frozen", "between buckets"):
            trainer.join()
            ok(impatient, "/pause_generation")
            assert trainer.send(new.folder, first, weight_version="1")[0] == 200
            if silence == "inside a bucket":
                refused(announce_the_rest(), "silent for 2 s", "0")
            elif silence == "frozen":
                trainer.freeze()
            else:
                impatient.wait_until(lambda: impatient.get("/ready").status_code == 200)
            refused(impatient.post("/continue_generation"), "silent for 2 s", "0")
            assert not receivers(impatient)
            trainer.thaw()
            refused(announce_the_rest(), "silent for 2 s", "0")  # or the rest would be an update by itself
            assert_serves(impatient, old, "0")
            trainer.vanish("trainer")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a host without a GPU")
def test_nccl_without_a_gpu_is_refused_without_waiting_for_the_trainer(fleet):
    with socket.create_server(("127.0.0.1", 0)) as unanswered:
        body = {"master_address": "127.0.0.1", "master_port": unanswered.getsockname()[1]}
        response = fleet.post(
            "/init_weights_update_group", body | {"rank_offset": 1, "world_size": 2, "group_name": "gpu"}
        )
    refused(response, "no GPU with NCCL", "0")
