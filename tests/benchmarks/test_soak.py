"""A short soak and a few rounds of chaos pass, and their checks refuse what is wrong."""

import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from select import select
from subprocess import PIPE
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import chaos
from benchmarks.replicated.members import Program
from benchmarks.soak import leftovers
from benchmarks.soak.checkpoints import write_models, write_tiny_model
from benchmarks.soak.clients import excuse
from benchmarks.soak.explain import CROSSED, KEPT, Leg, check_choice
from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import Fleet, Node, check_log
from benchmarks.soak.history import Timeline, Version, Window
from benchmarks.soak.replies import Choice, Refused, Span, Token
from benchmarks.soak.resources import Trend, check_flat
from benchmarks.soak.schedule import prove, soak
from engine.device.cpu import CpuDevice
from engine.device.cpu.busy_flags import busy_flags_path
from engine.machine.shared_files import SharedFiles

OLD, NEW, IN_PLACE = Version("default", 0), Version("v1", 1), Version("v1", 1, in_place=True)
LENGTH = 6


@pytest.mark.slow
def test_everything_at_once_loses_no_request_changes_no_reply_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.soak.fleet.PATIENCE_SECONDS", 120)  # so a hang is named before pytest's limit
    models = write_models(tmp_path, None, "int4")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, soak(Path(folder), models, seed=1) as run:
        run.do_everything_once()
        totals = run.totals()
        run.stop()
    assert min(totals[name] for name in (f"{KEPT}, /v1/completions", "kills, router", "releases", "adapters unloaded"))
    assert {owner.partition(",")[0] for owner, _ in run.resources.series} >= {"router-0", "prefill", "decode-0"}


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3.5", "gemma3"])
def test_a_few_rounds_of_chaos_lose_no_stream_and_change_no_token(tmp_path, family):
    totals = chaos.run(write_tiny_model(tmp_path / "model", family), tmp_path / "log", rounds=4, new_tokens=200)
    assert min(totals[name] for name in ("kills, decode", "freezes", "failovers", "KV bytes transferred"))
    assert totals["accepted drafts"]


class Plain:
    """A token's id has its place, its checkpoint, and where it began to use earlier KV. The third is forced."""

    def whole(self, version):
        return reply_of(Leg(version, 0))

    def go_on(self, legs, ids):
        version, start, keeps_kv = legs[-1]
        for at in range(start, LENGTH):
            id = at + (10 * version.checkpoint + 100 * start * keeps_kv) * (at != 2)
            yield Token(id, -1.0, mask=[1, 2]), ("length", None) if at == LENGTH - 1 else None

    def spell(self, ids):
        return "".join(f"{id} " for id in ids)


def reply_of(*legs, **fields):
    tokens = []
    for leg in legs:
        tokens[leg.start :] = [token for token, _ in Plain().go_on([leg], [])]
    return Choice([7], tokens=tokens, text=Plain().spell(token.id for token in tokens), finish="length", **fields)


def proved_by(choice, versions=(OLD, NEW)):
    return list(check_choice(choice, Window(list(versions), [""]), Plain()))


def with_token(choice, at=-1, **changes):
    (tokens := choice.tokens[:])[at] = choice.tokens[at]._replace(**changes)
    return replace(choice, tokens=tokens, text=Plain().spell(token.id for token in tokens))


def as_text(choice):
    return replace(choice, tokens=[], spans=None, has_tokens=False, usage=(1, len(choice.tokens)))


SPANS = [Span("default", 0, 2), Span("v1", 2, LENGTH)]
RETRACTED = reply_of(Leg(OLD, 0), Leg(NEW, 2), spans=SPANS)
FORMS = pytest.mark.parametrize(
    "form",
    [lambda choice: choice, lambda choice: replace(choice, spans=None), as_text],
    ids=["with spans", "completions", "only text"],
)


@FORMS
def test_a_reply_is_checked_to_its_end_across_an_update(form):
    assert proved_by(form(RETRACTED)) == ["exact replies", CROSSED]
    with pytest.raises(Fault, match="token 5"):
        proved_by(form(with_token(RETRACTED, id=99)))


@FORMS
@pytest.mark.parametrize("later", [[], [Leg(IN_PLACE, 4)]], ids=["to its end", "until a retraction"])
def test_a_reply_that_kept_its_kv_is_checked_too_and_only_an_update_in_place_allows_it(form, later):
    kept = reply_of(Leg(OLD, 0), Leg(IN_PLACE, 2, keeps_kv=True), *later, spans=SPANS)
    assert proved_by(form(kept), [OLD, IN_PLACE]) == ["exact replies", CROSSED, KEPT]
    for at in (4, 5):
        with pytest.raises(Fault, match=f"token {at}"):
            proved_by(form(with_token(kept, at, id=99)), [OLD, IN_PLACE])
    with pytest.raises(Fault, match="token 3"):
        proved_by(form(kept))


@FORMS
def test_what_a_broken_stream_had_said_is_checked(form):
    begun = replace(RETRACTED, tokens=RETRACTED.tokens[:4], finish=None, spans=[SPANS[0], Span("v1", 2, 4)])
    assert proved_by(form(with_token(begun))) == ["prefixes of broken streams", CROSSED]
    with pytest.raises(Fault, match="token 3"):
        proved_by(form(with_token(begun, id=99)))


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (with_token(RETRACTED, logprob=-1.0000001), "token 5"),
        (with_token(RETRACTED, mask=[1]), "token 5"),
        (replace(with_token(RETRACTED, id=5), spans=None), "token 5"),
        (replace(RETRACTED, spans=[Span("default", 0, 4), Span("v1", 4, 6)]), "token 3"),
        (reply_of(Leg(NEW, 0), Leg(OLD, 2), spans=[Span("v1", 0, 2), Span("default", 2, 6)]), "token 2"),
        (replace(RETRACTED, spans=[Span("v9", 0, 6)]), "no version that it names"),
        (replace(RETRACTED, spans=[Span("default", 0, 2), Span("v1", 3, 6)]), "bounds"),
        (replace(RETRACTED, scored_by="v1", prompt_rows=[[-1.0, 7, None]]), "the prompt's rows"),
        (replace(RETRACTED, prompt_rows=[[None, 7, None], [-1.0, 8, None]]), "None scored the prompt"),
        (Choice(text="a"), "an empty reply"),
        (replace(RETRACTED, scored_by="v9"), "scored the prompt"),
        (replace(RETRACTED, text="0 1 2 "), "the text"),
        (replace(RETRACTED, finish="abort"), "nobody asked"),
        (replace(RETRACTED, finish="stop"), "the ending"),
        (replace(RETRACTED, tokens=RETRACTED.tokens[:5], spans=None), "the ending"),
        (replace(as_text(RETRACTED), finish="stop"), "the ending"),
        (replace(as_text(RETRACTED), usage=(2, LENGTH)), "the usage"),
    ],
)
def test_a_wrong_reply_is_a_fault(wrong, complaint):
    with pytest.raises(Fault, match=complaint):
        proved_by(wrong)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("404 no such model", {"adapters": ["content", None]}),
        ("409 Last-Event-ID is of a stream that had been aborted", {"may_abort": True}),
        ("409 Last-Event-ID is of a reply from other weights", {"versions": [OLD, NEW]}),
    ],
)
def test_a_refusal_is_a_fault_unless_its_cause_was_brought_about(words, cause):
    calm = Window([OLD], ["content"])
    assert excuse(Refused(words), replace(calm, **cause))
    with pytest.raises(Fault):
        excuse(Refused(words), calm)


def test_an_old_value_is_allowed_only_until_its_change_has_returned(monkeypatch):
    monkeypatch.setattr("benchmarks.soak.history.time", SimpleNamespace(monotonic=lambda: 5))
    with (timeline := Timeline("old")).changing("new"):
        assert timeline.since(9) == ["old", "new"]
    assert (timeline.since(4), timeline.since(6)) == (["old", "new"], ["new"])


def test_growth_after_the_caches_have_filled_is_a_fault():
    flat = [Trend.of(owner, "private MiB", [10, 50, 90] + [100] * 6) for owner in ("router", "prefill-1", "decode-1")]
    check_flat(flat)
    with pytest.raises(Fault, match="router: open files went from 4 to 7"):
        check_flat([*flat, Trend.of("router", "open files", list(range(9)))])
    with pytest.raises(Fault, match="no decode process lived long enough"):
        check_flat(flat[:2])


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no /dev/shm")
def test_each_kind_of_leftover_on_a_host_is_found(tmp_path):
    node = Node("worker", tmp_path, "worker")
    node.weights.mkdir()
    for name in ("served.safetensors", "served.owner.kept", "adapter.safetensors"):
        (node.weights / name).touch()
    assert not list(leftovers.of_node(node, ["adapter"]))
    (node.temporary / "scratch").touch()
    with tempfile.TemporaryFile(dir="/dev/shm") as shared, node.log.open("w") as log:
        code = f"import signal; held = open('{node.weights}/old.safetensors', 'w'); print(flush=True); signal.pause()"
        orphan = psutil.Popen([sys.executable, "-c", code], stdin=shared, stdout=PIPE, stderr=log)
    try:
        assert select([orphan.stdout], [], [], 30)[0]
        (node.weights / "old.safetensors").unlink()
        found = list(leftovers.of_node(node, ["adapter"]))
    finally:
        orphan.kill()
        orphan.communicate(timeout=30)
    for line, words in zip(found, ["the process", "earlier weights", "old.safetensors", "scratch"], strict=True):
        assert words in line


def test_a_kill_is_not_taken_for_a_crash_by_a_call_that_races_it(tmp_path):
    node, checks = Program("worker", "worker", ["sleep", 600], tmp_path / "log"), []
    (start := node.start)()
    with closing((fleet := Fleet([], [node])).http), ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(node.signal, signal.SIGKILL)

        def start_slowly():
            checks.append(pool.submit(fleet.check))
            wait(checks, timeout=0.2)
            start()

        node.start = start_slowly
        fleet.end({"worker_pid": node.process.pid}, signal.SIGKILL, "worker_pid")
        checks[0].result(30)
        node.process.kill()
        node.process.wait(30)
        with pytest.raises(Fault, match="worker ended by itself"):
            fleet.check()


def test_a_file_in_shared_memory_is_found_but_not_the_places_where_workers_meet():
    with closing(CpuDevice(1, files=(files := SharedFiles()))), files.turn("left"):
        assert {files.folder, busy_flags_path()} <= set(Path("/dev/shm").iterdir())
        found = leftovers.in_shared_memory()
    assert found & {files.folder, busy_flags_path(), files.folder / "left.turn"} == {files.folder / "left.turn"}


def test_a_socket_or_a_key_that_nothing_needs_is_found():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with socket.create_server(f"{folder}/rank", family=socket.AF_UNIX):
            assert not list(leftovers.of_sockets(Path(folder)))
        assert list(leftovers.of_sockets(Path(folder)))
    keys = ["/baton/control/state", "/baton/control/routers/a"]
    etcd = SimpleNamespace(keys=lambda folder: keys)
    assert not list(leftovers.of_etcd(etcd, routers=1)) and list(leftovers.of_etcd(etcd, routers=0))
    keys.append("/baton/control/lock")
    assert list(leftovers.of_etcd(etcd, routers=1)) == ["etcd has the key /baton/control/lock"]


@pytest.mark.parametrize("line", ["worker (pid 6) ended with code 1", "Traceback (most recent call last):"])
def test_a_crash_that_a_failover_hid_is_a_fault(line):
    check_log("worker (pid 5) ended by SIGKILL", {5})
    with pytest.raises(Fault):
        check_log(line, {5})


def test_a_mechanism_that_never_runs_is_a_fault():
    with pytest.raises(Fault, match="never saw any drains"):
        prove({"drains": lambda: None}, lambda: {"drains": 0}, lambda: None)
