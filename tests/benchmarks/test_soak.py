"""A short soak and a few rounds of chaos pass, and their checks refuse what is wrong."""

import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from select import select
from subprocess import PIPE
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import chaos
from benchmarks.soak.checkpoints import write_tiny_model
from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import check_log
from benchmarks.soak.history import Version, Window
from benchmarks.soak.reference import check_choice
from benchmarks.soak.replies import Choice, Span, Token
from benchmarks.soak.resources import Resources, Trend, check_flat
from benchmarks.soak.schedule import prove, soak

OLD, NEW = Version("default", 0), Version("v1", 1)


@pytest.mark.slow
def test_everything_at_once_loses_no_request_and_changes_no_reply(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.soak.fleet.PATIENCE_SECONDS", 120)  # so a hang is named before pytest's limit
    with soak(tmp_path, None, seed=1) as run:
        run.do_everything_once()
        run.resources.sample()
        totals = run.totals()
    assert min(totals[name] for name in ("replies over two or more versions", "failovers", "drains", "terminations"))
    assert run.resources.series["router", "open files"][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3.5", "gemma3"])
def test_a_few_rounds_of_chaos_lose_no_stream_and_change_no_token(tmp_path, family):
    totals = chaos.run(write_tiny_model(tmp_path / "model", family), tmp_path / "log", rounds=4, new_tokens=200)
    assert min(totals[name] for name in ("kills, decode", "freezes", "failovers", "KV bytes transferred"))
    assert totals["accepted drafts"]


def tokens_of(version, start, end=4):
    return [Token(10 * version.checkpoint + place, -1.0, mask=[1, 2]) for place in range(start, end)]


def spell(prompt, ids):
    return " ".join(map(str, ids))


def choice_of(tokens, **fields):
    return Choice([7], tokens=tokens, text=spell([], [token.id for token in tokens]), finish="length", **fields)


def proved_by(choice, versions=(OLD, NEW)):
    return list(check_choice(choice, Window(list(versions)), lambda *at: choice_of(tokens_of(*at)), spell))


CROSSED = choice_of(tokens_of(OLD, 0, 2) + tokens_of(NEW, 2), spans=[Span("default", 0, 2), Span("v1", 2, 4)])


def with_last(**changes):
    return replace(CROSSED, tokens=[*CROSSED.tokens[:-1], CROSSED.tokens[-1]._replace(**changes)])


@pytest.mark.parametrize("spans", [CROSSED.spans, None])
def test_a_reply_is_checked_span_by_span_whether_or_not_it_names_them(spans):
    assert proved_by(replace(CROSSED, spans=spans)) == ["exact replies", "replies over two or more versions"]


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (with_last(id=99), "token 3"),
        (with_last(logprob=-1.0000001), "token 3"),
        (with_last(mask=[1]), "token 3"),
        (replace(with_last(id=3), spans=None), "token 3"),
        (replace(CROSSED, spans=[Span("default", 0, 3), Span("v1", 3, 4)]), "token 2"),
        (replace(CROSSED, spans=[Span("v1", 0, 2), Span("default", 2, 4)]), "list of versions"),
        (replace(CROSSED, spans=[Span("default", 0, 2), Span("v1", 3, 4)]), "bounds"),
        (replace(CROSSED, scored_by="v1", prompt_rows=[[-1.0, 7, None]]), "the prompt's rows"),
        (replace(CROSSED, prompt_rows=[[None, 7, None], [-1.0, 8, None]]), "None scored the prompt"),
        (replace(choice_of([]), text="a"), "an empty reply"),
        (replace(CROSSED, scored_by="v9"), "scored the prompt"),
        (replace(CROSSED, text="0 1 12"), "the text"),
        (replace(CROSSED, finish="abort"), "nobody asked"),
        (replace(CROSSED, finish="stop"), "the ending"),
        (choice_of(tokens_of(OLD, 0, 3)), "the length"),
    ],
)
def test_a_wrong_reply_is_a_fault(wrong, complaint):
    with pytest.raises(Fault, match=complaint):
        proved_by(wrong)


def test_only_a_span_that_follows_others_across_an_update_in_place_is_exempt():
    in_place = NEW._replace(in_place=True)
    assert proved_by(with_last(logprob=-2.0), [OLD, in_place]) == ["replies with a span that is exempt"]
    for spans in (None, [Span("v1", 0, 4)]):
        with pytest.raises(Fault, match="token 0"):
            proved_by(choice_of([Token(99)] * 4, spans=spans), [OLD, in_place])


def test_growth_after_the_caches_have_filled_is_a_fault():
    flat = [Trend.of(owner, "private MiB", [10, 50, 90] + [100] * 6) for owner in ("router", "prefill-1", "decode-1")]
    check_flat(flat)
    with pytest.raises(Fault, match="router: open files went from 4 to 7"):
        check_flat([*flat, Trend.of("router", "open files", list(range(9)))])
    with pytest.raises(Fault, match="no decode process lived long enough"):
        check_flat(flat[:2])


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no /dev/shm")
@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_shared_file_that_is_held_but_not_read_is_a_fault(tmp_path, is_mapped):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(4096)
        # Another process, since this one may still map files of earlier tests.
        code = f"import mmap, signal; held = {is_mapped} and mmap.mmap(0, 0); print(flush=True); signal.pause()"
        reader = psutil.Popen([sys.executable, "-c", code], stdin=file, stdout=PIPE)
    try:
        assert select([reader.stdout], [], [], 30)[0]
        server = SimpleNamespace(pid=None, processes=lambda: [reader])
        with nullcontext() if is_mapped else pytest.raises(Fault, match="files of earlier weights"):
            Resources(SimpleNamespace(ranks=list, server=server), tmp_path).sample()
    finally:
        reader.kill()
        reader.communicate(timeout=30)


@pytest.mark.parametrize("line", ["worker (pid 6) ended with code 1", "Traceback (most recent call last):"])
def test_a_crash_that_a_failover_hid_is_a_fault(line):
    check_log("worker (pid 5) ended by SIGKILL", {5})
    with pytest.raises(Fault):
        check_log(line, {5})


def test_a_mechanism_that_never_runs_is_a_fault():
    with pytest.raises(Fault, match="never saw any drains"):
        prove({"drains": lambda: None}, lambda: {"drains": 0}, lambda: None)
