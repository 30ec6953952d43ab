"""The text of an aborted reply, and of the request that resumes it, add up wherever it was cut."""

import random
from types import SimpleNamespace

from engine.request import SamplingParams
from engine.weights.files import model_folder
from server.generation.choice import Choice
from server.generation.resume import resumed
from server.generation.sampling import TokenizedRequest
from server.text.detokenizer import TextOptions
from server.text.tokenizer import Tokenizer
from tests.fleet import SMALL_MODEL
from tests.server.scripted import advances, new_record
from tests.server.text.test_text import some_text


def ended(tokenizer, job, ids, reason):
    choice = Choice(0, job, new_record(), tokenizer)
    next(advances(choice, [ids], reason))
    return choice


def check_every_cut(tokenizer, job, ids):
    """Gives how many of the cuts fell inside a character or a possible stop string."""
    whole, held = ended(tokenizer, job, ids, "length"), 0
    model = SimpleNamespace(tokenizer=tokenizer, config=SimpleNamespace(vocab_size=tokenizer.size))
    for cut in range(len(whole.tokens)):
        first = ended(tokenizer, job, ids[:cut], "abort")
        rest = ended(tokenizer, resumed(job, ids[:cut], model, 4096), ids[cut:], "length")
        assert (first.text + rest.text, first.tokens + rest.tokens) == (whole.text, whole.tokens)
        assert (rest.finish, rest.matched) == (whole.finish, whole.matched)
        held += first.text != tokenizer.decode(ids[:cut])
    return held


def test_any_cut_gives_the_undisturbed_text():
    tokenizer, rng, held = Tokenizer(model_folder(SMALL_MODEL, weights=False)), random.Random(0), 0
    for _ in range(150):
        text = "a" + some_text(rng, 14)
        start = rng.randrange(len(text))
        stops = (text[start : start + rng.randint(1, 8)] + rng.choice(["", "?"]),) * rng.choice([0, 1, 1, 1])
        options = TextOptions(stops, keep_stop=rng.random() < 0.3, min_tokens=rng.choice([0, 0, 5]))
        job = TokenizedRequest("id", [100], SamplingParams(), options)
        held += check_every_cut(tokenizer, job, tokenizer.encode(text))
    assert held > 200
