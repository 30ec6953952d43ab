"""Grammars over the tiny checkpoints' vocabulary, which has a token for each byte, and the judge of their texts."""

import json
import re
from datetime import datetime, time
from uuid import UUID

import jsonschema
import numpy as np

from engine.grammar.errors import GrammarError
from engine.grammar.spelling import Spelling
from engine.request import Grammar
from tests.checkpoints import EOS, VOCAB, byte_tokenizer

WAIT_SECONDS = 60
BYTES = [Spelling(tokenizer).bytes_of(id) for tokenizer in [byte_tokenizer()] for id in range(256)]
ID_OF = {piece[0]: id for id, piece in enumerate(BYTES)}
# Letters split into parts in many ways. With a real vocabulary, one mask takes far more than a request's budget.
PROSE = "\n".join(
    [
        'root ::= [0-9]+ | "Story: " part0+ "#"',
        *(f'part{at} ::= part{at + 1}+ "{mark}"?' for at, mark in enumerate("=-*;.,!")),
        'part7 ::= [a-zA-Z]+ " "?',
    ]
)

# jsonschema checks these formats only with further packages.
FORMATS = jsonschema.FormatChecker()
for name, check in {
    "date-time": lambda text: datetime.fromisoformat(text.upper()).tzinfo,
    "time": lambda text: time.fromisoformat(text.upper()).tzinfo,
    "uuid4": lambda text: UUID(text).version == 4,
    "json-pointer": lambda text: text[:1] in "/" and not re.search("~(?![01])", text),
    "duration": lambda text: re.fullmatch(r"P(?=.)(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)", text),
    "hostname": lambda text: all(re.fullmatch(r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)", label) for label in text.split(".")),
}.items():
    FORMATS.checks(name, ValueError)(lambda value, check=check: not isinstance(value, str) or bool(check(value)))


def grammar(source, kind="json_schema"):
    return Grammar(kind, source if isinstance(source, str) else json.dumps(source), (EOS,))


def matcher(compiler, source, kind="json_schema"):
    return compiler.matcher(grammar(source, kind)).result(WAIT_SECONDS)


def ids_of(text):
    return [ID_OF[byte] for byte in (text if isinstance(text, bytes) else text.encode())]


def text_of(ids):
    """Of a reply that ended by itself. It must be well-formed UTF-8 without control tokens."""
    assert ids[-1] == EOS
    return b"".join(BYTES[id] for id in ids[:-1]).decode()


def allowed(matcher, drafts=(), vocab=VOCAB):
    """The ids in each row of masks."""
    masks = np.zeros((1 + len(drafts), -(-vocab // 32)), np.int32)
    matcher.fill(masks, drafts)
    return [np.flatnonzero(row).tolist() for row in np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")]


def matches(compiler, source, text, kind="json_schema"):
    fresh = matcher(compiler, source, kind)
    try:
        fresh.advance([*ids_of(text), EOS])
    except GrammarError:
        return False
    return True


def wander(matcher, rng, longest=600):
    """A random text of the grammar, or None if it did not end in time."""
    closers, ids = {EOS, *ids_of('"]},@.')}, []
    haste = rng.choice([0.05, 0.3, 0.6])
    while len(ids) < longest:
        (choices,) = allowed(matcher)
        assert choices, f"a dead end after {b''.join(BYTES[id] for id in ids)}"
        closing = [id for id in choices if id in closers]
        ids.append(rng.choice(closing if closing and rng.random() < haste + len(ids) / longest else choices))
        matcher.advance(ids[-1:])
        if ids[-1] == EOS:
            return text_of(ids)
    return None


def assert_valid(schema, text):
    value = json.loads(text)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no infinity, and no lone surrogate
    judge = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    errors = [error.message for error in judge(schema, format_checker=FORMATS).iter_errors(value)]
    assert not errors, f"{text} under {json.dumps(schema)}"
