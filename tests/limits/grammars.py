"""The limits on grammars, which a real worker compiles and follows."""

import json
from concurrent.futures import wait
from contextlib import closing
from unittest.mock import patch

from engine.grammar.budget import Budget
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.errors import GrammarError
from engine.grammar.libraries import BYTES, llguidance_matcher
from engine.request import Grammar
from tests.checkpoints import EOS, VOCAB
from tests.engine.grammar.support import allowed, grammar, ids_of, matcher
from tests.fleet import REPLY_SECONDS
from tests.limits.bodies import writing
from tests.limits.case import TEXT, WORKS, Case, around, outcome, posting, reaching, send

_STACKS = 1024  # MiB: each of a worker's compile threads has a stack of 128
_CLASS_BYTES = 388  # of a compiled class of characters


def following(kind, source, **fields):
    source = source if isinstance(source, str) else json.dumps(source, separators=(",", ":"))
    return {"prompt": "Hi", "max_tokens": 8, kind: source, **fields}


def choices(size):
    return following("json_schema", json.dumps({"enum": [f"{at:099}" for at in range(size // 104)]}).ljust(size))


def compiling_to(size):
    return following("ebnf", "root ::= " + "[a-z]" * int(0.99 * size / _CLASS_BYTES))


def between(within, past):
    """For a limit on a cost that differs between hosts, so that no grammar is always just within it.

    A slow compile gives way to all other work, so on a loaded host it takes many times its CPU time.
    """
    return lambda fleet, _: tuple(outcome(send(fleet, TEXT, each, timeout=800)) for each in (past, within))[::-1]


def overlapping(count):
    """Each pair of branches has to be told apart."""
    return following("json_schema", {"oneOf": [{"type": "string", "pattern": f"^{at}$"} for at in range(count)]})


def cache(rigs, limit):
    """A grammar counts for about 101 times its length."""
    with closing(GrammarCompiler(rigs.tiny, VOCAB)) as compiler:

        def compiles(letters, share):
            before = compiler.compiles
            for letter in letters:
                source = json.dumps({"const": letter * int(share * limit / 101)})
                compiler.matcher(Grammar("json_schema", source, (EOS,))).result(REPLY_SECONDS)
            return compiler.compiles - before

        assert compiles("abc", 0.32) == 3
        within, _, past = compiles("abc", 0.32), compiles("d", 0.05), compiles("a", 0.32)
    return tuple("the oldest is compiled again" if each else WORKS for each in (within, past))


def symbols(_, size):
    """How many a schema needs is ours to change, so these are rules of Lark, which take two each."""
    count = size // 2
    rules = [f"r{at}: A r{min(2 * at + 1, count)} r{min(2 * at + 2, count)}" for at in range(count)]
    try:
        llguidance_matcher(BYTES.llguidance, "\n".join(["start: r0", *rules, f"r{count}: A", 'A: "a"']))
    except GrammarError as error:
        return str(error)
    return WORKS


def matching(source, kind, calls, call):
    """Each call takes the time that is tried, on a clock of our own: no grammar costs the same on every host."""

    def attempt(rigs, seconds):
        spend = Budget.spend
        with closing(GrammarCompiler(rigs.tiny, VOCAB)) as compiler:
            opened = matcher(compiler, source, kind)
            with patch.object(Budget, "spend", lambda self, _: spend(self, seconds)):
                try:
                    for _ in range(calls):
                        call(opened)
                except GrammarError as error:
                    return str(error)
        return WORKS

    return attempt


def each_call(source, kind, call):
    """At the limit a reply goes on, and a millisecond above it uses up the reserve."""
    trial = around(matching(source, kind, 2500, call), 0.001)
    return _case("CPU time to match a grammar", f"{kind}, {call.__name__}", trial, "too slow", "own")


def keepers(rigs, limit):
    with closing(GrammarCompiler(rigs.tiny, VOCAB)) as compiler:
        held = [matcher(compiler, f'root ::= "{at}"', "ebnf") for at in range(limit)]
        past = compiler.matcher(grammar('root ::= "past"', "ebnf"))
        assert allowed(matcher(compiler, "a", "regex")) == [ids_of("a")]
        waited = not wait([past], 2).done
        del held[0]
        assert allowed(past.result(REPLY_SECONDS)) == [ids_of("p")]
    return WORKS, "it waits for one to end" if waited else WORKS


def take_a_letter(opened):
    opened.advance(ids_of("a"))


def longest_run(schema, character, before):
    """The model writes as many as it may."""

    def measure(fleet, limit):
        bias = dict.fromkeys((id for each in before for id in writing(fleet, each)["logit_bias"]), 100)
        bias |= dict.fromkeys(writing(fleet, character)["logit_bias"], 70)
        body = following("json_schema", schema, max_tokens=3 * limit, logit_bias=bias, temperature=0)
        text = send(fleet, TEXT, body).json()["choices"][0]["text"]
        return max(size for size in range(len(text) + 1) if character * size in text)

    return reaching(measure)


def _case(limit, shape, trial, refusal, rig="served"):
    return Case(limit, shape, rig, trial, refusal, _STACKS)


_INLINED = "root ::= " + 'x "b" | ' * 9000 + '"c"\nx ::= "' + "a" * 100_000 + '"'

CASES = [
    _case("Characters in a grammar", "choices", posting(TEXT, choices), "400 .*limit is #"),
    _case(
        "Characters in a grammar",
        "a literal regex",
        posting(TEXT, lambda n: following("regex", ("Café, 12 to go " * n)[:n])),
        "400 .*limit is #",
    ),
    _case(
        "A count in a regular expression",
        "least and most",
        posting(TEXT, lambda n: following("regex", f"a{{{n}}}|b{{1,{n}}}")),
        "400 .*regex.*limit of #",
    ),
    _case(
        "Alternatives for one value in a schema",
        "constants",
        posting(TEXT, lambda n: following("json_schema", {"anyOf": [{"const": at} for at in range(n)]})),
        "400 .*anyOf.*too many alternatives",
    ),
    _case(
        "an `enum` of up to # scalars",
        "uniqueItems",
        posting(TEXT, lambda n: following("json_schema", {"items": {"enum": [*range(n)]}, "uniqueItems": True})),
        "400 .*uniqueItems.*up to #",
    ),
    _case("an indent of up to #", "spaces", longest_run({"type": "array"}, " ", "\n"), "stops at #"),
    _case("A number has up to # digits", "whole", longest_run({"type": "integer"}, "7", ""), "stops at #"),
    _case("A compiled EBNF grammar", "classes", posting(TEXT, compiling_to, 2 << 20), "400 .*limit of 64 MiB"),
    _case(
        "Memory to compile a grammar",
        "a rule that is inlined",
        between(compiling_to(64 << 20), following("ebnf", _INLINED)),
        "400 .*needs over 1024 MiB",
    ),
    _case(
        "CPU time to compile a grammar",
        "branches that may overlap",
        between(overlapping(30), overlapping(300)),
        "400 .*within the limit of # s",
    ),
    _case(
        "How far a request's matching may fall behind that",
        "one token",
        around(lambda rigs, seconds: matching("a*", "regex", 1, take_a_letter)(rigs, seconds + 0.049), 0.002),
        "too slow",
        "own",
    ),
    *(
        each_call(source, kind, call)
        for source, kind in [("a*", "regex"), ('root ::= "a"*', "ebnf")]
        for call in (take_a_letter, allowed)
    ),
    _case("Different EBNF grammars that a worker holds at once", "constants", keepers, "waits", "own"),
    _case("A worker's cache of grammars", "constants", cache, "compiled again", "own"),
    _case("up to # symbols", "rules", around(symbols, 1000), "over # symbols", "own"),
]
