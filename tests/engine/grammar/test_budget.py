"""All the matchers of a grammar draw on one budget of CPU time."""

from itertools import count

import pytest

from engine.grammar.budget import MASK_SECONDS, TOKEN_SECONDS
from engine.grammar.errors import GrammarError
from tests.engine.grammar.support import allowed, ids_of, matcher


@pytest.fixture
def each_call_takes(monkeypatch):
    return lambda seconds: monkeypatch.setattr("engine.grammar.budget.thread_time", count(0, seconds).__next__)


def test_a_spent_budget_fails_every_request_of_that_grammar_and_no_other(compiler, each_call_takes):
    matchers = [matcher(compiler, "shared", "regex") for _ in range(5)]
    each_call_takes(0.3)
    for each in matchers[:3]:
        allowed(each)
    with pytest.raises(GrammarError, match="too slow"):
        allowed(matchers[3])
    each_call_takes(0)
    for call in (
        lambda: allowed(matchers[4]),
        lambda: matchers[0].advance(ids_of("s")),
        lambda: matcher(compiler, "shared", "regex"),
    ):
        with pytest.raises(GrammarError, match="too slow"):
            call()
    assert allowed(matcher(compiler, "other", "regex")) == [ids_of("o")]


def test_cheap_calls_never_spend_it_and_never_save_up(compiler, each_call_takes):
    long = matcher(compiler, "(cheap)*", "regex")
    each_call_takes(TOKEN_SECONDS * 0.9)
    long.advance(ids_of("cheap" * 4000))
    each_call_takes(MASK_SECONDS / 2)
    for _ in range(2000):
        allowed(long)
    each_call_takes(0.3)
    with pytest.raises(GrammarError, match="too slow"):
        long.advance(ids_of("cheap"))
