"""What an operator or a trainer was told had succeeded outlives every process, or the fleet refuses to serve."""

import shutil
import socket
import tempfile
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.disagg.weights.support import POOL, assert_serves, load, ok, refused
from tests.disagg.weights.trainer import Remote, split, weights_of
from tests.fleet import LAUNCH_SECONDS, Command, Fleet

COLOCATED = (*POOL, "--prefill-workers", 0)


@pytest.fixture
def host(tmp_path):
    """The environment of a user who gives no flag for the state."""
    (tmp_path / "tmp").mkdir()
    return {
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "tmp"),
        "XDG_STATE_HOME": "",
        "BATON_WEIGHTS_DIR": "",
    }


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return "--port", free.getsockname()[1]


def kill_all(command):
    family = command.processes()
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                action(process)
    command.process.wait(30)


def refusal(*arguments, env):
    with Command(*arguments, env=env) as command:
        assert command.process.wait(LAUNCH_SECONDS) == 1
        assert "Traceback" not in command.log()
        return command.log()


@pytest.mark.slow
def test_serve_goes_on_with_its_weights_and_its_pause_until_a_fresh_launch(old, new, host, port, tmp_path):
    trained, flags = shutil.copytree(new.folder, tmp_path / "trained"), (*COLOCATED, *port)
    with Fleet(old.folder, *flags, env=host) as fleet, Remote(fleet.url) as trainer:
        load(fleet, old.folder, "1"), load(fleet, trained, "2")
        shutil.rmtree(trained)
        trainer.join()
        ok(fleet, "/pause_generation")
        assert trainer.send(old.folder, split(old.names, 2)[0])[0] == 200
        kill_all(fleet)
    with Fleet(old.folder, *flags, env=host) as fleet:
        assert (fleet.get("/get_weight_version").json()["weight_version"], fleet.get("/ready").status_code) == (
            "2",
            503,
        )
        refused(fleet.post("/update_weight_version", {"new_version": "3"}), "the router restarted", "2")
        refused(fleet.post("/continue_generation"), "the router restarted; generation continues", "2")
        assert_serves(fleet, new, "2")
        (mark,) = tmp_path.glob("tmp/*/*.kept")
        mark.unlink()  # as a cleaner does to an old file that is not locked
    assert len(list(tmp_path.glob("tmp/*/*.safetensors"))) == 1
    with Fleet(old.folder, *flags, "--fresh", env=host) as fleet:
        assert_serves(fleet, old, "default")
    assert not [*tmp_path.glob("tmp/baton-weights*/*"), *tmp_path.glob("home/.local/state/baton/*")]


@pytest.mark.slow
def test_serve_refuses_to_start_without_the_weights_or_from_another_checkpoint(old, new, host, port, tmp_path, edited):
    folder = edited(old.folder)
    command = "serve", "--model-path", folder, *COLOCATED, *port
    with Fleet(*command[2:], env=host) as fleet:
        load(fleet, new.folder, "1")
    edited(new.folder)  # as a trainer does that saves each step in one place
    with Fleet(*command[2:], env=host) as fleet:
        assert_serves(fleet, new, "1")

    edited(old.folder, {"model.norm.weight": weights_of(old.folder)["model.norm.weight"] * 2})
    log = refusal(*command, env=host)
    assert "not the one that the saved weights '1' were an update of" in log and "--fresh" in log

    (staged,) = tmp_path.glob("tmp/*/*.safetensors")
    edited(old.folder)
    staged.write_bytes(staged.read_bytes()[:-64] + bytes(64))  # the host lost power before it had all been written
    assert "their bytes differ; to discard" in refusal(*command, env=host)
    staged.unlink()
    assert "the updated weights '1'" in (log := refusal(*command, env=host)) and "--fresh" in log


@pytest.mark.slow
def test_a_router_remembers_weights_and_drains_and_a_fresh_one_takes_back_no_update(old, new, host, port):
    with ExitStack() as stack:
        endpoint = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/router"

        def router(*flags):
            flags = "--worker-endpoint", endpoint, *port, *flags
            return stack.enter_context(Fleet(old.folder, *flags, command="router", env=host))

        def worker():
            flags = "--model-path", old.folder, "--router", endpoint, *POOL
            return stack.enter_context(Command("worker", *flags, env=host))

        def wait_for(fleet, *states):
            fleet.wait_until(lambda: sorted(each["state"] for each in fleet.workers()) == [*states], LAUNCH_SECONDS)

        first, fleet = worker(), router()
        wait_for(fleet, "ready")
        load(fleet, new.folder, "1")
        ok(fleet, "/drain_worker", {"id": fleet.workers()[0]["id"]})
        kill_all(fleet)
        fleet = router()
        fleet.wait_until(fleet.workers)
        assert [each["state"] for each in fleet.workers()] == ["draining"]

        kill_all(fleet), kill_all(first)
        second, fleet = worker(), router()
        wait_for(fleet, "ready")
        assert_serves(fleet, new, "1")

        fleet.stop()
        fleet = router("--fresh")
        assert second.process.wait(60) == 1 and "from before the router's --fresh launch" in second.log()
        assert fleet.get("/get_weight_version").json()["weight_version"] == "default"


def test_a_server_that_can_save_nothing_serves_and_acknowledges_no_change(old, new, host, tmp_path):
    (tmp_path / "home").touch()  # unlike a folder's mode, this stops root too
    with Fleet(old.folder, *COLOCATED, env=host) as fleet:
        calls = {
            "/update_weights_from_disk": {"model_path": str(new.folder)},
            "/update_weight_version": {"new_version": "1"},
            "/drain_worker": {"id": fleet.workers()[0]["id"]},
            "/pause_generation": None,
        }
        for path, body in calls.items():
            refused(fleet.post(path, body), "--state-store", "default")
        ok(fleet, "/continue_generation")
        assert_serves(fleet, old, "default")
