"""The text of an aborted reply, and of the request that resumes it, add up wherever it was cut."""

import asyncio
import random
from types import SimpleNamespace

from engine.request import Finish, SamplingParams
from engine.weights.files import model_folder
from server.generation.choice import Choice
from server.generation.resume import resumed
from server.generation.sampling import TokenizedRequest
from server.monitoring.metrics import Latencies
from server.text.detokenizer import TextOptions
from server.text.tokenizer import Tokenizer
from tests.fleet import SMALL_MODEL
from tests.server.text.test_text import ScriptedStream, some_text


async def ended(tokenizer, job, ids, reason):
    choice = Choice(0, job, ScriptedStream([ids], Finish(reason)), tokenizer, Latencies(), 0.0)
    await choice.advance()
    return choice


async def check_every_cut(tokenizer, job, ids):
    """Gives how many of the cuts fell inside a character or a possible stop string."""
    whole, held = await ended(tokenizer, job, ids, "length"), 0
    model = SimpleNamespace(tokenizer=tokenizer, config=SimpleNamespace(vocab_size=tokenizer.size))
    for cut in range(len(whole.tokens)):
        first = await ended(tokenizer, job, ids[:cut], "abort")
        rest = await ended(tokenizer, resumed(job, ids[:cut], model, 4096), ids[cut:], "length")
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
        held += asyncio.run(check_every_cut(tokenizer, job, tokenizer.encode(text)))
    assert held > 200
