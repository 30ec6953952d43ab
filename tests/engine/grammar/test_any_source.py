"""A damaged schema, tag or pattern is enforced rightly, or is refused in our own words."""

import re
import sys
import warnings
from collections import Counter
from contextlib import suppress
from itertools import product

import jsonschema
import numpy as np
import pytest

from engine.grammar.errors import GrammarError
from engine.grammar.lark import accepts
from engine.grammar.libraries import BYTES
from engine.grammar.programs import programs
from engine.grammar.regex import terminal
from engine.grammar.schema.document import _FORMS
from server.tools.schemas import plain_schema
from server.tools.types import argument_types
from tests.engine.grammar.schemas import PATTERNS, generated_schemas
from tests.engine.grammar.support import assert_valid, grammar
from tests.mutations import damaged, mutated, rounds

KEYWORDS = [*_FORMS, "$id", "$anchor", "$defs", "nullable", "default"]
VALUES = ["#", "#/$defs/tree", "#/properties/a", "#/title", "#a", "http://[", "object", "date", "(", *PATTERNS[:3]]
VALUES += [{"$ref": "#"}, {"type": "string"}, [{"type": "integer"}, {"minimum": 1}], ["null", "array"], 10**400]
META = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA)
LETTER = {"type": "regex", "pattern": "[a-z]"}
TAG = {"begin": "<a", "content": {"type": "json_schema", "json_schema": {"type": "integer"}}, "end": [">", "/>"]}
NOTATED = {"json_schema": {"properties": {"a": {}}}, "notation": {"after_key": "=", "after_value": ";"}}
FORMATS = [
    {"type": "triggered_tags", "triggers": ["<"], "tags": [TAG], "excludes": ["x"], "at_least_one": True},
    {"type": "tags_with_separator", "tags": [TAG | {"content": {"type": "any_text"}}], "separator": ","},
    {"type": "repeat", "min": 2, "max": 3, "content": {"type": "or", "elements": [LETTER, {"type": "tag"} | TAG]}},
    {"type": "json_schema", "types": {"a": ["string", "null"]}, "lenient": True, "fallback": {}} | NOTATED,
]


def some_text(source, kind, rng):
    """None if it did not end in time. Unlike a compile process, this lets out whatever our code raises."""
    start, _ = BYTES.compile(rng.choice(programs(grammar(source, kind))), lambda _: None)
    parser, text, closers = start(), bytearray(), {256, *b'"]},>;'}
    while len(text) < 150:
        choices = np.flatnonzero(np.unpackbits(parser.mask().view(np.uint8), bitorder="little")).tolist()
        assert choices or kind != "json_schema", (source, text)
        if not choices:
            break
        closing = [id for id in choices if id in closers]
        if (id := rng.choice(closing if closing and rng.random() < 0.5 else choices)) == 256:
            return text.decode()
        assert parser.accept(id)
        text.append(id)
    return None


@pytest.mark.parametrize("count", [24, pytest.param(200, marks=pytest.mark.slow)])
def test_schemas(count):
    seen = Counter()
    for rng in rounds(count, count):
        (schema,) = generated_schemas(1, rng.random())
        schema.pop("$defs" if "$ref" not in str(schema | {"$defs": ""}) else "", None)  # damage there does nothing
        for _ in range(rng.randint(1, 3)):
            schema = mutated(rng, schema, KEYWORDS, VALUES)
        argument_types(schema), plain_schema(schema)  # the router reads a tool's schema too, before any check
        try:
            text = some_text(schema, "json_schema", rng)
        except GrammarError as error:
            assert re.search(" at #| at .* (allows|cannot|is|must)", str(error)), (schema, str(error))
            seen["refused"] += 1
            continue
        if text is not None and META.is_valid(schema):
            assert_valid(schema, text)
            seen["valid"] += 1
    assert min(seen["refused"], seen["valid"]) > count // 8, seen


def test_structural_tags():
    seen = Counter()
    for rng in rounds(60):
        tag = {"type": "sequence", "elements": rng.sample(FORMATS, 2)}
        for _ in range(rng.randint(1, 2)):
            tag = mutated(rng, tag, ["min", "max", "end", "quote", "closer", "before_key", "label"], ["", [""], "star"])
        seen["tried"] += 1
        with suppress(GrammarError):
            seen["ended"] += some_text({"format": tag}, "structural_tag", rng) is not None
    assert 5 < seen["ended"] < seen["tried"] * 0.8, seen


def test_patterns():
    texts = ["".join(letters) for length in range(4) for letters in product("ab1-", repeat=length)]
    noise = [*"ab1-^$|()[]{}*+?.\\,", "(?:", "(?=", "(?!", "(?i)", "{2}", "{0,2}", "{,1}", r"\d", r"\W", "[^a]", "*?"]
    seen = Counter()
    for rng in rounds(100):
        pattern = rng.choice(["(a+b?){1,3}", "(^a|b$|ab)*", "^(?!a)(?=.*b)[a-b1-]+$", r"(a|\d){2}-?", ""])
        for _ in range(rng.randint(1, 4)):
            pattern = damaged(rng, pattern, noise)
        in_json, judge = rng.choice([(False, re.fullmatch), (True, re.search)])
        try:
            spelled = terminal(pattern, in_json)
            allowed = [text for text in texts if accepts(spelled, text)]
        except GrammarError:
            seen["refused"] += 1
            continue
        with warnings.catch_warnings(action="ignore"), suppress(re.error):  # some are only JavaScript's
            assert allowed == [text for text in texts if judge(pattern, text)], (pattern, in_json)
            seen["matched"] += bool(allowed)
    assert min(seen["refused"], seen["matched"]) > 10, seen


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "number", "exclusiveMinimum": sys.float_info.max, "not": {"type": "integer"}}, "allows no value"),
        ({"type": "number", "exclusiveMaximum": -sys.float_info.max, "not": {"type": "integer"}}, "allows no value"),
        ({"$id": "http://a/", "properties": {"a": {"$id": "http://["}}}, "properties at # .* no URI"),
    ],
)
def test_edges_that_damage_seldom_reaches(schema, words):
    with pytest.raises(GrammarError, match=words):
        programs(grammar(schema))
