"""Rewriting EBNF changes no mask."""

import random

import numpy as np
import pytest

from engine.grammar.ebnf import as_lark, vetted_ebnf, with_repeats_inlined
from engine.grammar.errors import GrammarError
from engine.grammar.libraries import BYTES, complaint
from engine.grammar.programs import programs
from tests.engine.grammar.support import grammar

ATOMS = r"""
"a"  "(" ")"  "|"  "\""  "\\"  "\x00" "1"  "\x7f" "f"  "é"  "\u2028"  "\n"  "a ::= b"  "\U0001F600"  "["  ""
[()]  [\]]  [^"\\]  [a-c|]  [\x00-\x1f0]  [\^\-]  [à-ü]  [\x7fa]  ["]  [\[]  "b"{2,3}  [ab]*  other  root
[\^a]  [\x5e-a]  "\u007ff"  "\x7ff"  "#"  [#]  "\e\?"  [a-]  [-a]  [\t\b]  "\0a"  "a\u0000b"  [^\^]  [[a]  [a&&b]
"a"{2,}  ("b" "c"){0}  other{1,}  [^]  "a("  [a(]  -x.y  "] ::="  "\\ud800"
""".strip().replace("\n", "  ").split("  ")  # fmt: skip


def group(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(ATOMS)
    options = (" ".join(group(rng, depth - 1) for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(1, 3)))
    return f"({' | '.join(options)}){rng.choice('**+? ')}"


def test_a_strings_characters_are_matched_within_one_rule():
    ((_, text),) = programs(grammar(r'root ::= "<" ([^>\\] | "\\" [a-z]+)* ">"', "ebnf"))
    assert r'("" | ([^>\\] root_2) | ("\\" root_1 root_2))' in text


@pytest.mark.parametrize("rest", ['Regex("[a-c]x", flags="i")', "Token(1, 2)", 'a\na[capture="n"] ::= "x"'])
def test_a_grammar_with_xgrammars_macros_is_left_as_it_is(rest):
    source = f'root ::= ([a-z] | "-" root)* rest\nrest ::= {rest}'
    assert with_repeats_inlined(source) == source
    with pytest.raises(GrammarError, match="no macros"):
        as_lark(source)


def test_an_empty_class_is_refused_beside_a_pattern():
    """As a terminal that matches nothing, it would make llguidance refuse "bc"."""
    with pytest.raises(GrammarError):
        as_lark('root ::= "a" [] | "b" []* "c"')


def forms(source):
    """By itself, in a tag that xgrammar matches, and in one that llguidance does."""
    part = {"type": "grammar", "grammar": source}
    tags = part, {"type": "sequence", "elements": [part, {"type": "regex", "pattern": "!"}]}
    return [grammar(source, "ebnf"), *(grammar({"format": each}, "structural_tag") for each in tags)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('"a"{4294967297}', "count"),
        ('"a"{ 0, +2147483648 }', "count"),
        (r'"\U00110000"', "not a character"),
        (r"[\x100000061]", "not a character"),
        (r'"\ud83d\ude00"', "not a character"),
        ('"a"\0 "b"', "NUL"),
    ],
)
def test_what_xgrammar_would_misread_is_refused(body, words):
    for each in forms(f"root ::= {body}"):
        with pytest.raises(GrammarError, match=words):
            programs(each)


def test_the_same_is_harmless_in_a_comment_or_a_string_and_so_is_a_byte_order_mark():
    plain = r'root ::= "{4294967297}" "\\U00110000" [^\ud800-\udfff]'
    marked = f"\ufeff{plain}"
    assert list(map(programs, forms(marked))) == list(map(programs, forms(plain)))
    assert vetted_ebnf(commented := plain + r' # "\U00110000"{4294967297}') == commented


def test_a_curly_quote_is_reported_at_its_place():
    with pytest.raises(UnicodeDecodeError) as caught:
        with_repeats_inlined('root ::= "a"\n  | “b”')
    assert "line 2, column 5: Unexpected character" in complaint(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(("language", "rewrite"), [("ebnf", with_repeats_inlined), ("lark", as_lark)])
def test_random_grammars_keep_their_masks(language, rewrite):
    rng, changed = random.Random(0), 0
    for _ in range(300):
        rules = f'root ::= "<" {group(rng)} ">" # a " and a [', f'other ::= "o" | "p" {group(rng, 1)}', '-x.y ::= "x"'
        source = vetted_ebnf(rng.choice(["\n", "\r\n", "\r"]).join(rules))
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
