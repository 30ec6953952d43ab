"""`resume_ids` goes on as if the reply had never stopped."""

import pytest

from tests.checkpoints import EOS, VOCAB, byte_tokenizer
from tests.server.streams import open_stream

ROWS = ["output_token_logprobs", "output_token_sampling_mask", "output_token_sampling_logprobs"]
KANA = {"regex": "(あい|あう)(あい|あう)ん[あいう]{3}"}  # three tokens to a character


def ids_of(text):
    return byte_tokenizer().encode(text).ids


def request(resume_ids=None, **sampling):
    return {
        "input_ids": list(range(60, 95)),
        "sampling_params": {"max_new_tokens": 30, "sampling_seed": 5, "top_k": 40, **sampling},
        "return_logprob": True,
        "return_sampling_mask": True,
        "resume_ids": resume_ids,
    }


def assert_continues(whole, rest, cut):
    assert rest["output_ids"] == whole["output_ids"][cut:]
    for name in ROWS:
        assert rest["meta_info"][name] == whole["meta_info"][name][cut:]
    for name in ("finish_reason", "prompt_tokens"):
        assert rest["meta_info"][name] == whole["meta_info"][name]
    assert rest["meta_info"]["completion_tokens"] == len(rest["output_ids"])


@pytest.mark.parametrize(
    ("sampling", "reason"),
    [
        ({"repetition_penalty": 1.3, "frequency_penalty": 1.5, "presence_penalty": 0.5, "ignore_eos": True}, "length"),
        ({"min_new_tokens": 9, "logit_bias": {str(EOS): 100}}, "stop"),
        (KANA, "stop"),
        (KANA | {"stop": "ん"}, "stop"),
    ],
    ids=["penalties", "min_new_tokens", "grammar", "stop string"],
)
def test_a_reply_resumes_from_every_token(disaggregated, drafting, sampling, reason):
    whole = disaggregated.generate(**request(**sampling))
    ids = whole["output_ids"]
    assert whole["meta_info"]["finish_reason"]["type"] == reason and len(ids) > 9
    for fleet in (disaggregated, drafting):
        body = request([ids[:cut] for cut in range(len(ids) + 1)], **sampling)
        rests = fleet.generate(**body | {"input_ids": [body["input_ids"]] * (len(ids) + 1)})
        for cut, rest in enumerate(rests):
            assert_continues(whole, rest, cut)
            assert whole["text"].endswith(rest["text"])
        assert (rests[0]["text"], rests[-1]["text"]) == (whole["text"], "")


def test_each_of_n_choices_resumes_with_its_own_noise(disaggregated):
    wholes = disaggregated.generate(**request(n=3, ignore_eos=True))
    cuts = [4, 0, 11]
    resume_ids = [whole["output_ids"][:cut] or None for whole, cut in zip(wholes, cuts, strict=True)]
    for each in zip(wholes, disaggregated.generate(**request(resume_ids, n=3, ignore_eos=True)), cuts, strict=True):
        assert_continues(*each)


@pytest.mark.slow
def test_an_aborted_reply_and_its_continuation_are_the_undisturbed_one(disaggregated):
    """Until its end, all of this text may be a stop string or a part of a character, so an abort always finds some."""
    sampling = {
        "regex": "(あ[いう]){500}あんa",
        "stop": ["あん", "いあえ", "うあえ"],
        "max_new_tokens": None,
        "top_k": 2,
    }
    whole = disaggregated.generate(**request(**sampling))
    with open_stream(disaggregated, "/generate", rid="halted", **request(**sampling)) as events:
        next(events)
        assert disaggregated.post("/abort_request", {"rid": "halted"}).status_code == 200
        *_, first = events
    assert first["meta_info"]["finish_reason"]["type"] == "abort"
    rest = disaggregated.generate(**request(first["output_ids"], **sampling))
    assert_continues(whole, rest, len(first["output_ids"]))
    assert first["text"] + rest["text"] == whole["text"] and len(whole["text"]) == 1000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (request([1, VOCAB]), "outside the vocabulary"),
        (request([-1]), "outside the vocabulary"),
        (request([1] * 31), "max_new_tokens is 30"),
        (request([1] * 8190, max_new_tokens=None), "context length"),
        (request([1, EOS, 1]), "past the stop token 256"),
        (request(ids_of("a stop."), stop="stop"), "past the stop string 'stop'"),
        (request(ids_of("あえ"), **KANA), "grammar does not allow"),
        (request([1]) | {"logprob_start_len": 0}, "logprob_start_len"),
        (request([1], n=2), "each of the 2 replies"),
        (request([[1], [2]]), "each of the 1 replies"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ids_that_cannot_be_resumed_are_refused(disaggregated, body, cause, stream):
    response = disaggregated.post("/generate", body | {"stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "resume_ids") and cause in error["message"]
