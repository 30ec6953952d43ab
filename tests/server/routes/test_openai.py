"""The OpenAI routes, through the official client."""

import asyncio
import threading

import openai
import pytest
from openai import types

from tests.fleet import REPLY_SECONDS, SMALL_MODEL, Fleet
from tests.server.dialects import served_model
from tests.server.streams import all_events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": SMALL_MODEL, "messages": QUESTION}
COUNTING = {"model": SMALL_MODEL, "prompt": "one, two, three, four,", "temperature": 0}
EOS = 2


def tokens_of(fleet: Fleet, text: str) -> list[int]:
    return fleet.post("/tokenize", {"prompt": text}).json()["tokens"]


def test_chat_answers_and_stops_at_eos(client: openai.OpenAI) -> None:
    reply = client.chat.completions.create(**CHAT, temperature=0, extra_body={"return_token_ids": True})
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert (choice.message.role, choice.finish_reason, choice.token_ids[-1]) == ("assistant", "stop", EOS)
    assert reply.usage.completion_tokens == len(choice.token_ids)
    assert reply.usage.total_tokens == len(choice.prompt_token_ids) + len(choice.token_ids)


def test_a_stream_equals_the_whole_reply_and_its_seed_replays_it(client: openai.OpenAI) -> None:
    request = CHAT | {"temperature": 1.5, "max_completion_tokens": 6, "logprobs": True, "top_logprobs": 2, "n": 2}
    whole = client.chat.completions.create(**request, extra_body={"ignore_eos": True})
    assert whole.seed < 2**53
    with client.chat.completions.stream(
        **request, seed=whole.seed, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert chunks[-1].choices == [] and chunks[-1].usage.completion_tokens == whole.usage.completion_tokens == 12
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [row for part in parts for row in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert [len(row.top_logprobs) for row in choice.logprobs.content] == [2] * 6


def test_samples_differ_and_share_one_prompt_count(fleet: Fleet, client: openai.OpenAI) -> None:
    reply = client.completions.create(model=SMALL_MODEL, prompt="Once", n=3, max_tokens=3, temperature=2, seed=1)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.text for choice in reply.choices}) == 3
    assert reply.usage.prompt_tokens == len(tokens_of(fleet, "Once"))


def test_the_async_client_streams_without_a_usage_chunk(fleet: Fleet) -> None:
    async def stream() -> list:
        async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="none", max_retries=0) as client:
            return [chunk async for chunk in await client.completions.create(**COUNTING, max_tokens=3, stream=True)]

    assert "".join(chunk.choices[0].text for chunk in asyncio.run(stream())) == " five, six"


def test_parts_the_developer_role_and_input_ids_give_the_same_prompt(client: openai.OpenAI) -> None:
    def prompt(messages: list, **extra: object) -> list[int]:
        reply = client.chat.completions.create(
            model=SMALL_MODEL, messages=messages, max_tokens=0, extra_body={"return_token_ids": True, **extra}
        )
        return reply.choices[0].prompt_token_ids

    plain = prompt([{"role": "system", "content": "Be\nbrief."}, *QUESTION])
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    assert prompt([{"role": "developer", "content": parts}, *QUESTION]) == plain != prompt(QUESTION)
    assert prompt(QUESTION, input_ids=plain) == plain


def test_a_stop_string_across_tokens(client: openai.OpenAI) -> None:
    request = COUNTING | {"stop": ["never", "e, si"], "logprobs": 0}
    whole = client.completions.create(**request)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" fiv", "stop")
    assert whole.choices[0].logprobs.tokens == [" five", ",", " six"] and whole.usage.completion_tokens == 3
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == " fiv"
    assert client.completions.create(**request, extra_body={"no_stop_trim": True}).choices[0].text == " five, si"
    assert client.completions.create(**COUNTING, stop=",", extra_body={"min_tokens": 2}).choices[0].text == " five, six"


def test_characters_that_span_tokens_arrive_whole(client: openai.OpenAI) -> None:
    messages = [{"role": "user", "content": "Parrots!"}, {"role": "assistant", "content": "🦜" * 6}]
    extra = {"continue_final_message": True}
    stream = client.chat.completions.create(
        model=SMALL_MODEL, messages=messages, temperature=0, max_tokens=8, logprobs=True, stream=True, extra_body=extra
    )
    parts = [chunk.choices[0] for chunk in stream]
    rows = [row for part in parts for row in part.logprobs.content]
    text = "".join(part.delta.content for part in parts)
    assert text.startswith("🦜") and rows[0].token.startswith("bytes:")
    assert b"".join(bytes(row.bytes) for row in rows).decode(errors="replace") == text


def test_batched_and_token_id_prompts(fleet: Fleet, client: openai.OpenAI) -> None:
    texts = [COUNTING["prompt"], "The capital of France is"]

    def complete(prompt: object) -> list[str]:
        return [each.text for each in client.completions.create(**COUNTING | {"prompt": prompt}, max_tokens=1).choices]

    ids = [tokens_of(fleet, text) for text in texts]
    assert complete(texts) == complete(ids) == complete(ids[0]) + complete(ids[1]) == [" five", " Paris"]


def test_echo_scores_a_prompt_as_it_was_generated(client: openai.OpenAI) -> None:
    generated = client.completions.create(**COUNTING, max_tokens=2, logprobs=1, echo=True).choices[0]
    assert generated.text == COUNTING["prompt"] + " five,"
    reply = client.completions.create(**COUNTING | {"prompt": generated.text}, max_tokens=0, logprobs=1, echo=True)
    scored = reply.choices[0]
    assert (scored.text, reply.usage.completion_tokens) == (generated.text, 0)
    assert scored.logprobs.token_logprobs[0] is None
    assert scored.logprobs.token_logprobs[1:] == generated.logprobs.token_logprobs[1:]
    assert scored.logprobs.text_offset == generated.logprobs.text_offset
    for token, offset in zip(scored.logprobs.tokens, scored.logprobs.text_offset, strict=True):
        assert scored.text.startswith(token, offset)


def test_eos_has_a_logprob_row_but_no_text(client: openai.OpenAI) -> None:
    request = COUNTING | {"logit_bias": {str(EOS): 100}, "logprobs": 1, "max_tokens": 2}
    choice = client.completions.create(**request).choices[0]
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == ("", ["<|im_end|>"], "stop")
    shown = client.completions.create(**request, extra_body={"ignore_eos": True, "skip_special_tokens": False})
    assert shown.choices[0].text == "<|im_end|>" * 2


def test_cached_tokens_and_the_cache_salt(client: openai.OpenAI) -> None:
    def cached(salt: str) -> int:
        reply = client.chat.completions.create(
            **CHAT, max_tokens=1, extra_body={"cache_salt": salt, "return_meta_info": True}
        )
        assert reply.choices[0].meta_info["cached_tokens"] == reply.usage.prompt_tokens_details.cached_tokens
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("first"), cached("first"), cached("second")] == [0, 32, 0]


# A value that asks for something, for each field of the package's request types.
SERVED = {
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "temperature": 0.5,
    "top_p": 0.5,
    "logit_bias": {"5": 1},
    "max_tokens": 1,
    "n": 2,
    "seed": 1,
    "stop": ["x"],
    "stream_options": {"include_usage": True, "include_obfuscation": True},
    "user": "me",
}
SERVED_BY_CHAT = SERVED | {
    **CHAT,
    "logprobs": True,
    "top_logprobs": 1,
    "max_completion_tokens": 1,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "Paris"},
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "none",
    "response_format": {"type": "text"},
    "safety_identifier": "me",
    "service_tier": "flex",
    "tool_choice": "auto",
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "verbosity": "medium",
}
REFUSED_BY_CHAT = {
    "audio": {"format": "wav", "voice": "ash"},
    "function_call": {"name": "f"},
    "functions": [{"name": "f"}],
    "modalities": ["audio"],
    "moderation": {"model": "m"},
    "reasoning_effort": "high",
    "store": True,
    "verbosity": "low",
    "web_search_options": {"search_context_size": "low"},
}


@pytest.mark.parametrize(
    ("path", "served", "refused", "whole", "chunk"),
    [
        (
            "chat/completions",
            SERVED_BY_CHAT,
            REFUSED_BY_CHAT,
            types.chat.ChatCompletion,
            types.chat.ChatCompletionChunk,
        ),
        (
            "completions",
            SERVED | COUNTING | {"best_of": 2, "echo": True, "logprobs": None},
            {"best_of": 3, "suffix": "."},
            types.Completion,
            types.Completion,
        ),
    ],
    ids=["chat", "completions"],
)
def test_each_of_openais_fields_is_served_or_refused_by_name(fleet: Fleet, path, served, refused, whole, chunk) -> None:
    whole.model_validate(fleet.post(f"/v1/{path}", served).json())
    assert chunk.model_validate(all_events(fleet, f"/v1/{path}", **served)[-1]).usage.completion_tokens == 2
    for name, value in refused.items():
        assert fleet.post(f"/v1/{path}", served | {name: value}).json()["error"]["param"] == name


def test_the_stream_helper_rebuilds_every_choice(client: openai.OpenAI) -> None:
    request = CHAT | {"n": 3, "seed": 1, "max_tokens": 3, "logprobs": True, "temperature": 2}
    with client.chat.completions.stream(**request) as stream:
        events = list(stream)
        streamed = stream.current_completion_snapshot
    assert [event.chunk.choices[0].index for event in events if event.type == "chunk"][:3] == [0, 1, 2]
    for ours, whole in zip(streamed.choices, client.chat.completions.create(**request).choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert ours.logprobs.content == whole.logprobs.content


def test_chat_gives_a_trainer_its_id_tokens_and_masks(fleet: Fleet) -> None:
    body = CHAT | {"max_tokens": 2, "top_k": 3, "rid": "mine", "return_token_ids": True, "return_sampling_mask": True}
    assert fleet.post("/v1/chat/completions", body).json()["error"]["param"] == "return_sampling_mask"
    reply = fleet.post("/v1/chat/completions", body | {"return_meta_info": True}).json()
    (choice,) = reply["choices"]
    assert reply["id"] == choice["meta_info"]["id"] == "mine"
    for id, mask in zip(choice["response_token_ids"], choice["meta_info"]["output_token_sampling_mask"], strict=True):
        assert id in mask and len(mask) == 3


def test_huge_texts_hold_up_neither_the_loop_nor_an_ordinary_prompt(tmp_path) -> None:
    model, release = served_model(tmp_path, "plain"), threading.Event()

    async def run() -> list:
        huge = [asyncio.create_task(model.offload(1 << 20, lambda: release.wait(REPLY_SECONDS))) for _ in range(4)]
        await asyncio.sleep(0)
        (prompt,) = await model.encode_prompts(["a" * 3000], model.config.max_positions)
        assert len(prompt) == 3000 and not any(task.done() for task in huge)
        release.set()
        return await asyncio.gather(*huge)

    assert asyncio.run(run()) == [True] * 4


def test_models(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [SMALL_MODEL]
    assert client.models.retrieve(SMALL_MODEL).id == SMALL_MODEL
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="another", messages=QUESTION)
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")
