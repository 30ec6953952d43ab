"""Runs an engine inside the test's process, and the requests that exactness is checked on."""

import atexit
import random
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from disagg.workers.admission import Admission
from engine.assemble import assemble
from engine.request import Finish, Request, RequestStats, SamplingParams
from engine.settings import Settings

MOST_STEPS = 20_000


@dataclass
class Reply:
    """Two replies are equal if their tokens, masks, logprob bits and endings are."""

    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    finish: Finish | None = None
    experts: bytes = b""
    stats: RequestStats = field(default_factory=RequestStats, compare=False)
    outputs: list = field(default_factory=list, compare=False, repr=False)

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    def take(self, output):
        assert self.finish is None, "an output came after the end"
        self.tokens += output.tokens
        self.scores += output.scores
        self.experts += output.experts
        self.finish = output.finish
        self.stats.add(output.stats or RequestStats())
        self.outputs.append(output)


@contextmanager
def running(model, **settings):
    engine = assemble(
        Settings.of(model_path=str(model), **{"device": "cpu", "max_total_tokens": 8192, **settings}), name="rank"
    )
    try:
        yield engine
    finally:
        engine.close()


@cache
def _compiler(folder, vocab_size):
    """Shared by engines on one model, so that each grammar compiles once."""
    from engine.grammar.compiler import GrammarCompiler  # a bare GPU machine may lack its libraries

    atexit.register((compiler := GrammarCompiler(folder, vocab_size)).close)
    return compiler


def generate(engine, jobs, resumed=None):
    """Run (prompt, params) pairs together, each after its `resumed` tokens. Every page must be free afterwards."""
    replies = [Reply() for _ in jobs]
    folder, vocab_size = engine.folder, engine.config.vocab_size
    admission = Admission(engine.scheduler, lambda grammar: _compiler(folder, vocab_size).matcher(grammar), vocab_size)
    for index, (prompt, params) in enumerate(jobs):
        tokens = prompt + resumed[index] if resumed else prompt
        admission.submit(Request(str(index), tokens, len(prompt), params, arrival=index))
    assert not wait([future for _, future in admission.compiling.values()], timeout=200).not_done
    admission.advance()
    for _ in range(MOST_STEPS):
        busy = engine.loop.step()
        for output in admission.take_outputs():
            replies[int(output.id)].take(output)
        if not busy:
            break
    assert all(reply.finish for reply in replies), "the engine stopped, or went on for ever, with requests open"
    assert not any(pool.in_use for pool in engine.scheduler.cache.pools)
    return replies


def replies_of(model, jobs, **settings):
    with running(model, **settings) as engine:
        return generate(engine, jobs)


SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9, "top_logprobs": 3},
    {"temperature": 1.3, "top_k": 20, "min_p": 0.02},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {
        "temperature": 0.9,
        "repetition_penalty": 1.1,
        "repetition_counts_prompt": False,
        "frequency_penalty": -0.2,
        "score_from": 1,
    },
    # With few tokens to choose from, even a random drafter is sometimes right.
    {"temperature": 0, "logit_bias": {5: 50, 6: 50}},
    {"temperature": 0.8, "logit_bias": {7: 30, 8: 30, 9: 29}, "stop_token_ids": (9,), "min_new_tokens": 11},
]

DETAILS = [
    {"mask": "selected", "probe_ids": (9, 0, 9)},
    {},
    {"mask": "support"},
    {"mask": "selected"},
    {"probe_ids": (5,)},
]


def mixed_jobs(count=17, vocab=256, longest=90, new_tokens=24, seed=0):
    """Every kind of sampling and of detail, on prompts of many lengths, some with a prefix in common."""
    rng = random.Random(seed)
    common = [rng.randrange(vocab) for _ in range(longest // 2)]
    jobs = []
    for index in range(count):
        prompt = [rng.randrange(vocab) for _ in range(rng.randint(1, longest // 2))]
        sampling = SAMPLINGS[index % len(SAMPLINGS)]
        details = DETAILS[index % len(DETAILS)]
        params = SamplingParams(max_new_tokens=new_tokens + index % 5, seed=index, **sampling, **details)
        jobs.append((common + prompt if index % 3 else prompt, params))
    return jobs
