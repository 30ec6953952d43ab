"""The logprob of each token of one prompt, which is several windows long."""

import random

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from engine.request import SamplingParams
from tests.checkpoints import VOCAB
from tests.engines import generate, running

PROMPT = random.Random(0).choices(range(VOCAB), k=150)
EXACT = {"device": "reference", "dtype": "float32"}
ROUNDING = 1e-4  # of float32, over a whole tiny model
TIE = 1e-5  # scores that are nearer than this may be ranked either way in float32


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


class _OtherSideOfTies(TorchFunctionMode):
    """Where the last of a top-k is tied with the next, it takes the next."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and (k := result.indices.shape[-1]) < args[0].shape[-1]:
            values, indices = args[0].topk(k + 1)
            is_tied = (values[..., k - 1 : k] - values[..., k:] < TIE) & (result.indices == indices[..., k - 1 : k])
            return type(result)((result.values, torch.where(is_tied, indices[..., k:], result.indices)))
        return result


def float32_error(logprobs, folder, prompt=PROMPT):
    """The largest distance from transformers. One expert or key more or less moves a logprob far, so ties count."""
    if (error := (logprobs - theirs(folder, torch.float32, prompt)).abs()).max() >= ROUNDING:
        with _OtherSideOfTies():
            error = error.minimum((logprobs - theirs(folder, torch.float32, prompt)).abs())
    return error.max()
