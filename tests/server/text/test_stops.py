"""Stop strings: found as a plain search finds them, in linear time."""

import random

import pytest

from engine.request import SamplingParams
from server.generation.choice import Choice
from server.generation.resume import resumed
from server.generation.sampling import TokenizedRequest
from server.limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from server.text.detokenizer import Detokenizer, TextOptions
from tests.server.dialects import served_model
from tests.server.work import calls_made


class Pieces:
    """A tokenizer whose tokens are these texts, in order."""

    special_ids = frozenset()

    def __init__(self, pieces):
        self.token_bytes = self.opening_bytes = lambda id: pieces[id].encode()


def searched(pieces, options):
    """By the definition: all the text that is out after each piece, and the stop string that ended it."""
    text, outs = "", []
    for count, piece in enumerate(pieces, 1):
        old, text = len(text), text + piece
        places = [(at, stop) for at in range(len(text)) for stop in options.stop]
        matches = [(at, stop) for at, stop in places if text.startswith(stop, at) and at + len(stop) > old]
        if matches and count > options.min_tokens:
            at, stop = min(matches)
            return [*outs, text[: at + len(stop) * options.keep_stop]], stop
        begun = [at for at, stop in places if stop.startswith(text[at:]) and stop != text[at:]]
        outs.append(text if options.keep_stop else text[: min(begun, default=None)])
    return outs, None


def test_overlapping_stop_strings_are_found_as_by_their_definition():
    rng, stopped = random.Random(0), 0

    def word(least, most):
        return "".join(rng.choices("aab語", k=rng.randint(least, most)))

    for _ in range(600):
        stops = tuple(word(rng.choice([1, 4, 4]), 8) for _ in range(rng.randint(1, 6)))
        options = TextOptions(stops, keep_stop=rng.random() < 0.3, min_tokens=rng.choice([0, 0, 6]))
        for _ in range(3):  # as a request's choices do, these share their options
            pieces = [word(0, 4) for _ in range(12)]
            detokenizer, outs = Detokenizer(Pieces(pieces), options), [""]
            while len(outs) <= len(pieces) and not detokenizer.matched:
                outs.append(outs[-1] + detokenizer.push(len(outs) - 1))
            assert (outs[1:], detokenizer.matched) == searched(pieces, options), (pieces, options)
            stopped += bool(detokenizer.matched)
    assert 400 < stopped < 1400


@pytest.mark.parametrize("dashes", [1, MAX_STOP_CHARACTERS // 2, MAX_STOP_CHARACTERS - 1])
def test_the_work_for_a_character_does_not_grow_with_the_stop_strings(dashes):
    stops = [("-" * dashes + chr(256 + index)).ljust(MAX_STOP_CHARACTERS, "-") for index in range(MAX_STOP_STRINGS)]
    detokenizer = Detokenizer(Pieces(["-" * 64]), TextOptions(tuple(stops)))
    text = "".join(detokenizer.push(0) for _ in range(17))
    assert len(text) == 17 * 64 - dashes
    assert calls_made(lambda: detokenizer.push(0)) < 20 * 64


def test_resumed_tokens_are_read_once_and_not_on_admission(tmp_path):
    model = served_model(tmp_path, "plain")
    job = resumed(TokenizedRequest("", [5], SamplingParams(), TextOptions(("stop",))), [70] * 4000, model, 4096)
    assert calls_made(lambda: Choice(0, job, None, model.tokenizer)) < 50
