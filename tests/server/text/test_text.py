"""Text from tokens: right against the tokenizers library, and the same for any split into bursts."""

import random
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from engine.request import SamplingParams
from engine.weights.files import model_folder
from server.generation.choice import Choice
from server.generation.sampling import TokenizedRequest
from server.text.detokenizer import Detokenizer, TextOptions
from server.text.tokenizer import Tokenizer
from tests.fleet import SMALL_MODEL
from tests.server.scripted import advances, new_record

WORDS = ["the", "then", "he", "a", "ab", "aab", " ", " ", "  ", "\n", "é", "日本語", "🦜", "👩‍👩‍👧", "�", "END"]


def write_sentencepiece(folder: Path, decoder: decoders.Decoder) -> Path:
    """A tokenizer shaped like Llama 2's: a BOS token, ▁ for a space, and bytes for whatever has no piece."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "a"), ("a", "b"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thenabé", *map("".join, merges)]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoder
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=["byte-level", "strip", "metaspace"])
def folder(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    if request.param == "byte-level":
        return model_folder(SMALL_MODEL, weights=False)
    steps = [decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()]
    if request.param == "strip":
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return write_sentencepiece(tmp_path_factory.mktemp("tokenizer"), decoders.Sequence(steps))


@pytest.fixture(scope="module")
def tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def oracle(folder: Path) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def some_text(rng: random.Random, most_words: int) -> str:
    return "".join(rng.choices(WORDS, k=rng.randint(1, most_words)))


def follow(
    tokenizer: Tokenizer, prompt: list[int], bursts: list[list[int]], options: TextOptions, reason: str = "length"
) -> tuple[str, list[int], str, str | int | None]:
    """What a streaming client sees: the text, the ids, why it ended, and on what."""
    choice = Choice(0, TokenizedRequest("id", prompt, SamplingParams(), options), new_record(), tokenizer)
    spans = list(advances(choice, bursts, reason))
    text, ids = "".join(span.text for span in spans), [token.id for span in spans for token in span.tokens]
    assert (text, ids) == (choice.text, [token.id for token in choice.tokens])
    return text, ids, choice.finish.reason, choice.matched


def split(rng: random.Random, ids: list[int]) -> list[list[int]]:
    cuts = sorted(rng.sample(range(1, len(ids)), rng.randrange(len(ids))))
    return [ids[start:end] for start, end in zip([0, *cuts], [*cuts, len(ids)], strict=True)]


def test_decoding_matches_the_library(tokenizer: Tokenizer, oracle: tokenizers.Tokenizer) -> None:
    rng = random.Random(0)
    for _ in range(300):
        ids = tokenizer.encode("a" + some_text(rng, 12))
        ids.insert(rng.choice([0, len(ids)]), 2)  # a special token in all three
        for skip in (False, True):
            assert tokenizer.decode(ids, skip) == oracle.decode(ids, skip)


def test_any_byte_level_tokens_decode_as_in_the_library() -> None:
    folder = model_folder(SMALL_MODEL, weights=False)
    tokenizer, oracle = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    every = list(range(tokenizer.size + 5))  # ids past the vocabulary have no text
    assert tokenizer.decode(every) == oracle.decode(every, False)
    rng = random.Random(1)
    for _ in range(500):
        ids = rng.choices(range(17, 270), k=8)  # mostly single bytes, and so mostly broken UTF-8
        assert follow(tokenizer, [100], split(rng, ids), TextOptions())[0] == oracle.decode(ids)


def test_a_reply_keeps_its_leading_space_unless_it_begins_the_text(
    tokenizer: Tokenizer, oracle: tokenizers.Tokenizer
) -> None:
    *prompt, last = tokenizer.encode("a the")
    assert Detokenizer(tokenizer, TextOptions(), prompt).push(last) == " the"
    assert Detokenizer(tokenizer, TextOptions(), [1]).push(last) == oracle.decode([1, last])


def test_any_split_into_bursts_gives_the_unstreamed_reply(tokenizer: Tokenizer, oracle: tokenizers.Tokenizer) -> None:
    rng, prompt, stopped = random.Random(2), tokenizer.encode("the"), 0
    for _ in range(400):
        ids = tokenizer.encode("a" + some_text(rng, 20), add_special_tokens=False)
        full = oracle.decode(prompt + ids).removeprefix("the")
        start = rng.randrange(len(full))
        stops = (full[start : start + rng.randint(1, 6)] + rng.choice(["", "", "?"]), some_text(rng, 3))
        options = TextOptions(stops, keep_stop=rng.random() < 0.3, min_tokens=rng.choice([0, 0, 5]))
        whole = follow(tokenizer, prompt, [ids], options)
        assert follow(tokenizer, prompt, split(rng, ids), options) == whole
        assert follow(tokenizer, prompt, [[id] for id in ids], options) == whole

        text, kept, reason, matched = whole
        if reason == "length":
            assert (text, kept) == (full, ids)
            assert options.min_tokens or not any(stop in full for stop in stops)
            continue
        stopped += 1
        through_stop = text if options.keep_stop else text + matched
        assert full.startswith(through_stop) and through_stop.endswith(matched) and matched in stops
        assert kept == ids[: len(kept)] and len(kept) > options.min_tokens
        # The last token kept is the one that completed the stop string.
        spelled = [b"".join(map(tokenizer.token_bytes, each)) for each in (kept[:-1], kept)]
        assert len(spelled[0]) < len(through_stop.encode()) <= len(spelled[1])
        assert options.min_tokens or not any(stop in through_stop.removesuffix(matched) for stop in stops)
    assert 100 < stopped < 390


def test_any_split_of_any_tokens_gives_the_unstreamed_reply(tokenizer: Tokenizer) -> None:
    """Unlike the tokens of a text, a model's may hold broken UTF-8, and control tokens inside a character."""
    rng, prompt, endings = random.Random(3), tokenizer.encode("the"), Counter()
    pieces = [*tokenizer.encode("".join(WORDS), add_special_tokens=False), 1, 2]
    for _ in range(400):
        ids = rng.choices(pieces, k=rng.randint(1, 12))
        if rng.random() < 0.5:
            at = rng.randint(0, len(ids))
            ids[at:at] = tokenizer.encode(some_text(rng, 4), add_special_tokens=False)
        skip, markers = rng.random() < 0.5, frozenset(rng.sample([1, 2], rng.randint(0, 1)))
        shown = [id for id in ids if not skip or id in markers or id not in tokenizer.special_ids]
        full = tokenizer.decode(prompt[-1:] + shown).removeprefix("the")
        stops = (rng.choice(WORDS), full[rng.randint(0, len(full)) :][:3] + "?", tokenizer.token_text(2)[:3])
        options, reason = (
            TextOptions(stops, rng.random() < 0.3, skip, marker_ids=markers),
            rng.choice(["length", "stop"]),
        )
        whole = text, _, _, matched = follow(tokenizer, prompt, [ids], options, reason)
        assert follow(tokenizer, prompt, split(rng, ids), options, reason) == whole
        assert follow(tokenizer, prompt, [[id] for id in ids], options, reason) == whole
        assert text == full if matched is None else full.startswith(text.rstrip("�"))
        endings[type(matched)] += 1
    assert min(endings[kind] for kind in (str, int, type(None))) > 40


def test_text_is_held_only_while_it_may_begin_a_stop_string() -> None:
    tokenizer = Tokenizer(model_folder(SMALL_MODEL, weights=False))
    detokenizer = Detokenizer(tokenizer, TextOptions(stop=("e two four",)))
    released = [detokenizer.push(id) for id in tokenizer.encode("one two three")]
    assert [*released, detokenizer.flush()] == ["on", "", "e two thre", "e"]


@pytest.mark.parametrize(("keep_stop", "expected"), [(False, ""), (True, " the")])
def test_a_stop_token_is_counted_and_its_text_trimmed(tokenizer: Tokenizer, keep_stop: bool, expected: str) -> None:
    *prompt, stop = tokenizer.encode("a the")
    assert follow(tokenizer, prompt, [[stop]], TextOptions(keep_stop=keep_stop), "stop") == (
        expected,
        [stop],
        "stop",
        stop,
    )
