"""A tiny model on the cuda device, through the real loop."""

import tempfile
import unittest
from pathlib import Path

import pytest

from benchmarks.random_model import LLAMA_8B, write_random_model
from engine.device.cpu.library import NotBuiltError, load_library
from engine.request import SamplingParams
from tests.engine.device.cuda.target import DTYPES, ON_GPU, THOROUGH
from tests.engines import generate, mixed_jobs, replies_of, running

TINY = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "num_experts": 2,
    "num_experts_per_tok": 2,  # all, since a near tie between experts would defeat any tolerance
    "moe_intermediate_size": 24,
    "mlp_only_layers": [0],
}
DRAFTER = TINY | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
# The most that a logprob may differ from the cpu device's, which rounds its KV to bfloat16 as that dtype does here.
TOLERANCE = 0.1

if ON_GPU:
    JOBS = mixed_jobs(count=33, longest=400, new_tokens=40)
else:  # the interpreter takes half a second for a step
    JOBS = mixed_jobs(count=8, longest=24, new_tokens=3)[slice(None) if THOROUGH else slice(1, None, 3)]
if THOROUGH:  # long and repetitive enough for looked-up drafts
    JOBS.append(([5, 6, 6, 5], SamplingParams(max_new_tokens=16, seed=99, temperature=4, logit_bias={5: 50, 6: 50})))


def cpu_or_reference():
    try:
        load_library()
    except NotBuiltError:
        return "reference"
    return "cpu"


class TestTinyModel(unittest.TestCase):
    dtype = DTYPES[0]

    @classmethod
    def setUpClass(cls):
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.model, cls.drafter = (
            write_random_model(folder / "model", TINY),
            write_random_model(folder / "draft", DRAFTER),
        )
        cls.cuda = {"device": "cuda", "dtype": cls.dtype}
        cls.replies = replies_of(cls.model, JOBS, **cls.cuda)

    def check_equal(self, replies):
        self.assertTrue(replies == self.replies, "the replies differ")

    def test_logprobs_are_close_to_the_cpu_devices(self):
        texts = [prompt + reply.ids for (prompt, _), reply in zip(JOBS, self.replies, strict=True)]
        jobs = [(text, SamplingParams(max_new_tokens=0, score_from=1)) for text in texts]
        ours, theirs = (
            replies_of(self.model, jobs, **self.cuda),
            replies_of(self.model, jobs, device=cpu_or_reference()),
        )
        for text, got, expected in zip(texts, ours, theirs, strict=True):
            errors = [abs(a.logprob - b.logprob) for a, b in zip(got.scores, expected.scores, strict=True)]
            self.assertEqual(len(errors), len(text) - 1)
            self.assertLess(max(errors), TOLERANCE)
        # The second job samples at temperature 1, so its tokens have the logprobs that scoring them gives.
        index = next(index for index, (_, params) in enumerate(JOBS) if params.seed == 1)
        sampled = [token.logprob for token in self.replies[index].tokens]
        self.assertEqual(sampled, [token.logprob for token in ours[index].scores[-len(sampled) :]])

    def test_a_reply_is_the_same_alone_and_from_the_cache(self):
        with running(self.model, **self.cuda, page_size=4, disable_graph=True) as engine:
            alone = [generate(engine, [job])[0] for job in JOBS]
        self.check_equal(alone)
        self.assertGreater(sum(reply.stats.cached_tokens for reply in alone), 0)

    @pytest.mark.slow
    def test_a_drafter_and_small_chunks_change_nothing(self):
        drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(self.drafter)}
        self.check_speculation(**drafter, speculative_num_steps=2, chunked_prefill_size=19)

    @unittest.skipUnless(THOROUGH, "slow under the interpreter")
    def test_looked_up_drafts_change_nothing(self):
        self.check_speculation(speculative_algorithm="NGRAM", speculative_num_steps=3, disable_overlap_schedule=True)

    def check_speculation(self, **settings):
        self.check_equal(replies := replies_of(self.model, JOBS, **self.cuda, **settings))
        accepted, drafted = (
            sum(getattr(each.stats, f"{n}_tokens") for each in replies) for n in ("accepted", "drafted")
        )
        self.assertTrue(0 < accepted < drafted, f"{accepted} of {drafted} drafts were accepted")
        return replies


@unittest.skipUnless(THOROUGH, "slow under the interpreter")
class TestTinyModelInFloat32(TestTinyModel):
    dtype = "float32"

    def check_speculation(self, **settings):
        """A broken drafter changes no reply, so its drafts are compared too."""
        expected = replies_of(self.model, JOBS, device="reference", dtype="float32", **settings)
        self.assertEqual(
            [each.stats for each in super().check_speculation(**settings)], [each.stats for each in expected]
        )

    def test_tokens_are_the_reference_devices(self):
        for got, expected in zip(
            self.replies, replies_of(self.model, JOBS, device="reference", dtype="float32"), strict=True
        ):
            self.assertEqual(got.ids, expected.ids)
            self.assertLess(
                max(abs(a.logprob - b.logprob) for a, b in zip(got.tokens, expected.tokens, strict=True)), 1e-4
            )


@unittest.skipUnless(ON_GPU, "takes hours under the interpreter")
class TestWideModel(unittest.TestCase):
    """Triton builds other kernels for a real model's aligned sizes: pipelined, and with loops that run many times."""

    device = "cuda"

    def test_two_layers_of_an_8b_model_are_right_and_exact(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        model = write_random_model(folder, LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 256})
        jobs = mixed_jobs(count=20, longest=2000, new_tokens=8)
        scored = [((jobs[1][0] * 300)[:300], SamplingParams(max_new_tokens=0, score_from=1))]
        with running(model, device=self.device, max_total_tokens=32768) as engine:
            batched, (ours,) = generate(engine, jobs), generate(engine, scored)
        alone = replies_of(model, jobs, device=self.device, max_running_requests=1, chunked_prefill_size=50)
        self.assertTrue(alone == batched, "the replies differ")
        (theirs,) = replies_of(model, scored, device=cpu_or_reference())
        errors = [abs(a.logprob - b.logprob) for a, b in zip(ours.scores, theirs.scores, strict=True)]
        self.assertLess(max(errors), TOLERANCE)
