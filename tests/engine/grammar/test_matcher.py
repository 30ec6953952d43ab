"""Masks, drafts, and the grammars that are not schemas."""

import random
import re
from itertools import count, product

import pytest
from tokenizers import Tokenizer, decoders, models

from engine.grammar.budget import CALL_SECONDS, RESERVE_SECONDS
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.errors import GrammarError
from engine.grammar.lark import accepts
from engine.grammar.regex import terminal
from engine.request import Grammar
from tests.checkpoints import EOS, byte_tokenizer
from tests.engine.grammar.support import WAIT_SECONDS, allowed, ids_of, matcher, matches, wander

CALL = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]}
STRUCTURES = {"structures": [{"begin": "<call>", "schema": CALL, "end": "</call>"}], "triggers": ["<call"]}
TAG = {"begin": "<call>", "content": {"type": "json_schema", "json_schema": CALL, "style": "json"}, "end": "</call>"}
FORMAT = {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<call"], "tags": [TAG]}}


def test_each_draft_has_a_mask_and_is_rolled_back(compiler):
    a, b, c = ids_of("abc")
    abc = matcher(compiler, "abc?", "regex")
    assert allowed(abc, [a, b, c]) == [[a], [b], [c, EOS], [EOS]]
    for unusable in (c, EOS, EOS + 1):
        assert allowed(abc, [a, unusable, b])[:2] == [[a], [b]]
    abc.advance([a, b])
    assert allowed(abc, [EOS, c])[0] == allowed(abc)[0] == [c, EOS]
    with pytest.raises(GrammarError):
        abc.advance([a])


@pytest.mark.parametrize(
    "pattern",
    [
        r"([a-c]+ )+,\w",
        r"^\d{2,3}(-[^\W\d])?$",
        r"a.\S|é+?|",
        r"[^a-y]{150,160}",
        r"\d{520,530}x*",
        r"(x{70}|[yz]+ ){3}\d*",
    ],
)
def test_random_texts_match_their_regex(compiler, pattern):
    rng = random.Random(0)
    texts = [text for _ in range(12) if (text := wander(matcher(compiler, pattern, "regex"), rng, 2000)) is not None]
    assert texts
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_ebnf(compiler):
    nested = 'root ::= "(" root ")" | "x"'
    assert [matches(compiler, nested, text, "ebnf") for text in ("((x))", "((x)")] == [True, False]


@pytest.mark.parametrize("beside", [[], [{"type": "regex", "pattern": "c?"}]], ids=["xgrammar", "llguidance"])
def test_a_later_dead_end_is_named(compiler, beside):
    ebnf = {"type": "grammar", "grammar": 'root ::= "a" loop | "b"\nloop ::= loop'}
    stuck = matcher(compiler, {"format": of_kind("sequence", *beside, ebnf)}, "structural_tag")
    assert allowed(stuck, ids_of("a"))[1] == []
    assert allowed(stuck, ids_of("b"))[1] == [EOS]
    stuck.advance(ids_of("a"))
    with pytest.raises(GrammarError, match="dead end"):
        allowed(stuck)


@pytest.mark.parametrize(
    "pattern",
    [
        *("(a+b?){1,3}", "((ab?){0,2}b){0,3}a", "(a|ab|b{1,2}){2,4}", "(a?b?){0,3}$", "a.{0,3}b", "^(a|b$){0,3}"),
        *("(^a|b)(a$|b)", "(^|a){3}b", "(^a|b$|ab)*$", "a^b", "^$", "^(?!a)(?=.*bb)", "(?!^a)(?=.b)a", "^a|^(?!bb)b"),
    ],
)
def test_a_pattern_agrees_with_re(pattern):
    texts = ["".join(letters) for length in range(8) for letters in product("ab", repeat=length)]
    for in_json, judge in (False, re.fullmatch), (True, re.search):
        spelled = terminal(pattern, in_json)
        assert [text for text in texts if accepts(spelled, text) != bool(judge(pattern, text))] == []


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"[\w-.]+[.-\d]", ["a-._7", "a-"], ["a,7", "a/"]),
        (r"\p{L}[^\p{Lu}\d]\P{L}", ["é中1"], ["1a1", "aÉ1", "aaa"]),
        (r"(?i)ab(?-i:c)", ["ABc"], ["abC"]),
        (r"\ud83d\ude00\u{1f600}\cJ[^]", ["😀😀\n\n"], ["😀😀J\n"]),
        (r"[]a]{,2}{/\Z", ["]a{/"], ["aaa{/"]),
        (".{400,900}", ["é" * 400, "a" * 900], ["a" * 399, "a" * 901, "a" * 400 + "\n"]),
        ("[^\0-a]\0", ["b\0"], ["a\0", "b"]),
        (".{1,2000}", ["a" * 2000], ["a" * 2001]),
        ("(a+ ?){1,3000}", ["a aa a"], ["a  a"]),
    ],
)
def test_regexes_as_people_write_them(compiler, pattern, good, bad):
    assert [text for text in good + bad if matches(compiler, pattern, text, "regex")] == good


def test_a_rejected_draft_leaves_no_mask_behind(compiler):
    """llguidance keeps its last mask, and would take the second text's state for the first's."""
    longer = {"prefixItems": [{"const": 1}, {"type": "integer"}], "minItems": 3}
    options = [longer, {"prefixItems": [{"const": 2}, {"type": "integer"}], "maxItems": 2}]
    drafted, plain = (matcher(compiler, {"type": "array", "anyOf": options}) for _ in range(2))
    allowed(drafted, ids_of("[1,5"))
    for each in drafted, plain:
        each.advance(ids_of("[2,5"))
    assert allowed(drafted) == allowed(plain)


def test_a_slow_grammar_fails_its_own_request_and_no_other(compiler, monkeypatch):
    slow, other = (matcher(compiler, "(ab)*", "regex") for _ in range(2))
    monkeypatch.setattr("engine.grammar.budget.thread_time", count(0, CALL_SECONDS * 0.9).__next__)
    slow.advance(ids_of("ab" * 4000))  # cheap calls neither spend the reserve nor add to it
    monkeypatch.setattr("engine.grammar.budget.thread_time", count(0, RESERVE_SECONDS * 0.3).__next__)
    slow.advance(ids_of("aba"))
    with pytest.raises(GrammarError, match="too slow"):
        slow.advance(ids_of("b"))
    for each in other, matcher(compiler, "(ab)*", "regex"):
        assert allowed(each) == [[*ids_of("a"), EOS]]


def test_a_slow_draft_fails_its_request_rather_than_leave_a_wrong_mask(compiler, monkeypatch):
    slow = matcher(compiler, "(ab)*", "regex")
    monkeypatch.setattr("engine.grammar.budget.thread_time", count(0, RESERVE_SECONDS * 0.4).__next__)
    with pytest.raises(GrammarError, match="too slow"):
        allowed(slow, ids_of("ab"))


def test_the_parsers_of_one_request_share_its_budget(compiler, monkeypatch):
    slow = matcher(compiler, {"type": "structural_tag", "format": of_kind("or", *"abc")}, "structural_tag")
    monkeypatch.setattr("engine.grammar.budget.thread_time", count(0, RESERVE_SECONDS * 0.4).__next__)
    with pytest.raises(GrammarError, match="too slow"):
        allowed(slow)


def test_an_ambiguous_regex_fails_its_own_request_and_no_other(compiler):
    """Requests with one grammar share llguidance's lexer, which an error leaves broken."""
    pattern, (b, c, d) = "bcd|(a{1,1000}){1,1000}", ids_of("bcd")
    failing, masking, advancing = (matcher(compiler, pattern, "regex") for _ in range(3))
    masking.advance([b])
    with pytest.raises(GrammarError, match="too ambiguous"):
        failing.advance(ids_of("a" * 3000))
    advancing.advance([b, c])
    assert allowed(advancing) == [[d]]
    assert allowed(masking, [c]) == [[c], [d]]
    before = compiler.compiles
    assert matches(compiler, pattern, "bcd", "regex")
    assert compiler.compiles == before + 1  # and so not on the worker's loop


def of_kind(kind, *elements):
    formats = [{"type": "const_string", "value": each} if isinstance(each, str) else each for each in elements]
    return {"type": kind, "elements": formats}


ARGUMENTS, TEXT = TAG["content"], {"type": "any_text"}
WORDS = {"type": "grammar", "grammar": 'root ::= "(" root ")" | [^()\\]\\n]{1,3} "é\\"" | ""'}


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        (of_kind("or", of_kind("sequence", '{"n": 9, ', TEXT), ARGUMENTS), ['{"n": 9, x', '{"n": 1}'], ['{"n": 9}']),
        (of_kind("sequence", {"type": "regex", "pattern": "a+"}, "ab"), ["aab", "aaab"], ["ab"]),
        (of_kind("sequence", TEXT, "Answer: ", ARGUMENTS), ['An Answer: {"n": 1}'], ['Answer: {"n": 6}', "Answer"]),
        (of_kind("sequence", WORDS, ARGUMENTS), ['((abé")){"n": 1}', '(){"n": 1}'], ['((){"n": 1}', '(]é"){"n": 1}']),
        (TAG | {"type": "tag", "content": FORMAT["format"], "end": "</a>"}, ["<call>x</</a>"], ["<call></a></a>"]),
        (FORMAT["format"] | {"stop_after_first": True}, ["x", 'x<call>{"n": 1}</call>'], ['<call>{"n": 1}</call>x']),
    ],
)
def test_parts_of_a_tag_that_begin_or_end_alike(compiler, format, good, bad):
    assert [text for text in good + bad if matches(compiler, {"format": format}, text, "structural_tag")] == good


@pytest.mark.parametrize("tag", [STRUCTURES, FORMAT])
def test_a_structural_tag_constrains_only_what_follows_a_trigger(compiler, tag):
    texts = ["free text", 'so <call>{"n": 5}</call> done', '<call>{"n": 6}</call>', "<call>oops"]
    assert [matches(compiler, tag, text, "structural_tag") for text in texts] == [True, True, False, False]


def test_every_format_of_a_structural_tag(compiler):
    letter = {"type": "regex", "pattern": "[a-z]"}
    thought = {"begin": "<", "content": {"type": "any_text"}, "end": ">"}
    elements = [
        {"type": "tags_with_separator", "tags": [thought], "separator": ",", "at_least_one": True},
        {
            "type": "or",
            "elements": [{"type": "const_string", "value": "é"}, {"type": "grammar", "grammar": 'root ::= "1"'}],
        },
        {"type": "repeat", "min": 2, "max": 3, "content": letter},
        *(
            {"type": kind, "content": {"type": "const_string", "value": mark}}
            for kind, mark in (("optional", "?"), ("star", "*"), ("plus", "+"))
        ),
    ]
    tag = {"format": {"type": "sequence", "elements": elements}}
    good, bad = ["<hm>,<>éab?**++", "<>1abc+"], ["éab+", "<>éa+", "<>éabcd+", "<>1ab??+", "<>1ab"]
    assert [text for text in good + bad if matches(compiler, tag, text, "structural_tag")] == good


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "a^b", "matches nothing"),
        ("regex", "a(?=b)b", "lookahead"),
        ("regex", "(?m)^a", r"\(\?m\)"),
        ("regex", r"[^\s\S]", "matches nothing"),
        ("ebnf", 'root ::= "a"\0 "b"', "NUL"),
        ("regex", r"\p{Nonsense}", "cannot be compiled"),
        ("ebnf", "root ::= root", "dead end"),
        ("ebnf", "root ::= []", "dead end"),
        ("ebnf", "root ::= missing", '"missing" is not defined'),
        (
            "structural_tag",
            STRUCTURES | {"structures": [{"begin": "<call", "schema": {"contains": {}}, "end": ""}]},
            "contains at #/structures/0/schema",
        ),
        (
            "structural_tag",
            {"format": {"type": "or", "elements": [{"type": "json_schema", "json_schema": {"contains": {}}}]}},
            "contains at #/format/elements/0/json_schema",
        ),
        ("structural_tag", {"format": TAG["content"] | {"style": "qwen_xml"}}, "'style' at #/format"),
        ("structural_tag", {"format": {"type": "token", "token": 257}}, "type at #/format"),
        ("structural_tag", STRUCTURES | {"triggers": ["<other"]}, "trigger"),
        ("structural_tag", {}, "format"),
    ],
)
def test_refusals(compiler, kind, source, message):
    with pytest.raises(GrammarError, match=message):
        matcher(compiler, source, kind)


def test_control_and_padding_tokens_are_never_allowed_but_added_words_are(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<call>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    word, vocab = tokenizer.token_to_id("<call>"), 300
    compiler = GrammarCompiler(tmp_path, vocab)
    try:
        for schema in ({"type": "string"}, {"type": "string", "maxLength": 20}):
            inside = allowed(matcher(compiler, schema), ids_of('"'), vocab)[1]
            assert [id for id in inside if id >= EOS] == [word]
        free, after = allowed(matcher(compiler, STRUCTURES, "structural_tag"), [word], vocab)
        assert ([id for id in free if id >= EOS], after) == ([EOS, word], ids_of("{"))
    finally:
        compiler.close()


def test_a_sentencepiece_vocabulary_with_an_ordinary_end_token(tmp_path):
    pieces = ["▁a", "a", "<0xC3>", "<0xA9>", "<0x20>", "end"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    compiler = GrammarCompiler(tmp_path, len(pieces))
    try:
        words = compiler.matcher(Grammar("regex", "(end| a)é", (5,))).result(WAIT_SECONDS)
        assert allowed(words, [0, 2, 3], len(pieces)) == [[0, 4], [2], [3], [5]]
    finally:
        compiler.close()
