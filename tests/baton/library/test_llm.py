"""What `LLM` and `AsyncLLM` return, and what they refuse."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file

from baton import LLM, AsyncLLM, BatonError, LaunchError, RequestError
from tests.checkpoints import tiny_model

pytestmark = pytest.mark.slow
SAMPLED = {"max_tokens": 12, "temperature": 0.8, "top_k": 40, "seed": 7, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def bits(replies):
    return [(each.token_ids, each.logprobs) for each in replies]


def test_far_more_prompts_than_the_queue_holds_get_the_bits_of_http(llm, http):
    prompts = [f"prompt {number} " * (1 + number % 20) for number in range(150)]
    options = SAMPLED | {"n": 2, "stop": [*"abcdefghijklmnop"], "logit_bias": {5: 2.0}}
    replies = llm.generate(prompts, **options)
    body = {"prompt": prompts, "logprobs": 0, "return_token_ids": True, **options}
    choices = http.post("/v1/completions", body).json()["choices"]
    assert bits(replies) == [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]
    assert [(each.text, each.finish_reason, each.prompt_token_ids) for each in replies] == [
        (each["text"], each["finish_reason"], each["prompt_token_ids"]) for each in choices
    ]
    assert {each.finish_reason for each in replies} == {"stop", "length"}


def test_chat_gives_the_bits_of_http_whole_and_streamed(llm, http):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "return_token_ids": True, **SAMPLED}
    (choice,) = http.post("/v1/chat/completions", body).json()["choices"]
    rows = choice["logprobs"]["content"]
    reply = llm.chat(HELLO, top_logprobs=3, **SAMPLED)
    assert (reply.token_ids, reply.logprobs) == (choice["token_ids"], [row["logprob"] for row in rows])
    assert [[*top.values()] for top in reply.top_logprobs] == [[x["logprob"] for x in r["top_logprobs"]] for r in rows]
    assert reply.message == {"role": "assistant", "content": choice["message"]["content"]}
    pieces = list(llm.stream_chat(HELLO, **SAMPLED))
    assert "".join(piece.text for piece in pieces) == reply.text
    assert [logprob for piece in pieces for logprob in piece.logprobs] == reply.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert bits(llm.chat([HELLO, [*HELLO, reply.message, *HELLO]], **SAMPLED))[0] == bits([reply])[0]


def test_a_prompt_is_scored_as_http_scores_it(llm, http):
    body = {"prompt": "score this", "echo": True, "logprobs": 0, "max_tokens": 0}
    expected = http.post("/v1/completions", body).json()["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert llm.generate("score this", max_tokens=0, prompt_logprobs=True).prompt_logprobs == expected


def test_prompts_come_in_any_container_and_from_any_thread(llm):
    reply = llm.generate("abc", **SAMPLED)
    ids = reply.prompt_token_ids
    assert llm.generate(ids, **SAMPLED) == llm.generate(np.array(ids), **SAMPLED | {"seed": np.int64(7)}) == reply
    assert llm.generate(iter(["abc"]), **SAMPLED) == llm.generate(np.array([ids]), **SAMPLED) == [reply]
    assert llm.generate([]) == llm.chat([]) == []
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda _: llm.generate("abc", **SAMPLED), range(40))) == [reply] * 40
    unseeded = llm.generate("abc")
    assert llm.generate("abc", seed=unseeded.seed) == unseeded


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a"] * 300 + ["b" * 300]), "prompts[300]: prompt has 300 tokens"),
        (lambda llm: llm.generate(["a", None]), "prompts[1]: prompt must be"),
        (lambda llm: llm.generate("a", temprature=1), "did you mean temperature?"),
        (lambda llm: llm.generate("a", max_new_tokens=1), "max_new_tokens is not supported; did you mean max_tokens?"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature must be"),
        (lambda llm: llm.generate("a", max_tokens=-1), "max_tokens must be between"),
        (lambda llm: llm.generate("a", stream=True), "use stream_generate"),
        (lambda llm: llm.generate("a", n=9), "the limit is 8"),
        (lambda llm: llm.generate("a" * 200, n=4), "the limit is 600"),
        (lambda llm: llm.generate(["a"] * 50, regex="("), "regex"),
        (lambda llm: llm.generate("a", stop=object()), "plain data"),
        (lambda llm: llm.chat("Hello"), "messages must be a list"),
        (lambda llm: llm.chat([HELLO, [{"role": "user"}]]), "conversations[1]: messages[0].content is required"),
        (lambda llm: llm.update_weights([]), "no tensors"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(llm, call, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        call(llm)
    assert len(llm.generate("a", n=8, **SAMPLED)) == 8


def test_the_bar_counts_replies(llm, capsys, monkeypatch):
    monkeypatch.setattr("baton.library.llm._BAR_DELAY_SECONDS", 0)
    llm.generate(["a", "b", "c"], n=2)
    assert "6/6" in capsys.readouterr().err
    llm.generate(["a", "b", "c"], use_tqdm=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decode_worker": 1}, "unknown setting decode_worker; did you mean decode_workers?"),
        ({"decode_workers": 0}, "decode_workers must be at least 1"),
        ({"model_path": "/no/such/folder"}, "/no/such/folder does not exist"),
    ],
)
def test_a_launch_that_fails_says_why(settings, message):
    with pytest.raises(LaunchError, match=re.escape(message)):
        LLM(**settings)


def test_async_calls_and_updates_give_the_same_bits(llm, tiny, tmp_path):
    other = tiny_model(tmp_path / "other", seed=1)
    model, norm = transformers.AutoModelForCausalLM.from_pretrained(other), "model.norm.weight"
    prompts = [f"prompt {number}" for number in range(30)]
    expected = llm.generate(prompts, **SAMPLED)

    async def run():
        async with AsyncLLM(tiny, prefill_workers=0, threads=1, weights_dir=tmp_path / "weights") as ours:
            assert bits(await asyncio.gather(*(ours.generate(each, **SAMPLED) for each in prompts))) == bits(expected)
            pieces = [piece async for piece in ours.stream_chat(HELLO, **SAMPLED)]
            assert [id for piece in pieces for id in piece.token_ids] == (await ours.chat(HELLO, **SAMPLED)).token_ids

            await ours.update_weights(other, version="disk")
            from_disk = await ours.generate(prompts, **SAMPLED)
            await ours.update_weights(tiny)
            await ours.update_weights(model.named_parameters(), version=1)
            updated = await ours.generate(prompts, **SAMPLED)
            assert bits(updated) == bits(from_disk) != bits(expected) and updated[0].weight_version == "1"

            with pytest.raises(BatonError, match="has shape"):
                await ours.update_weights({norm: model.lm_head.weight}, version=2)
            assert await ours.generate(prompts, **SAMPLED) == updated
        with pytest.raises(BatonError, match="closed"):
            await ours.generate("a")

    asyncio.run(asyncio.wait_for(run(), 200))
    assert list((tmp_path / "weights").iterdir()) == []

    original = load_file(tiny / "model.safetensors")[norm]
    llm.update_weights({norm: original * 2}, version="part")
    assert bits(llm.generate(prompts, **SAMPLED)) != bits(expected)
    llm.update_weights({norm: original}, version=expected[0].weight_version)
    assert llm.generate(prompts, **SAMPLED) == expected


def test_released_memory_comes_back_with_the_same_bits(llm):
    expected = llm.generate(["a prompt"], **SAMPLED)
    llm.release_memory_occupation()
    llm.resume_memory_occupation(["weights"])
    with pytest.raises(BatonError, match="call resume_memory_occupation"):
        llm.generate("a prompt")
    llm.resume_memory_occupation(["kv_cache"])
    assert bits(llm.generate(["a prompt"], **SAMPLED)) == bits(expected)
