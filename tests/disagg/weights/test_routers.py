"""Control calls in a fleet of two real routers, which share a real etcd. Each process is as if on its own host."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.disagg.weights.support import POOL, announcement, assert_serves, load, ok, refused, rows
from tests.disagg.weights.trainer import Remote, split
from tests.etcd import EtcdCluster
from tests.routers import Routers
from tests.served import ALL_REMOTE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def etcd():
    with EtcdCluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared(etcd, old):
    with Routers(old.folder, f"{etcd.url}?lease=5", 2, "--bucket-timeout", 300, "--worker-timeout", 60) as fleet:
        fleet.start_worker(*POOL, *ALL_REMOTE), fleet.start_worker(*POOL, *ALL_REMOTE)
        fleet.wait_for("ready", "ready")
        yield fleet


@pytest.fixture
def site(shared, old):
    shared.wait_for("ready", "ready")
    for router in shared.routers:
        router.post("/continue_generation")
    load(shared.routers[0], old.folder, "0")
    return shared


def column(router, name):
    return {worker["id"]: worker[name] for worker in router.workers()}


def test_two_routers_that_race_to_update_leave_one_version_everywhere(site, old, new):
    for attempt in range(3):
        weights = {f"old {attempt}": old, f"new {attempt}": new}
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(load, site.routers, (old.folder, new.folder), weights))
        (version,) = {router.get("/get_weight_version").json()["weight_version"] for router in site.routers}
        for router in site.routers:
            assert_serves(router, weights[version], version)


def test_a_pause_an_update_and_a_continue_may_each_reach_another_router(site, new):
    first, second = site.routers
    ok(first, "/pause_generation")
    assert second.get("/ready").status_code == 503
    load(second, new.folder, "1"), ok(first, "/update_weight_version", {"new_version": "2"})
    ok(second, "/continue_generation")
    assert_serves(first, new, "2")


def test_a_drain_and_a_role_hold_on_the_other_router_and_change_no_reply(site, old):
    first, second = site.routers
    one, other = column(first, "role")
    ok(first, "/drain_worker", {"id": one})
    assert column(second, "state") == {one: "draining", other: "ready"}
    refused(second.post("/set_worker_role", {"id": other, "role": "prefill"}), "no other worker could decode", "0")
    ok(second, "/undrain_worker", {"id": one}), ok(second, "/set_worker_role", {"id": other, "role": "prefill"})
    assert column(first, "role") == {one: "null", other: "prefill"}
    ok(first, "/set_worker_role", {"id": one, "role": "decode"}), ok(first, "/flush_cache")
    assert_serves(first, old, "0")
    first.wait_until(lambda: first.metric("baton_kv_transfer_bytes_total") > 0)
    for worker in (one, other):
        ok(second, "/set_worker_role", {"id": worker, "role": "null"})
    assert first.post("/undrain_worker", {"id": "nobody"}).status_code == 404
    assert first.post("/set_worker_role", {"id": one, "role": "both"}).json()["error"]["param"] == "role"


def test_draining_a_worker_that_holds_up_an_update_lets_that_end(site, etcd, new):
    (first, second), stuck = site.routers, site.workers[0].process
    (id,) = [id for id, pid in column(first, "worker_pid").items() if pid == stuck.pid]
    with ThreadPoolExecutor(1) as pool:
        stuck.send_signal(signal.SIGSTOP)
        try:
            update = pool.submit(load, first, new.folder, "1")
            first.wait_until(lambda: b'"staging"' in etcd.get("/baton/control/state"))
            ok(first, "/drain_worker", {"id": id}), update.result(60)
            assert column(first, "state")[id] == "draining"  # and not lost for its silence
        finally:
            stuck.send_signal(signal.SIGCONT)
            second.post("/undrain_worker", {"id": id})
    site.wait_for("ready", "ready")
    assert set(column(second, "weight_version").values()) == {"1"}


def test_a_trainers_update_stays_with_one_router_and_is_never_half_applied(site, old, new):
    (first, second), (start, middle, rest) = site.routers, split(new.names, 3)
    with Remote(first.url) as trainer:
        trainer.join()
        refused(second.post("/update_weights_from_distributed", announcement(new.folder, start)), "not in group", "0")
        refused(list(trainer.send(new.folder, middle)), "went to a router that could not take it", "0")
        refused(first.post("/end_weight_update"), "discarded", "0")

        ok(second, "/pause_generation")
        assert trainer.send(new.folder, start)[0] == 200
        for path in ("/continue_generation", "/end_weight_update", "/begin_weight_update"):
            refused(second.post(path), f"open on the router at {first.url}", "0")
        refused(second.post("/update_weights_from_distributed", announcement(new.folder, middle)), first.url, "0")
        trainer.send(new.folder, rest)
        refused(first.post("/continue_generation"), "went to a router that could not take it", "0")
        assert_serves(second, old, "0")

        trainer.call_at(second.url), trainer.join("stage"), ok(first, "/pause_generation")
        assert trainer.send(new.folder, start, group="stage")[0] == 200
        trainer.call_at(first.url)
        refused(list(trainer.send(new.folder, middle + rest)), f"open on the router at {second.url}", "0")
        refused(second.post("/continue_generation"), "discarded", "0")

        ok(second, "/pause_generation")
        for names in (start, middle, rest):
            assert trainer.send(new.folder, names, weight_version="1")[0] == 200
        ok(first, "/end_weight_update"), ok(second, "/continue_generation")
        assert_serves(second, new, "1")


def test_without_etcd_serving_goes_on_and_control_calls_get_a_503(site, etcd, old, new):
    first, second = site.routers
    etcd.kill()
    try:
        calls = {"/pause_generation": None, "/update_weights_from_disk": {"model_path": str(new.folder)}}
        for path, body in calls.items():
            response = first.post(path, body)
            assert (response.status_code, response.json()["error"]["code"]) == (503, "store_unavailable")
            assert "does not answer" in response.json()["message"]
        assert rows(first) == rows(second) == old.rows
    finally:
        etcd.start(), etcd.wait()
    second.wait_until(lambda: second.post("/update_weight_version", {"new_version": "1"}).status_code == 200)
    assert_serves(first, old, "1")


def test_a_router_that_froze_with_the_lock_changes_nothing_when_it_wakes(site, etcd, old, new):
    (first, second), worker = site.routers, site.workers[0].process
    with ThreadPoolExecutor(1) as pool:
        worker.send_signal(signal.SIGSTOP)  # so that the update cannot end before its router is frozen
        try:
            late = pool.submit(first.post, "/update_weights_from_disk", {"model_path": str(old.folder)})
            first.wait_until(lambda: b'"staging"' in etcd.get("/baton/control/state"))
            first.process.send_signal(signal.SIGSTOP)
            worker.send_signal(signal.SIGCONT)
            load(second, new.folder, "1")
        finally:
            worker.send_signal(signal.SIGCONT), first.process.send_signal(signal.SIGCONT)
        assert late.result().status_code == 503 and "lost its lease" in late.result().text
    site.wait_for("ready", "ready")
    assert_serves(first, new, "1"), assert_serves(second, new, "1")


def test_a_pause_whose_router_has_gone_ends_after_the_trainers_silence_and_no_sooner(etcd, old):
    with Routers(old.folder, f"{etcd.url}/patience", 2, "--trainer-timeout", 1) as fleet:
        first, second = fleet.routers
        time.sleep(1)  # the second router has heard no trainer for that long already
        began = time.monotonic()
        ok(first, "/pause_generation")
        first.stop()
        second.wait_until(lambda: b'"paused"' not in etcd.get("/patience/control/state"))
        assert time.monotonic() - began > 1


def test_everything_outlives_a_restart_of_all_and_the_router_that_staged_the_weights(site, etcd, old, new):
    first, second = site.routers
    load(first, new.folder, "1"), ok(first, "/pause_generation")
    ok(second, "/drain_worker", {"id": (drained := first.workers()[0]["id"])})
    with Remote(first.url) as trainer:
        trainer.join()
        assert trainer.send(old.folder, old.names[:2])[0] == 200
        site.kill_router(0), site.kill_router(1), etcd.kill()
    shutil.rmtree(Path(site.folder, "weights0"))
    etcd.start(), etcd.wait()
    second = site.start_router(1)
    site.wait_for("draining", "ready")
    assert (column(second, "state")[drained], second.get("/ready").status_code) == ("draining", 503)

    for worker in site.workers:
        worker.stop()
    worker, first = site.start_worker(*POOL), site.start_router(0)
    site.wait_for("ready")
    first.wait_until(lambda: len(etcd.keys("/baton/control/routers/")) == 2)
    refused(first.post("/continue_generation"), "its router was lost, or gave it up; generation continues", "1")
    assert_serves(first, new, "1"), assert_serves(second, new, "1")

    first.stop(), second.stop()
    first = site.start_router(0, "--fresh")
    assert worker.process.wait(60) == 1 and "from before a --fresh launch" in worker.log()
    assert first.get("/get_weight_version").json()["weight_version"] == "default"
    first.wait_until(lambda: not list(Path(site.folder, "weights0").iterdir()))
