"""Constrained replies are valid, and the same however they were produced."""

import pytest

from engine.request import SamplingParams
from tests.checkpoints import EOS
from tests.engine.grammar.schemas import generated_schemas
from tests.engine.grammar.support import assert_valid, grammar, ids_of, text_of
from tests.engines import replies_of
from tests.heads import DRAFTERS, drafter_settings

SCHEMAS = generated_schemas(200)
SAMPLINGS = [
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 30, "top_logprobs": 2},
    {"temperature": 0, "frequency_penalty": 0.5},
]
# A random model would seldom close a string. The other likings give the drafters something to guess.
BIAS = (
    dict.fromkeys([*ids_of('"]}'), EOS], 5.0) | dict.fromkeys(ids_of("a1,.@"), 3.0) | dict.fromkeys(ids_of("\n"), -3.0)
)


def job(index, source, kind="json_schema"):
    sampling = SAMPLINGS[index % len(SAMPLINGS)]
    params = SamplingParams(
        max_new_tokens=150,
        seed=index,
        stop_token_ids=(EOS,),
        logit_bias=BIAS,
        grammar=grammar(source, kind),
        **sampling,
    )
    return ids_of(f'{index}: {{"a": "a", "b": [1, null, true]}}'), params


JOBS = [job(index, schema) for index, schema in enumerate(SCHEMAS)]
# xgrammar alone, and both libraries in one reply.
NESTED = 'root ::= "[" (root ("," root)*)? "]" | [a1]+'
EITHER = {"type": "or", "elements": [{"type": "grammar", "grammar": NESTED}, {"type": "regex", "pattern": "[a1.]{9}"}]}
JOBS += [job(index, NESTED, "ebnf") for index in range(12)]
JOBS += [job(index, {"format": EITHER}, "structural_tag") for index in range(12)]


@pytest.fixture(scope="module")
def plain(target):
    return replies_of(target, JOBS, disable_overlap_schedule=True)


def test_every_finished_reply_is_valid(plain):
    assert {reply.finish.reason for reply in plain} <= {"stop", "length"}
    finished = [(schema, reply) for schema, reply in zip(SCHEMAS, plain, strict=False) if reply.finish.reason == "stop"]
    assert len(finished) > 0.9 * len(SCHEMAS)
    for schema, reply in finished:
        assert_valid(schema, text_of(reply.ids))


def test_overlap_changes_nothing(target, plain):
    assert replies_of(target, JOBS) == plain


@pytest.mark.parametrize("drafter", [None, *DRAFTERS])
@pytest.mark.slow_except("EAGLE3")
def test_speculation_and_retraction_change_nothing(target, plain, tmp_path, drafter):
    settings = drafter_settings(drafter, tmp_path) | {"speculative_num_steps": 3} if drafter else {}
    replies = replies_of(target, JOBS, max_total_tokens=640, **settings)
    assert replies == plain
    assert sum(reply.stats.retractions for reply in replies) > 0
    if drafter:
        accepted = sum(reply.stats.accepted_tokens for reply in replies)
        assert 0 < accepted < sum(reply.stats.drafted_tokens for reply in replies)


def test_a_refused_grammar_ends_only_its_own_request(target, plain):
    first, refused, second = replies_of(target, [JOBS[0], job(0, {"contains": {}}), JOBS[1]])
    assert [first, second] == plain[:2]
    assert (refused.finish.reason, refused.finish.message) == ("refused", "contains at # cannot be enforced")
    assert len(refused.outputs) == 1
