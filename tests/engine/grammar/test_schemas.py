"""A schema is enforced or refused."""

import datetime
import enum
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from engine.grammar.errors import GrammarError
from engine.grammar.programs import programs
from tests.engine.grammar.schemas import FORMATS, generated_schemas
from tests.engine.grammar.support import assert_valid, grammar, matcher, matches, wander

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def assert_random_texts_are_valid(compiler, schema, count):
    rng = random.Random(0)
    texts = [text for _ in range(count) if (text := wander(matcher(compiler, schema), rng))]
    assert texts, schema
    for text in texts:
        assert_valid(schema, text)
    return texts


@pytest.mark.slow
def test_random_texts_of_generated_schemas_are_valid(compiler):
    for schema in generated_schemas(100, seed=1):
        assert_random_texts_are_valid(compiler, schema, 6)


@pytest.mark.parametrize("format", FORMATS)
def test_formats(compiler, format):
    assert_random_texts_are_valid(compiler, STRING | {"format": format}, 30)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(1, gt=0, lt=100)


class Household(BaseModel):
    name: str = Field(min_length=1, max_length=8, pattern="^[A-Z][a-z]*$", description="A surname")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour | None
    place: tuple[int, bool]
    counts: dict[Colour, int]
    since: datetime.date
    id: uuid.UUID
    address: pydantic.IPvAnyAddress
    colours: set[Colour]
    even: int = Field(multiple_of=2)
    neighbours: list["Household"] = Field([], max_length=1)


def test_what_pydantic_emits(compiler):
    for text in assert_random_texts_are_valid(compiler, Household.model_json_schema(), 20):
        Household.model_validate_json(text)


def test_what_zod_emits(compiler):
    email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    properties = {
        "email": STRING | {"format": "email", "pattern": email, "maxLength": 255},
        "age": INTEGER | {"minimum": -(2**53 - 1), "maximum": 2**53 - 1},
        "pair": {"type": "array", "items": [STRING, {"$ref": "#/definitions/User/properties/age"}], "maxItems": 2},
        "nick": {"type": ["string", "null"], "default": None},
        "record": {"type": "object", "propertyNames": STRING, "additionalProperties": {}},
        "friend": {"$ref": "#"},
    }
    user = {"type": "object", "properties": properties, "required": [*properties][:-1], "additionalProperties": False}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/User"}
    assert_random_texts_are_valid(compiler, schema | {"definitions": {"User": user}}, 20)


CASES = [  # a schema, texts that it must allow, and texts that it must not
    (STRING, ['"a\\n\\u00e9\\ud83d\\ude00é😀"'], ['"\\ud83d"', '"\\ude00"', '"\t"', b'"\xed\xa0\x80"', b'"\xc3"']),
    (STRING | {"maxLength": 2}, ['""', '"é😀"', '"\ue000中"'], ['"abc"', '"\t"', '"\x01"', b'"\xed\xa0\x80"']),
    (STRING | {"minLength": 2}, ['"\\n\\""', '"abc"'], ['"\\n"', '"\\ud83d\\ude00"', '"é"']),
    (
        STRING | {"minLength": 200, "maxLength": 300},
        [f'"{"é" * n}"' for n in (200, 300)],
        [f'"{"a" * n}"' for n in (199, 301)],
    ),
    (STRING | {"pattern": "b+"}, ['"abc"', '"\\nb"'], ['"ac"']),
    (STRING | {"pattern": "^a|b$"}, ['"ax"', '"xb"'], ['"xa"', '"bx"']),
    (STRING | {"pattern": "^.+$", "maxLength": 3}, ['"\\"\\\\\\u0001"'], ['"""', '"\\"', '"\\n"', '"abcd"']),
    (STRING | {"pattern": r"^(?!\s)(?<word>[^\d])$"}, ['"é"'], ['"\u00a0"', '"٣"']),
    (STRING | {"format": "starts_with", "pattern": "^ab.*"}, ['"abc"'], ['"cab"']),
    (STRING | {"format": "ipv4", "pattern": "^1"}, ['"1.2.3.4"'], ['"1"', '"2.2.3.4"']),
    (
        STRING | {"format": "uuid7"},
        ['"01890a5d-ac96-774b-bcce-b302099a8057"'],
        ['"01890a5d-ac96-474b-bcce-b302099a8057"'],
    ),
    (STRING | {"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"2024-04-31"']),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.5", "0.001"], ["0", "1", "0." + "9" * 18]),
    ({"type": "number"}, ["-1.5e-7", "0", "12E+3"], ["01", "1.", "1e999", "1" * 21]),
    (INTEGER | {"format": "int32"}, ["-2147483648"], ["2147483648"]),
    ({"type": "string", "enum": ["a", 1, "bcd"], "maxLength": 2}, ['"a"'], ["1", '"bcd"']),
    ({"enum": [1, True], "const": 1.0}, ["1"], ["true"]),
    ({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": INTEGER}}, ["5"], ["6"]),
    ({"allOf": [INTEGER, {"minimum": 2}, {"maximum": 3}]}, ["2", "3"], ["1", "4", '"a"']),
    ({"type": "object", "required": ["a"]}, ['{"a": [1], "b": 2}'], ["{}", '{"b": 2}']),
    (
        {"properties": {"a": INTEGER}, "additionalProperties": STRING},
        ['{"a": 1, "ab": "x"}', '{"": "x"}'],
        ['{"a": 1, "a": "x"}', '{"a": "x"}', '{"\\u0061": "x"}'],
    ),
    ({"properties": {"a": False, "not": INTEGER}}, ["{}", '{"not": 1}'], ['{"a": 1}']),
    (
        {"type": "array", "items": INTEGER, "minItems": 150, "maxItems": 200},
        [str([1] * 200)],
        [str([1] * 149), str([1] * 201)],
    ),
    (STRING | {"maxLength": 500}, ['"say \\"hi\\"\\n"', '"' + "\\n" * 500 + '"'], ['"' + "\\n" * 501 + '"']),
    (STRING | {"pattern": "^a+b$", "maxLength": 9000}, [f'"{"a" * 8999}b"'], [f'"{"a" * 9000}b"']),
    (STRING | {"pattern": r"^[\w-.]+ \p{L}$"}, ['"a-b.c é"'], ['"a,b é"', '"a 1"']),
    (STRING | {"format": "colour"}, ['"any"'], ["1"]),
    (INTEGER | {"multipleOf": 3, "maximum": 10}, ["9", "-3", "0"], ["4", "12"]),
    ({"type": "number", "multipleOf": 0.01}, ["1.25", "3"], ["1.255"]),
    (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, ["1"], ["0", "-0"]),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**64 - 1}, [str(-(2**63)), str(2**64 - 1)], [str(2**64)]),
    ({"type": "number", "minimum": 0, "maximum": 1.7e308}, ["0", "1.5"], ["-1"]),
    ({"type": "number", "exclusiveMinimum": 0}, ["1e-07", "0.5e3"], ["0e3", "0.0", "-1e-07"]),
    ({"oneOf": [INTEGER, {"type": "number"}]}, ["1.5"], ["1", "1.0", "1.5e1"]),
    ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, ['{"a": 1}', '{"b": 1}'], ['{"a": 1, "b": 1}', "{}", "1"]),
    ({"not": {"enum": ["a", 5, [1]]}}, ['"b"', "4", "5.5", "[2]", "[1, 1]"], ['"a"', '"\\u0061"', "5", "5.0", "[1]"]),
    ({"if": STRING, "then": {"minLength": 1}, "else": INTEGER}, ['"a"', "1"], ['""', "null"]),
    (
        {
            "properties": {"a": {}, "b": {}},
            "dependencies": {"b": ["a"]},
            "maxProperties": 2,
            "additionalProperties": {},
        },
        ["{}", '{"a": 1, "b": 2}', '{"c": 1, "d": 2}'],
        ['{"b": 2}', '{"a": 1, "b": 2, "c": 3}'],
    ),
    (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}, "additionalProperties": STRING},
        ['{"a": 1, "ab": 5, "c": "x"}'],
        ['{"ab": 4}', '{"a": "x"}', '{"\\u0061": "x"}', '{"c": 1}'],
    ),
    ({"properties": {"a": {}}, "unevaluatedProperties": False}, ['{"a": 1}'], ['{"b": 1}', "7"]),
    (
        {"items": {"enum": [1, 2, "a"]}, "uniqueItems": True, "maxItems": 2},
        ["[]", '["a", 1]'],
        ["[1, 1]", '[1, 2, "a"]'],
    ),
    ({"enum": [{}, {"a": 1}], "required": ["a"]}, ['{"a": 1}'], ["{}", '{"a": 2}']),
    (
        {"properties": {"a": {"type": "object", "$ref": "#", "required": ["b"]}}},
        ['{"a": {"a": {"b": 1}, "b": 1}}'],
        ['{"a": {"a": {}, "b": 1}}'],
    ),
    (
        {"items": {"$ref": "inner#n"}, "$defs": {"a": {"$id": "inner", "$defs": {"b": INTEGER | {"$anchor": "n"}}}}},
        ["[1]"],
        ['["a"]'],
    ),
    ({"properties": {"a": INTEGER | {"required": True}}}, ['{"a": 1}'], ["{}"]),
    (
        {"type": "object"},
        [json.dumps({"a": [{"b": None}, 1]}, **style) for style in ({}, {"indent": 4}, {"separators": ",:"})],
        ["{" + " " * 3 + '"a": 1}', '{\n\n"a": 1}', "{\n" + " " * 33 + '"a": 1}', "{} ", "[]"],
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=[json.dumps(case[0]) for case in CASES])
def test_edges(compiler, schema, good, bad):
    assert [text for text in good + bad if matches(compiler, schema, text)] == good


@pytest.mark.parametrize(("low", "high"), [(-12, 105), (7, 7), (0.25, 0.5), (-10.5, -0.05), (99, 101), (-1, 0)])
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_range_allows_exactly_its_numbers(compiler, kind, low, high):
    schema = {"type": [kind, "null"], "minimum": low, "maximum": high}
    near = {round(bound + step / 100, 2) for bound in (low, high, 0) for step in range(-11, 12)}
    for number in [*range(-120, 120), *near]:
        expected = low <= number <= high and (kind == "number" or isinstance(number, int))
        assert matches(compiler, schema, str(number + 0)) == expected, number


REFUSED = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("contains", {"type": "array", "contains": STRING}),
    ("not", {"not": STRING | {"format": "email"}}),
    ("unevaluatedProperties", {"allOf": [{}], "unevaluatedProperties": False}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("$dynamicRef", {"$dynamicRef": "#a"}),
    ("pattern", STRING | {"pattern": r"(a)\1"}),
    ("pattern", STRING | {"pattern": r"a(?=b)"}),
    ("pattern", STRING | {"pattern": r"\bword"}),
    ("pattern", STRING | {"pattern": "("}),
    ("pattern", {"enum": ["a" * 3000, "a"], "pattern": "^(a{1,1000}){1,1000}$"}),
    ("oneOf", {"oneOf": [INTEGER | {"multipleOf": 2}, INTEGER | {"multipleOf": 3}]}),
    ("oneOf", {"oneOf": [{"const": index} for index in range(5000)]}),
    ("patternProperties", {"properties": {"é": {}}, "patternProperties": {r"^\w$": STRING}}),
    ("$ref", {"$ref": "other.json#/a"}),
    ("$ref", {"$ref": "#/$defs/missing"}),
    ("$ref", {"$ref": "#/properties/x"}),
    ("type", {"type": "text"}),
    ("maxLength", STRING | {"maxLength": -1}),
    ("type with enum", INTEGER | {"enum": ["a"]}),
    ("type with minimum with maximum", INTEGER | {"minimum": 0.2, "maximum": 0.8}),
    ("type with items with minItems", {"type": "array", "items": {"$ref": "#"}, "minItems": 1}),
]


@pytest.mark.parametrize(("keyword", "schema"), REFUSED, ids=[keyword for keyword, _ in REFUSED])
def test_a_refusal_names_the_keyword_and_its_place(compiler, keyword, schema):
    with pytest.raises(GrammarError) as refusal:
        matcher(compiler, {"type": "object", "properties": {"x": schema}, "required": ["x"]})
    assert str(refusal.value).startswith(f"{keyword} at #/properties/x ")


@pytest.mark.parametrize(
    "source",
    ["{", "[]", "false", '{"const": "\\ud800"}', '{"const": NaN}', "[" * 100_000],
    ids=lambda source: source[:20],
)
def test_what_is_no_schema_is_refused(compiler, source):
    with pytest.raises(GrammarError, match=r"JSON|no value|nested"):
        matcher(compiler, source)


def test_annotations_and_keywords_that_ask_for_nothing_are_accepted(compiler):
    notes = {"title": "t", "description": "d", "examples": [{"not": 1}], "deprecated": True, "x-order": 1}
    assert matches(compiler, {"type": "array", "uniqueItems": False, **notes}, "[1, 1]")


@pytest.mark.parametrize("pattern", ["^[A-Za-z ]+$", "^.+$", "^[a-cé-ü中]{2,}$", r"^\S*$"])
def test_one_repeated_class_is_counted(compiler, pattern):
    schema = STRING | {"pattern": pattern, "minLength": 2, "maxLength": 5000}
    for text in ["a", "ab", "a" * 5000, "a" * 5001, "a b", "a1", "aé", "aè", "a中", "a丮", "a😀", "a\u2028"]:
        valid = 2 <= len(text) <= 5000 and re.search(pattern, text) and "\u2028" not in text
        assert matches(compiler, schema, f'"{text}"') == bool(valid), text[:9]
    assert_random_texts_are_valid(compiler, schema | {"maxLength": 40}, 30)


def test_a_lenient_schema_loses_only_what_cannot_be_enforced(compiler):
    properties = {
        "tags": {"type": "array", "items": INTEGER, "uniqueItems": True, "minItems": 1},
        "code": STRING | {"pattern": r"(a)\1", "maxLength": 2},
        "n": {"oneOf": [INTEGER | {"multipleOf": 2}, INTEGER | {"multipleOf": 3}], "maximum": "nine"},
        "id": INTEGER | {"enum": ["1"]},
    }
    schema = {"properties": properties, "required": ["tags", "id"]}
    tag = {"format": {"type": "json_schema", "json_schema": schema, "lenient": True}}
    good, faults = ['{"tags": [1, 1], "code": "ab", "n": 12, "id": 2}'], [("1, 1", ""), ("ab", "abc"), ("12", "5")]
    bad = [good[0].replace(*each) for each in [*faults, (": 2", ': "1"'), ("}", ', "other": 1}')]] + ["{}"]
    assert [text for text in good + bad if matches(compiler, tag, text, "structural_tag")] == good


def test_what_a_lenient_schema_loses_leaves_no_rules_behind():
    """A grammar has only so many symbols."""

    def lines(extra):
        properties = {f"p{index}": {"type": "array", "items": STRING, **extra} for index in range(20)}
        tag = {"format": {"type": "json_schema", "json_schema": {"properties": properties}, "lenient": True}}
        return programs(grammar(tag, "structural_tag"))[0][1].count("\n")

    assert lines({"uniqueItems": True}) == lines({})


def test_a_value_has_only_the_properties_and_type_that_its_schema_speaks_of(compiler):
    members = {"who": {"properties": {"age": {"minimum": 0}}}, "code": {"pattern": "^A"}, "day": {"format": "date"}}
    schema, meant = {"properties": members | {"any": {}}}, ['{"who": {"age": 1.5}, "code": "AB", "any": {"x": 1}}']
    valid = [*meant, '{"x": 1}', '{"who": {"x": 1}}', '{"who": 7}', '{"who": {"age": ""}}', '{"code": 1}', '{"day": 1}']
    assert [text for text in valid if matches(compiler, schema, text)] == meant
    tag = {"format": {"type": "json_schema", "json_schema": schema, "closed": False}}
    assert [text for text in [*valid, '{"code": "B"}'] if matches(compiler, tag, text, "structural_tag")] == valid


def test_many_references_share_the_rules_of_their_target(compiler):
    wide = {"type": "object", "properties": {f"p{index}": STRING for index in range(300)}}
    schema = {"properties": {f"q{index}": {"$ref": "#/$defs/wide"} for index in range(300)}, "$defs": {"wide": wide}}
    assert [matches(compiler, schema, f'{{"q299": {{"p299": {each}}}}}') for each in ('""', 1)] == [True, False]
