"""EBNF is matched in processes that can be killed."""

import random
from contextlib import closing

import psutil
import pytest

from engine.grammar import keeper
from engine.grammar.budget import CALL_SECONDS, RESERVE_SECONDS, Budget
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.errors import GrammarError, MatcherLostError
from engine.grammar.keeper import PROCESS_BYTES
from engine.grammar.libraries import BYTES
from engine.weights.files import model_folder
from engine.weights.tokenizer import load_tokenizer
from tests.checkpoints import EOS, VOCAB
from tests.engine.grammar.support import PROSE, allowed, ids_of, matcher, matches
from tests.fleet import SMALL_MODEL
from tests.processes import alive, named, wait_until

pytestmark = pytest.mark.slow  # each compile process imports xgrammar
PAIRS = 'root ::= "(" root ")" root | "[" root "]" root | ""'


@pytest.fixture
def processes():
    """Those of a name that the test has started. None is left at its end, even as a zombie."""
    before = set(psutil.Process().children(recursive=True))

    def new():
        return [each for each in psutil.Process().children(recursive=True) if each not in before]

    yield lambda name: named(name, new())
    wait_until(lambda: len(new()) == len(named("fork server", new())))


@pytest.fixture
def own(tiny, processes):
    with closing(GrammarCompiler(tiny, VOCAB, cache_bytes=PROCESS_BYTES * 5 // 2)) as compiler:
        yield compiler


def end(processes):
    for each in processes:
        each.kill()
    wait_until(lambda: not any(map(alive, processes)))


def test_parsers_give_xgrammars_own_masks_through_drafts_and_kills(own, processes):
    rng, start = random.Random(0), BYTES.compile(("ebnf", PAIRS), lambda _: None)[0]
    pairs, seen = [(matcher(own, PAIRS, "ebnf"), []) for _ in range(3)], set()

    def expected(text):
        parser = start()
        if not all(map(parser.accept, text)):
            return []
        able = [ids_of(bytes([each]))[0] for each in b"()[]" if parser.mask()[each >> 5] >> (each & 31) & 1]
        return sorted(able + [EOS] * int(parser.mask()[8] & 1))

    for step in range(200):
        remote, text = rng.choice(pairs)
        drafts = rng.choices(b"()[]", k=rng.randrange(4))
        assert allowed(remote, ids_of(bytes(drafts))) == [expected(text + drafts[:at]) for at in range(len(drafts) + 1)]
        seen.update(processes("ebnf parsers"))
        if step % 20 == 10:
            end(processes("ebnf parsers"))
        for byte in rng.choices(b"()[]", k=3):
            if expected([*text, byte]):
                text.append(byte)
                remote.advance(ids_of(bytes([byte])))
    assert len(seen) == 11 and own.compiles == 1


def test_a_mask_is_stopped_at_the_budget_and_the_grammars_other_requests_go_on(processes):
    folder = model_folder(SMALL_MODEL)
    tokenizer, vocab = load_tokenizer(folder).backend, 49152
    with closing(GrammarCompiler(folder, vocab)) as compiler:
        slow, other, twin = (matcher(compiler, PROSE, "ebnf") for _ in range(3))
        for each, text in (slow, "Story: Once"), (other, "12"), (twin, "12"):
            each.advance(tokenizer.encode(text, add_special_tokens=False).ids)
        before, (first,) = allowed(twin, vocab=vocab), processes("ebnf parsers")
        with pytest.raises(GrammarError, match="too slow"):
            allowed(slow, vocab=vocab)
        wait_until(lambda: not alive(first))
        assert allowed(other, vocab=vocab) == before != allowed(matcher(compiler, PROSE, "ebnf"), vocab=vocab)
        assert compiler.compiles == 1


def test_calls_that_end_by_themselves_are_charged_too(own, monkeypatch):
    spent = []
    monkeypatch.setattr(Budget, "spend", lambda _, seconds: spent.append(seconds))
    ambiguous = matcher(own, 'root ::= root root | "a"', "ebnf")
    wait_until(lambda: ambiguous.advance(ids_of("a")) or sum(spent) > 0.05)


def test_a_frozen_process_is_replaced(own, processes, monkeypatch):
    opened = matcher(own, PAIRS, "ebnf")
    opened.advance(ids_of("(["))
    (frozen,) = processes("ebnf parsers")
    frozen.suspend()
    monkeypatch.setattr("engine.grammar.keeper._PATIENCE", 0.5)
    assert allowed(opened) == [sorted(ids_of("([]"))]
    assert not frozen.is_running()


def test_a_request_outlives_its_compile_process_and_its_keeper(own, processes):
    opened = matcher(own, PAIRS, "ebnf")
    assert [each.nice() for each in processes("ebnf parsers")] == [psutil.Process().nice()]
    end(processes("grammar") + processes("ebnf keeper"))
    opened.advance(ids_of("(["))
    assert allowed(opened) == [sorted(ids_of("([]"))]
    end(processes("ebnf parsers"))
    with pytest.raises(MatcherLostError, match="have died"):
        allowed(opened)
    assert matches(own, PAIRS, "[]", "ebnf") and own.compiles == 2


def test_a_grammar_whose_idle_processes_were_killed_is_compiled_again(own, processes):
    assert matches(own, PAIRS, "()", "ebnf")
    end(processes("ebnf keeper") + processes("ebnf parsers"))
    assert matches(own, PAIRS, "[]", "ebnf") and own.compiles == 2


def test_a_replay_gives_the_next_mask_no_more_time(own, processes, monkeypatch):
    opened, limits, call = matcher(own, PAIRS, "ebnf"), [], keeper._Call
    opened.advance(ids_of("(" * 500))
    end(processes("ebnf parsers"))
    monkeypatch.setattr(keeper, "_Call", lambda *fields: limits.append(call(*fields).seconds) or call(*fields))
    assert allowed(opened) == [sorted(ids_of("([)"))]
    assert len(limits) == 3 and max(limits) <= RESERVE_SECONDS + CALL_SECONDS  # to the dead one, the replay, the mask


def test_a_replay_that_takes_long_is_not_blamed_on_the_grammar(own, processes, monkeypatch):
    opened = matcher(own, 'root ::= root root | "a"', "ebnf")
    opened.advance(ids_of("a" * 150))
    end(processes("ebnf parsers"))
    monkeypatch.setattr("engine.grammar.budget.RESERVE_SECONDS", 0.001)
    monkeypatch.setattr(keeper, "CALL_SECONDS", 0)
    monkeypatch.setattr(keeper, "_PATIENCE", 60_000)
    with pytest.raises(MatcherLostError, match="has died"):
        allowed(opened)


def test_processes_end_once_neither_the_cache_nor_a_request_has_their_grammar(own, processes):
    held = matcher(own, PAIRS, "ebnf")
    for letter in "abcde":
        assert matches(own, f'root ::= "{letter}"', letter, "ebnf")
    wait_until(lambda: len(processes("ebnf keeper")) == len(processes("ebnf parsers")) == 3)
    assert allowed(held) == [sorted([*ids_of("(["), EOS])]
    del held
    wait_until(lambda: len(processes("ebnf keeper")) == len(processes("ebnf parsers")) == 2)
