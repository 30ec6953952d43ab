"""The mask and the matcher agree on every token, with or without drafts, and every finished text is valid."""

import random
import re
from contextlib import closing, suppress
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from engine.grammar.compiler import GrammarCompiler
from engine.grammar.errors import GrammarError
from engine.grammar.spelling import Spelling
from tests.checkpoints import EOS, byte_tokenizer
from tests.engine.grammar.schemas import generated_schemas
from tests.engine.grammar.support import allowed, assert_valid, ids_of, matcher
from tests.fleet import SMALL_MODEL

# Tokens that cross a grammar's symbols, and that lie on either side of the sets which llguidance takes whole.
WORDS = ['{"', '":', '": "', '",', '", "', '"}', '"]', "},", "]}", '\\"', "\\n", "\\u00", "12", ".5", "-0", "true"]
WORDS += ["null", "\n  ", "a\n", "a\u2028", "é中", "ab", "a" * 9, "a" * 11, "b" * 31, '"a"', "[[", "1,", "1]", "))"]


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    """A compiler, and each token's bytes."""
    folder, tokenizer = tmp_path_factory.mktemp("words"), byte_tokenizer()
    tokenizer.add_tokens(WORDS)
    tokenizer.save(str(folder / "tokenizer.json"))
    pieces = [Spelling(tokenizer).bytes_of(id) for id in range(tokenizer.get_vocab_size() + 3)]
    with closing(GrammarCompiler(folder, len(pieces))) as compiler:
        yield compiler, pieces


def checked_text(worded, source, kind, rng):
    """A random text, or None if it did not end in time. A few of its steps try every token on a matcher of its own."""
    compiler, pieces = worded
    drafting, plain, ids = matcher(compiler, source, kind), matcher(compiler, source, kind), []
    closers = {EOS, *ids_of('"]},@.)'), *(id for id, piece in enumerate(pieces) if piece[-1:] in (b"}", b"]"))}

    def takes(id):
        fresh = matcher(compiler, source, kind)
        fresh.advance(ids)
        with suppress(GrammarError):
            fresh.advance([id])
            return True
        return False

    checks = {rng.randrange(4), rng.randrange(4, 30)}
    while len(ids) < 200:
        (choices,) = allowed(plain, vocab=len(pieces))
        if len(ids) in checks:
            assert list(filter(takes, range(len(pieces)))) == choices, (source, ids)
        liked = [id for id in choices if id in closers] if rng.random() < 0.4 else [id for id in choices if id > EOS]
        ids.append(rng.choice(liked if liked and rng.random() < 0.7 else choices))
        drafts = [rng.choice([ids[-1], rng.choice(choices)]), *rng.choices(sorted(closers), k=2)]
        rows = allowed(drafting, drafts, len(pieces))
        assert rows[0] == choices
        if ids[-1] == EOS:
            return b"".join(pieces[id] for id in ids[:-1]).decode()
        for each in drafting, plain:
            each.advance(ids[-1:])
        assert drafts[0] != ids[-1] or rows[1:2] == allowed(plain, vocab=len(pieces))
    return None


def test_schemas(worded):
    rng = random.Random(0)
    texts = [(schema, checked_text(worded, schema, "json_schema", rng)) for schema in generated_schemas(60, seed=2)]
    assert sum(text is not None for _, text in texts) > 50
    for schema, text in texts:
        if text is not None:
            assert_valid(schema, text)


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("regex", ".{40,90}", ".{40,90}"),
        ("regex", r"(\w+ ?){1,9}\.", r"(\w| )+\."),
        ("ebnf", 'root ::= "(" root ")" | [^()\\n]{3,12}', r"\(*[^()\n]{3,12}\)*"),
    ],
)
def test_regexes_and_ebnf(worded, kind, source, pattern):
    rng = random.Random(0)
    texts = [text for _ in range(4) if (text := checked_text(worded, source, kind, rng)) is not None]
    assert texts and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    "schema",
    [
        {"format": "hostname"},
        {"pattern": r"^(?!.*(admin|root|bad))(?! )[\w !]+$", "maxLength": 3000},
        {"not": {"pattern": "admin|root|bad"}, "maxLength": 3000},
    ],
)
@pytest.mark.slow_except("schema1")
def test_a_negation_beside_a_long_count_stays_within_the_work_for_a_mask(schema):
    file = Path(hf_hub_download(SMALL_MODEL, "tokenizer.json"))
    tokenizer = Tokenizer.from_file(str(file))
    with closing(GrammarCompiler(file.parent, size := tokenizer.get_vocab_size())) as compiler:
        text = matcher(compiler, schema)
        for id in tokenizer.encode(f'"{"examples" * 7}"').ids:
            assert id in allowed(text, vocab=size)[0]
            text.advance([id])
