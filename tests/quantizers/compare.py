"""What must hold for a checkpoint that a tool wrote, beside the plain one with the values that the tool reads in it."""

import random

import torch

from engine.families.config import load_config
from engine.weights.checkpoint import Checkpoint
from engine.weights.tensors import ModelTensors
from tests.checkpoints import VOCAB
from tests.engine.families.support import EXACT, ROUNDING, float32_error, ours, theirs
from tests.engines import generate, mixed_jobs, replies_of, running

JOBS = mixed_jobs(count=7, new_tokens=8)[::2]
# In a single prompt, one near tie between experts can decide the mean error.
PROMPTS = [random.Random(seed).choices(range(VOCAB), k=100) for seed in range(6)]


def assert_same_values(folder, plain):
    spec = load_config(folder)
    stored, floats = (ModelTensors(Checkpoint(each), load_config(each)) for each in (folder, plain))
    for name, shape in spec.shapes.items():
        format = stored.format(name, *shape)
        rtol = 2e-7 if format and format.narrow else 0  # tools apply NVFP4's two scales in different orders
        torch.testing.assert_close(stored.weight(name, *shape).float(), floats.weight(name, *shape), atol=0, rtol=rtol)
    assert any(map(stored.is_quantized, spec.shapes))


def assert_near_transformers(folder, plain):
    truth = theirs(plain, torch.float32, *PROMPTS)
    assert float32_error(ours(folder, **EXACT), plain) < ROUNDING
    assert (ours(folder, *PROMPTS) - truth).abs().mean() <= (
        theirs(plain, torch.bfloat16, *PROMPTS) - truth
    ).abs().mean()


def assert_same_replies(folder):
    with running(folder, disable_radix_cache=True, disable_weight_sharing=True, threads=1) as engine:
        alone = [generate(engine, [job])[0] for job in JOBS]
        assert any(each.format for each in engine.weights.loader.matrices.values())
    drafter = {"speculative_algorithm": "NGRAM", "speculative_num_steps": 3}
    assert (together := replies_of(folder, JOBS, chunked_prefill_size=7, threads=2, **drafter)) == alone
    assert sum(each.stats.drafted_tokens for each in together)
