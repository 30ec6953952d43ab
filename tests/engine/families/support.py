"""The logprob of each token of one prompt, which is several windows long."""

import random

import torch
from transformers import AutoModelForCausalLM

from engine.request import SamplingParams
from tests.checkpoints import VOCAB
from tests.engines import generate, running

PROMPT = random.Random(0).choices(range(VOCAB), k=150)
EXACT = {"device": "reference", "dtype": "float32"}
ROUNDING = 1e-4  # of float32, over a whole tiny model


def scores(engine, prompt=PROMPT):
    (reply,) = generate(engine, [(prompt, SamplingParams(max_new_tokens=0, score_from=1))])
    assert [score.id for score in reply.scores] == prompt[1:]
    return torch.tensor([score.logprob for score in reply.scores])


def ours(folder, prompt=PROMPT, *others, **settings):
    with running(folder, chunked_prefill_size=64, **settings) as engine:
        return torch.cat([scores(engine, each) for each in (prompt, *others)])


def theirs(folder, dtype, prompt=PROMPT, *others):
    """The plain implementations, since the others leave out soft caps and sinks."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain)
    ids = torch.tensor([prompt, *others])
    with torch.no_grad():
        logprobs = model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1)
    return logprobs.gather(2, ids[:, 1:, None]).flatten()
