"""The saved state: whose it is, what a crash leaves, and what stays on the disk."""

import asyncio
import errno
import json
import os
import random
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from disagg import wire
from disagg.routing.desired import Desired, Origin
from disagg.routing.file_store import FileStore
from disagg.routing.stager import Stager
from disagg.routing.state_folder import open_store
from disagg.weights.store import WeightStore
from disagg.weights.tensors import Writer
from engine.errors import LaunchError
from engine.settings import Settings
from tests.garbage import damaged
from tests.mutations import SCALE

PAUSED = Desired(paused=True)
FILE = "0123456789abcdef" * 2
VERSION_1 = {
    "version": 1,
    "model_path": "org/model",
    "weights_dir": "/weights",
    "desired": {
        "weights": {"version": "7", "file": FILE, "digest": "d", "staged_at": 10, "labelled_at": 11},
        "origin": {"model": "m", "checkpoint": "c"},
        "paused": True,
        "drained": ["decode-3fa2c19b"],
        "has_buckets": True,
    },
}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with ExitStack() as cleanup:

        def launch(**flags):
            settings = Settings.of(**{"model_path": "org/model", "weights_dir": str(tmp_path / "weights"), **flags})
            opened = open_store(settings.state, settings.model.model_path, settings.http.port)
            store = cleanup.enter_context(closing(opened))
            store.begin()
            return store

        yield launch


def leave(store, desired):
    store.save(desired)
    store.close()
    return store.folder / "state.json"


def serve_update(store):
    staged = store.weights.create()
    store.save(Desired(wire.Weights("1", staged.id)))
    staged.release()
    return staged.path


def test_each_host_port_and_model_has_its_own_state(launch, monkeypatch):
    leave(launch(), PAUSED)
    assert launch(port=30001).desired == launch(model_path="other/model").desired == Desired()
    assert launch(host="0.0.0.0").desired == PAUSED
    monkeypatch.setattr("socket.gethostname", lambda: "shares-the-home")
    assert launch().desired == Desired()


def test_a_folder_is_the_same_model_however_it_is_spelled(launch, tmp_path, monkeypatch):
    (tmp_path / "my model").mkdir()
    leave(launch(model_path=str(tmp_path / "my model")), PAUSED)
    monkeypatch.chdir(tmp_path)
    assert launch(model_path="./my model/").desired == PAUSED


def test_two_routers_never_share_a_store(launch, tmp_path):
    url = (tmp_path / "a b").as_uri()
    assert launch(state_store=url).folder == tmp_path / "a b"
    with pytest.raises(LaunchError, match=f"another router keeps its state.*stop process {os.getpid()} on"):
        launch(state_store=url, port=1, fresh=True)


def test_servers_on_any_port_run_side_by_side_and_are_never_guessed_between(launch):
    first, second = launch(port=0), launch(port=0)
    first.save(Desired(drained=("a",))), leave(second, PAUSED)
    second = launch(port=0)
    assert second.desired == PAUSED
    first.close(), second.close()
    with pytest.raises(LaunchError, match="2 servers of this model"):
        launch(port=0)
    assert launch(port=0, fresh=True).desired == Desired()


@pytest.mark.parametrize("url", ["redis://host:6379", "/a/folder", "file://relative", "file://", "file:///dev/null/x"])
def test_a_store_that_cannot_be_used_is_refused_by_its_flag(launch, url):
    with pytest.raises(LaunchError, match="--state-store"):
        launch(state_store=url)


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_version_1_opens_whole(launch, prefix):
    leave(launch(), PAUSED).write_text(prefix + json.dumps(VERSION_1, indent=1), newline="\r\n")
    weights = wire.Weights("7", FILE, "d", 10, 11)
    assert launch().desired == Desired(weights, Origin("m", "c"), True, ("decode-3fa2c19b",), True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "cannot read"),
        (json.dumps(VERSION_1).encode()[:-20], "cannot read"),
        (json.dumps(VERSION_1).encode("utf-16"), "cannot read"),
        (b'{"version": 1}', "cannot read"),
        (json.dumps(VERSION_1).replace("paused", "pausee").encode(), "unknown field 'pausee'"),
        (json.dumps(VERSION_1).replace(": 10", f": {2**64}").encode(), "staged_at"),
        (b'{"version": 3, "other": 0}', "it has version 3"),
    ],
)
def test_a_file_that_cannot_be_read_stops_every_launch_but_a_fresh_one(launch, text, reason):
    (path := leave(launch(), PAUSED)).write_bytes(text)
    with pytest.raises(LaunchError, match=f"{reason}.*--fresh"):
        launch()
    assert path.read_bytes() == text
    assert launch(fresh=True).desired == Desired() and not path.exists()


def test_a_damaged_file_gives_all_that_was_saved_or_stops_the_launch(launch, tmp_path):
    desired = replace(msgspec.convert(VERSION_1["desired"], Desired), roles={"w": "prefill"}, adapters={"sql": FILE})
    whole, rng = (path := leave(launch(), desired)).read_bytes(), random.Random(0)
    settings, seen = Settings.of(weights_dir=str(tmp_path)).state, Counter()
    for _ in range(150 * SCALE):
        path.write_bytes(text := damaged(whole, rng))
        try:
            with closing(FileStore(path.parent, settings, "model")) as store:
                assert store.desired == desired and store.lost_weights, text
            seen["whole"] += 1
        except LaunchError as error:
            seen["valid JSON" if "its checksum" in str(error) else "refused"] += 1
        assert path.read_bytes() == text
    print(seen)
    assert len(seen) == 3


def test_a_link_to_a_state_that_is_gone_stops_the_launch(launch):
    (path := leave(launch(), PAUSED)).unlink()
    path.symlink_to("unmounted")
    with pytest.raises(LaunchError, match="cannot read"):
        launch()


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_write_that_is_cut_short_leaves_the_earlier_state_and_only_its_weights(launch, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    store = launch()
    kept, before = serve_update(store), store.desired
    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(os, "fsync", fail)
        staged = store.weights.create()
        store.save(replace(before, weights=wire.Weights("2", staged.id)))
    staged.release(), store.close()
    assert store.desired == launch().desired == before
    assert list(kept.parent.glob("*.safetensors")) == [kept]


def test_what_a_crash_left_between_two_writes_is_deleted_at_the_next_launch(launch):
    store = launch()
    kept = serve_update(store)
    (mark,) = kept.parent.glob("*.kept")
    for path in (kept, mark):
        path.with_name(path.name.replace(kept.stem, FILE)).touch()
    store.close()
    assert not launch().lost_weights and set(kept.parent.iterdir()) == {kept, mark}


def test_one_copy_is_kept_which_other_servers_spare_and_a_fresh_launch_deletes(launch, tmp_path):
    store = launch()
    earlier, kept = serve_update(store), serve_update(store)
    store.close()
    serve_update(other := launch(port=1, fresh=True)), leave(other, Desired())
    assert not earlier.exists() and list(kept.parent.glob("*.safetensors")) == [kept]

    moved = launch(weights_dir=str(tmp_path / "elsewhere"))
    assert f"pass --weights-dir {kept.parent}" in moved.lost_weights
    moved.close()
    launch(weights_dir=str(tmp_path / "elsewhere"), fresh=True).close()
    assert not [*kept.parent.iterdir(), *(tmp_path / "state/baton").iterdir()]


def test_a_launch_keeps_its_weights_though_a_cleaner_took_their_mark(launch):
    kept = serve_update(store := launch())
    store.close()
    (mark,) = kept.parent.glob("*.kept")
    mark.unlink()
    assert not launch().lost_weights and mark.exists()


def test_by_default_weights_are_where_a_reboot_leaves_them(monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    assert str(WeightStore(None).folder.parent) == "/var/tmp"


def test_an_update_and_its_mark_are_on_the_disk_before_the_state_names_them(launch, monkeypatch):
    store, synced = launch(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    staged = store.weights.create()
    Writer(staged.path, []).finish({})

    def update(file, version, abort_running, syncing):
        yield from syncing
        store.save(Desired(wire.Weights(version, file)))

    async def call(steps, staged):
        for _ in steps:
            await asyncio.sleep(0.001)

    fleet = SimpleNamespace(membership=None, control=SimpleNamespace(update=update))
    router = SimpleNamespace(fleet=fleet, weights=SimpleNamespace(store=store.weights), call=call, wake=lambda: None)
    asyncio.run(asyncio.wait_for(Stager(router, None, None)._serve(SimpleNamespace(staged=staged), "1", False), 30))
    staged.release()
    in_order = staged.path, store.weights.folder, store.folder / "state.json", store.folder
    assert synced == [path.stat().st_ino for path in in_order]


def test_a_named_store_holds_the_weights_too(launch, tmp_path):
    assert serve_update(launch(state_store=tmp_path.as_uri(), weights_dir=None)).parent == tmp_path / "weights"
