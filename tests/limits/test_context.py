"""The context length, which has no value of its own in the docs: the model, a flag or the pool gives it."""

import re

import pytest

from engine.errors import LaunchError
from engine.request import SamplingParams
from tests.checkpoints import SHAPE
from tests.engines import replies_of
from tests.fleet import Fleet
from tests.limits.case import NATIVE, outcome
from tests.limits.rigs import capped
from tests.served import assert_all_pages_come_back

POSITIONS = SHAPE["max_position_embeddings"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "context"),
    [
        ((), POSITIONS),
        (("--context-length", 100), 100),
        (("--max-total-tokens", 111), 96),
        (("--max-total-tokens", 160, "--speculative-algorithm", "NGRAM"), 160 - 3 * 17),
    ],
    ids=str,
)
def test_requests_fill_the_context_and_none_passes_it(tiny, flags, context):
    def body(tokens):
        sampling = {"max_new_tokens": context, "ignore_eos": True, "logit_bias": {7: 100}, "n": 2}
        return {"input_ids": [7] * tokens, "sampling_params": sampling}

    with Fleet(tiny, "--threads", 1, *flags) as fleet, capped(fleet.process.pid, 64):
        assert re.search(f"^400 .*context length is {context},", outcome(fleet.post(NATIVE, body(context))))
        for tokens in (context - 1, 1):
            assert [len(reply["output_ids"]) for reply in fleet.generate(**body(tokens))] == [context - tokens] * 2
        assert_all_pages_come_back(fleet)


@pytest.mark.parametrize(
    ("pool", "context", "refusal"),
    [(8192, POSITIONS, f"more than the model's {POSITIONS}"), (96, 96, "has 96 tokens, but one request needs 97")],
    ids=["the model's", "the pool's"],
)
def test_a_launch_may_ask_for_all_the_context_that_there_is_and_no_more(tiny, pool, context, refusal):
    (reply,) = replies_of(tiny, [([5], SamplingParams(None))], max_total_tokens=pool, context_length=context)
    assert len(reply.tokens) == context - 1
    with pytest.raises(LaunchError, match=refusal):
        replies_of(tiny, [], max_total_tokens=pool, context_length=context + 1)
