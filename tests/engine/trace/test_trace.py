"""What a trace shows: the overlap, kernels inside their step, and a whole fleet on one clock."""

import os
import re
import signal
import threading
import time
from itertools import pairwise

import pytest

from benchmarks.trace_summary import read_trace
from engine.request import Grammar, SamplingParams
from engine.trace.tracer import NO_TRACER
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Command, Fleet
from tests.served import ALL_REMOTE, assert_same_bits, served

DEADLINE = 30
JOB = ([1, 2, 3], SamplingParams(max_new_tokens=6, seed=1))


def named(spans, name):
    return [span for span in spans if span.name == name]


def inside(outer, spans):
    return [span for span in spans if span is not outer and outer.start <= span.start and span.end <= outer.end]


def assert_nested(spans):
    """Perfetto cannot draw two spans of one track that partly overlap."""
    ends = []
    for span in spans:
        while ends and ends[-1] <= span.start:
            ends.pop()
        assert span.start <= span.end <= min(ends, default=span.end), span
        ends.append(span.end)


def traced(engine, jobs, folder):
    replies = generate(engine, jobs)
    engine.executor.wait_until_idle()
    engine.loop.tracer.close()
    tracks = read_trace(folder / "trace.json")["rank"]
    for spans in tracks.values():
        assert_nested(spans)
    return replies, tracks


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("overlap", [True, False])
def test_the_trace_shows_the_overlap(tiny, tmp_path, device, overlap):
    """Each step is held until the host waits for it, so the order does not depend on who is faster."""
    with running(
        tiny, profile=str(tmp_path / "trace.json"), device=device, disable_overlap_schedule=not overlap
    ) as engine:
        launch = engine.executor.launch

        def held_launch(plan, after_pause):
            gate = threading.Event()
            engine.device.forward_stream.call(lambda: gate.wait(DEADLINE))
            result = (step := launch(plan, after_pause)).result
            step.result = lambda on_wait: (gate.set(), result(on_wait))[1]
            return step

        engine.executor.launch = held_launch
        began = time.monotonic_ns()
        replies, tracks = traced(engine, [JOB], tmp_path)
    launches, commits = named(tracks["host"], "launch"), named(tracks["host"], "commit")
    passes, samples = (named(tracks["forward stream"], name) for name in ("forward pass", "sample and publish"))
    assert [(each.arguments["step"], each.arguments["tokens"]) for each in passes] == list(enumerate([3, *[1] * 5], 1))
    for launched, forward, sampled, committed in zip(launches, passes, samples, commits, strict=True):
        assert began < launched.start < forward.start < forward.end <= sampled.start < sampled.end < committed.start
    assert [later.end < sampled.end for later, sampled in zip(launches[1:], samples, strict=False)] == [overlap] * 5
    assert named(tracks["schedule stream"], "copies")[0].end <= passes[0].start
    assert replies == replies_of(tiny, [JOB], device=device)


def test_kernels_and_the_guard_are_spans_and_replies_keep_their_bits(tiny, tmp_path):
    digits = SamplingParams(max_new_tokens=8, seed=1, grammar=Grammar("regex", "[0-9]{20}", (0,)))
    jobs = [*mixed_jobs(count=8, new_tokens=10), ([1, 2], digits)]
    with running(
        tiny, profile=str(tmp_path / "trace.json"), speculative_algorithm="NGRAM", speculative_num_steps=2
    ) as engine:
        replies, tracks = traced(engine, jobs, tmp_path)
    assert replies == replies_of(tiny, jobs)
    device, host = tracks["forward stream"], tracks["host"]
    assert len(named(device, "forward pass")) == engine.scheduler.counters["steps"]
    for forward in named(device, "forward pass"):
        kernels = inside(forward, device)
        assert kernels[0].name == "embed" and len(named(kernels, "attend")) == engine.config.depth
    assert all(named(inside(draft, device), "draft_suffixes") for draft in named(device, "draft and stash"))
    assert len(named(host, "guard")) == engine.loop.counters["guard_syncs"] > 0
    assert all(named(inside(guard, host), "commit") for guard in named(host, "guard"))
    assert {"plan", "vote", "launch", "masks", "launch sample", "wait", "collect"} <= {span.name for span in host}


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_the_idle_counter_is_the_gaps_between_steps(tiny, tmp_path, device):
    """Without overlap, the device waits through each commit and plan."""
    with running(tiny, profile=str(tmp_path / "trace.json"), device=device, disable_overlap_schedule=True) as engine:
        plan, idle = engine.scheduler.plan, engine.executor.wait_until_idle
        engine.scheduler.plan = lambda: (idle(), time.sleep(0.02), plan())[2]
        _, tracks = traced(engine, [JOB], tmp_path)
    passes, drafts = (named(tracks["forward stream"], name) for name in ("forward pass", "draft and stash"))
    launches = named(tracks["host"], "launch")
    until_launch = sum(later.start - earlier.end for earlier, later in zip(drafts, launches[1:], strict=False))
    until_forward = sum(later.start - earlier.start for earlier, later in zip(drafts, passes[1:], strict=False))
    assert 0 < until_launch <= 1e9 * engine.executor.idle_seconds <= until_forward


def test_without_a_trace_an_error_passes_through_a_span():
    with pytest.raises(ZeroDivisionError), NO_TRACER.host("plan"):
        raise ZeroDivisionError


def test_serve_writes_one_trace_of_all_ranks_even_one_that_is_killed(tiny, tmp_path):
    path, jobs = tmp_path / "trace.json", [(list(range(40)), SamplingParams(max_new_tokens=5, seed=1))]
    with Fleet(tiny, "--profile", path, *ALL_REMOTE, "--max-total-tokens", 4096, "--tp-size", 2) as fleet:
        assert_same_bits(served(fleet, jobs), replies_of(tiny, jobs))
        fleet.wait_until(lambda: '"KV send"' in path.read_text())
        # Both decode ranks write their last step while idle, the one that only follows too.
        fleet.wait_until(lambda: len(re.findall(r'"draft and stash".*"step":5,', path.read_text())) == 2)
        workers = {worker["role"]: worker for worker in fleet.workers()}
        os.kill(workers["prefill"]["pid"], signal.SIGKILL)
    trace = read_trace(path)
    prefill, decode = (trace[f"{workers[role]['id']}.0"] for role in ("prefill", "decode"))
    (sent,), (received,) = named(prefill["host"], "KV send"), named(decode["host"], "KV receive")
    assert sent.arguments["pages"] == received.arguments["pages"] == 2
    # The sender waits for its copy. The receiver does not, but its forward pass does.
    (written,), first_pass = named(decode["copy stream"], "copies"), named(decode["forward stream"], "forward pass")[0]
    assert inside(sent, prefill["copy stream"]) and written.arguments["count"] == 2
    assert received.start <= written.start <= first_pass.start
    story = [
        named(prefill["forward stream"], "forward pass")[0],
        sent,
        received,
        *named(decode["forward stream"], "forward pass"),
    ]
    assert len(story) == 8 and all(earlier.end <= later.start for earlier, later in pairwise(story))
    assert named(decode["host"], "sockets") and named(decode["host"], "sleep")


@pytest.mark.parametrize("command", [["serve", "--port", 0], ["worker", "--router", "ipc://router"]])
def test_a_bad_path_ends_the_launch(tiny, tmp_path, command):
    command = [str(each).replace("ipc://", f"ipc://{tmp_path}/") for each in command]
    with Command(*command, "--model-path", tiny, "--profile", tmp_path / "missing" / "trace.json") as launch:
        assert launch.process.wait(DEADLINE) != 0
        assert "--profile cannot write to" in launch.log() and "Traceback" not in launch.log()
