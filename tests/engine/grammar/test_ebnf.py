"""Rewriting EBNF changes no mask."""

import random

import numpy as np
import pytest

from engine.grammar.ebnf import as_lark, with_repeats_inlined
from engine.grammar.libraries import BYTES
from engine.grammar.programs import programs
from tests.engine.grammar.support import grammar

ATOMS = r"""
"a"  "(" ")"  "|"  "\""  "\\"  "\x00" "1"  "\x7f" "f"  "é"  "\u2028"  "\n"  "a ::= b"  "\U0001F600"  "["  ""
[()]  [\]]  [^"\\]  [a-c|]  [\x00-\x1f0]  [\^\-]  [à-ü]  [\x7fa]  ["]  [\[]  "b"{2,3}  [ab]*  other  root
[\^a]  [\x5e-a]  "\u007ff"  "\x7ff"  "#"  [#]  "\e\?"  [a-]  [-a]  [\t\b]  "\0a"  "a\u0000b"  [^\^]  [[a]  [a&&b]
""".strip().replace("\n", "  ").split("  ")  # fmt: skip


def group(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(ATOMS)
    options = (" ".join(group(rng, depth - 1) for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(1, 3)))
    return f"({' | '.join(options)}){rng.choice('**+? ')}"


def test_a_strings_characters_are_matched_within_one_rule():
    ((_, text),) = programs(grammar(r'root ::= "<" ([^>\\] | "\\" [a-z]+)* ">"', "ebnf"))
    assert r'("" | ([^>\\] root_2) | ("\\" root_1 root_2))' in text


@pytest.mark.parametrize("rest", ['Regex("[a-c]x")', "Token(1, 2)"])
def test_a_grammar_with_xgrammars_macros_is_left_as_it_is(rest):
    source = f'root ::= ([a-z] | "-" root)* rest\nrest ::= {rest}'
    assert with_repeats_inlined(source) == source


@pytest.mark.slow
@pytest.mark.parametrize(("language", "rewrite"), [("ebnf", with_repeats_inlined), ("lark", as_lark)])
def test_random_grammars_keep_their_masks(language, rewrite):
    rng, changed = random.Random(0), 0
    for _ in range(300):
        source = f'root ::= "<" {group(rng)} ">" # a " and a [\nother ::= "o" | "p" {group(rng, 1)}'
        changed += (rewritten := rewrite(source)) != source
        given, ours = (BYTES.compile(each, lambda _: None)[0]() for each in [("ebnf", source), (language, rewritten)])
        for _ in range(30):
            able = bytes_in(given.mask())
            assert bytes_in(ours.mask()) == able, source
            if not (able := [each for each in able if each < 256]):
                break
            byte = rng.choice([each for each in able if each != ord(">")] or able)
            assert given.accept(byte) and ours.accept(byte)
    assert changed > 100


def bytes_in(mask):
    """And the end. Of longer characters only some of two bytes, since xgrammar allows some UTF-8 that is malformed."""
    able = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
    return [each for each in able if each < 0xC0 or each in (0xC3, 0xDF, 256)]
