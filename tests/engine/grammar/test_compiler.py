"""A bad or slow grammar costs only its own request."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import wait
from contextlib import closing, suppress
from itertools import count

import psutil
import pytest

from engine.grammar.compiler import QUICK_SECONDS, GrammarCompiler
from engine.grammar.errors import GrammarError
from engine.request import Grammar
from tests.checkpoints import EOS, VOCAB
from tests.engine.grammar.support import WAIT_SECONDS, allowed, grammar, ids_of, matcher, matches
from tests.processes import alive, named, wait_until

# Proving that no two of its branches overlap takes minutes.
SLOW = grammar({"oneOf": [{"type": "string", "pattern": f"^{index}$"} for index in range(4000)]})


def gone(process):
    return not alive(process)


def compile_processes(parent=None):
    return named("grammar", psutil.Process(parent).children(recursive=True))


@pytest.fixture
def started(tiny):
    """A compiler of the test's own, and what lists its processes."""
    before = set(compile_processes())

    def processes():
        return [each for each in compile_processes() if each not in before]

    with closing(GrammarCompiler(tiny, VOCAB, seconds=WAIT_SECONDS)) as compiler:
        assert not processes()
        matcher(compiler, "a", "regex")
        yield compiler, processes
    assert not processes()


def in_the_slow_lane(processes):
    def nicer(process):
        with suppress(psutil.NoSuchProcess):
            return any(psutil.Process(each.id).nice() > psutil.Process().nice() for each in process.threads())

    return wait_until(lambda: next(filter(nicer, processes()), None))


def test_identical_grammars_compile_once_and_match_apart(started):
    compiler, _ = started
    before = compiler.compiles
    futures = [compiler.matcher(grammar("ab", "regex")) for _ in range(20)]
    first, *others = (future.result(WAIT_SECONDS) for future in futures)
    first.advance(ids_of("a"))
    assert all(allowed(other) == [ids_of("a")] for other in [*others, matcher(compiler, "ab", "regex")])
    assert compiler.compiles == before + 1


@pytest.mark.slow
def test_slow_compiles_give_way_and_end_with_their_last_request(started):
    compiler, processes = started
    first, second = compiler.matcher(SLOW), compiler.matcher(SLOW)
    child = in_the_slow_lane(processes)
    assert 0 < wait_until(lambda: max(0, child.rlimit(psutil.RLIMIT_AS)[0])) < child.memory_info().vms + (2 << 30)
    first.cancel()
    others = [compiler.matcher(grammar(SLOW.source + " " * spaces)) for spaces in range(1, 5)]
    assert matches(compiler, "quick", "quick", "regex")
    assert not any(each.done() for each in [second, *others]) and not gone(child)
    for each in second, *others:
        each.cancel()
    wait_until(lambda: gone(child))


def test_a_grammar_that_nobody_waits_for_leaves_the_queue_of_a_busy_lane(tiny):
    class Source(str):
        pass

    with closing(GrammarCompiler(tiny, VOCAB)) as compiler:
        free, source = threading.Event(), Source("abandoned")
        for _ in range(4):
            compiler._quick.threads.submit(free.wait, WAIT_SECONDS)
        held, wanted = weakref.ref(source), compiler.matcher(grammar("a", "regex"))
        assert compiler.matcher(grammar("a", "regex")).cancel() and compiler.matcher(grammar(source, "regex")).cancel()
        del source
        was_held = held()
        free.set()
        assert was_held is None and allowed(wanted.result(WAIT_SECONDS)) == [ids_of("a")]


def test_a_compile_is_killed_at_the_time_limit(tiny):
    before = set(compile_processes())
    with closing(GrammarCompiler(tiny, VOCAB, seconds=0.2)) as compiler:
        with pytest.raises(GrammarError, match=r"within the limit of 0\.2 s"):
            compiler.matcher(SLOW).result(WAIT_SECONDS)
        assert set(compile_processes()) == before


def test_a_compile_that_gets_no_cpu_is_waited_for_and_a_crash_is_not_remembered(started):
    compiler, processes = started
    (child,) = processes()
    child.suspend()
    starved = compiler.matcher(grammar("b", "regex"))
    assert not wait([starved], 1.5 * QUICK_SECONDS).done and not gone(child)
    child.kill()
    with pytest.raises(GrammarError, match="crashed"):
        starved.result(WAIT_SECONDS)
    assert matches(compiler, "b", "b", "regex")
    (child,) = processes()
    child.kill()
    wait_until(lambda: not child.is_running())
    assert matches(compiler, "c", "c", "regex")


def test_the_cache_keeps_the_most_recent_within_its_bound(tiny, started):
    bound = started[0].cached_bytes * 7 // 2  # three grammars like the fixture's
    with closing(GrammarCompiler(tiny, VOCAB, cache_bytes=bound)) as compiler:
        oldest = matcher(compiler, "z", "regex")
        for letter in "abacadaea":
            matcher(compiler, letter, "regex")
            assert 0 < compiler.cached_bytes <= bound
        assert compiler.compiles == 6
        matcher(compiler, "b", "regex")
        assert compiler.compiles == 7
        assert allowed(oldest) == [ids_of("z")]


def test_a_cached_grammar_is_charged_for_what_its_masks_build(started, monkeypatch):
    compiler, _ = started
    growing = matcher(compiler, "b*", "regex")
    sizes = [compiler.cached_bytes]
    monkeypatch.setattr("engine.grammar.libraries.thread_time", count(0, 0.5).__next__)
    for _ in range(3):
        assert allowed(growing) == [[*ids_of("b"), EOS]]
        sizes.append(compiler.cached_bytes)
    assert sizes[1] > sizes[0] + (50 << 20)
    assert 0 < sizes[2] == sizes[3] < sizes[0]  # it left at half of the cache, and the fixture's grammar stayed


def test_a_compile_process_that_has_grown_is_replaced(started, monkeypatch):
    compiler, processes = started
    (first,) = processes()
    assert matches(compiler, "b", "b", "regex") and processes() == [first]
    monkeypatch.setattr("engine.grammar.compiler.GROWTH_BYTES", 1 << 20)
    assert matches(compiler, {"enum": [f"{index:099}" for index in range(9000)]}, f'"{7:099}"')
    assert gone(first)
    assert matches(compiler, "c", "c", "regex")


def test_the_first_grammar_loads_no_vocabulary(tiny, monkeypatch):
    """Both steps hold the GIL, so they would pause every running stream."""
    with closing(GrammarCompiler(tiny, VOCAB)) as compiler:
        monkeypatch.delattr("engine.grammar.compiler.load_tokenizer")
        monkeypatch.delattr("engine.grammar.libraries.LLTokenizer")
        assert matches(compiler, "a", "a", "regex")


@pytest.mark.slow
def test_compile_processes_die_with_a_killed_worker(tiny):
    script = f"""
import sys
from pathlib import Path
from engine.grammar.compiler import GrammarCompiler
from engine.request import Grammar
GrammarCompiler(Path(sys.argv[1]), {VOCAB}).matcher(Grammar("json_schema", input(), ({EOS},))).result()
"""
    with subprocess.Popen([sys.executable, "-P", "-c", script, tiny], stdin=subprocess.PIPE, text=True) as worker:
        try:
            print(SLOW.source, file=worker.stdin, flush=True)
            child = in_the_slow_lane(lambda: compile_processes(worker.pid))
        finally:
            worker.kill()
    wait_until(lambda: gone(child))


def test_models_that_cannot_be_constrained(tiny, tmp_path):
    def refusal(folder, ends):
        with closing(GrammarCompiler(folder, VOCAB)) as compiler:
            return str(compiler.matcher(Grammar("regex", "a", ends)).exception(WAIT_SECONDS))

    assert "end-of-sequence" in refusal(tiny, ())
    assert "no tokenizer.json" in refusal(tmp_path, (EOS,))
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "cannot be used" in refusal(tmp_path, (EOS,))


def test_each_grammar_has_its_own_end_tokens(compiler):
    for ends in (EOS + 1,), (EOS, *ids_of("z")):
        done = compiler.matcher(Grammar("regex", "z?", ends)).result(WAIT_SECONDS)
        assert allowed(done) == [sorted({*ends, *ids_of("z")})]
        done.advance(ends[-1:])


def test_a_compile_process_whose_worker_dies_while_it_starts_leaves_no_traceback():
    script = """
import os, socket
from engine.process.child import Child
Child("grammar", "engine.grammar.process:serve", 0, sockets=socket.socketpair()[:1])
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
