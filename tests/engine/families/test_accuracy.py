"""A real model on real text: Python's own reference manual."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from baton.train.trainer import product_dtype
from engine.layers.decoder import Decoder
from engine.request import SamplingParams
from engine.weights.files import model_folder
from tests.engines import generate, replies_of, running
from tests.fleet import SMALL_MODEL


def linear_summed_in_float32(layer, x):
    """What a bfloat16 product is. torch's own is many times slower on a processor without the instructions."""
    assert layer.bias is None
    return (x.float() @ layer.weight.float().T).to(x.dtype)


@pytest.mark.slow
def test_logprobs_are_no_further_from_float32_than_transformers_in_bfloat16_is(monkeypatch):
    if product_dtype() != torch.bfloat16:
        monkeypatch.setattr(torch.nn.Linear, "forward", linear_summed_in_float32)
    folder = model_folder(SMALL_MODEL)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [tokenizer.encode(topics[name]).ids[:size] for name, size in (("types", 1500), ("execmodel", 600))]
    replies = replies_of(folder, [(text, SamplingParams(max_new_tokens=0, score_from=1)) for text in texts])
    ours = torch.tensor([score.logprob for reply in replies for score in reply.scores])
    assert len(ours) >= 2000

    @torch.no_grad()
    def theirs(dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        logprobs = [model(torch.tensor([text])).logits[0].float().log_softmax(-1) for text in texts]
        return torch.cat([each[range(len(text) - 1), text[1:]] for each, text in zip(logprobs, texts, strict=True)])

    truth = theirs(torch.float32)
    our_error, their_error = (ours - truth).abs(), (theirs(torch.bfloat16) - truth).abs()
    for name, error in (("baton", our_error), ("transformers in bfloat16", their_error)):
        print(f"{name}: {len(error)} tokens, mean error {error.mean():.4f}, largest {error.max():.4f}")
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()


@pytest.mark.slow
def test_int8_stays_close_to_bfloat16(monkeypatch):
    tokenizer = Tokenizer.from_file(str(model_folder(SMALL_MODEL) / "tokenizer.json"))
    texts = [tokenizer.encode(topics[name]).ids[:513] for name in ("types", "execmodel", "formatstrings", "debugger")]
    buffers, project = [], Decoder.project
    monkeypatch.setattr(Decoder, "project", lambda self, logits: buffers.append(logits) or project(self, logits))

    def distributions(**settings):
        """Each text is scored in one step, which leaves its logits in the executor's buffer."""
        with running(SMALL_MODEL, max_running_requests=512, **settings) as engine:
            for text in texts:
                (reply,) = generate(engine, [(text, SamplingParams(max_new_tokens=0, score_from=1))])
                logprobs = buffers[-1].log_softmax(-1)
                scores = torch.tensor([score.logprob for score in reply.scores])
                torch.testing.assert_close(logprobs[range(512), text[1:]], scores, atol=1e-4, rtol=0)
                yield logprobs

    pairs = list(zip(list(distributions()), distributions(quantization="int8"), strict=True))
    divergence = torch.cat([(full.exp() * (full - rounded)).sum(-1) for full, rounded in pairs])
    agreement = torch.cat([full.argmax(-1) == rounded.argmax(-1) for full, rounded in pairs]).float().mean()
    print(f"int8: {len(divergence)} tokens, mean KL {divergence.mean():.4f}, same likeliest token {agreement:.1%}")
    assert 0 < divergence.mean() < 0.01
