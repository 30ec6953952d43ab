"""`baton status`, against real routers and workers."""

import json
import socket
from importlib.metadata import version

import pytest

from baton.cli import main
from tests.etcd import EtcdCluster
from tests.routers import Routers
from tests.server.mocked import HALTED, mocked_fleet
from tests.server.streams import open_stream

HERE = {"host": socket.gethostname(), "release": version("baton-serve"), "state": "ready", "weight_version": "default"}


@pytest.fixture
def status(capsys):
    def run(*arguments):
        code, said = main(["status", *map(str, arguments)]), capsys.readouterr()
        return said.err if code else json.loads(said.out) if "--json" in arguments else said.out

    return run


def test_it_shows_a_router_and_the_load_of_its_worker(tiny, status):
    with mocked_fleet(tiny, step_seconds=HALTED) as (fleet, _):
        with open_stream(fleet, "/generate", input_ids=[5]):
            fleet.wait_until(lambda: fleet.workers()[0]["running"])
            shown, text = status("--url", fleet.url, "--json"), status("--url", fleet.url)
        (router,), (worker,), name = shown["routers"], shown["workers"], fleet.workers()[0]["id"]
    assert (HERE | {"open_requests": 1}).items() <= router.items()
    assert {"id": name, "running": 1, "queued": 0, "backlog": 0, "ranks": 1}.items() <= worker.items()
    assert text.splitlines()[-1].split() == [name, "null", "-", "-", "ready", "1", "1", "0", "0", "0%", "default"]
    assert "refused" in status("--url", fleet.url)
    assert "hidden" not in status("--url", "http://user:hidden@127.0.0.1")


@pytest.mark.slow
def test_any_router_shows_them_all_to_whoever_has_the_key(tiny, status, tmp_path):
    (config := tmp_path / "server.yaml").write_text("api_key: sesame\nworker_timeout: 30\n")
    with EtcdCluster() as etcd, Routers(tiny, etcd.url, 2, "--config", config) as fleet:
        first, second = fleet.routers
        fleet.start_worker("--tp-size", 2)

        def shown():
            return status("--url", second.url, "--config", config, "--json")

        assert "401" in status("--url", first.url) and "--api-key" in status("--url", first.url, "--api-key", "wrong")
        first.wait_until(lambda: [(each["state"], each["ranks"]) for each in shown()["workers"]] == [("ready", 2)], 120)
        first.wait_until(lambda: {each["url"] for each in shown()["routers"]} == {first.url, second.url})
        assert all(HERE.items() <= each.items() for each in shown()["workers"])
        assert first.http.post(f"{first.url}/pause_generation", headers={"x-api-key": "sesame"}).status_code == 200
        assert shown()["paused"]
        etcd.kill()
        second.wait_until(lambda: "does not answer" in status("--url", second.url, "--api-key", "sesame"))


def test_a_workers_backlog_is_that_of_its_leading_ranks(status, monkeypatch):
    same = HERE | {"id": "p", "role": "prefill", "running": 0, "queued": 0, "pages_in_use": 0, "pages_total": 0}
    ranks = [same | {"rank": at, "leads": not at % 2, "backlog": pages} for at, pages in enumerate([30, 30, 7, 7])]
    info = {"served_model_name": "m", "weight_version": "", "paused": False, "store_is_reachable": True, "routers": []}
    monkeypatch.setattr("baton.cli.status.ask", lambda *_: json.dumps(info | {"workers": ranks}))
    heading, row = status().splitlines()[-2:]
    assert row[heading.index("BACKLOG") :].split()[0] == "37"
