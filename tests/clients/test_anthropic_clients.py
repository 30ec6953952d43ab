"""Each client finishes a streamed conversation with a tool call and a structured answer, by Messages."""

import json

import pytest
from pydantic import TypeAdapter

from tests.clients.weather import ASK, EXPECTED, MODEL, QUESTION, TOOL, Report, get_weather, result_of
from tests.server.apis import WEATHER, events_in
from tests.server.dialects import served_model
from tests.server.routes.messages import claude_code, replies

pytestmark = pytest.mark.slow


def checked(events):
    """The message that they build. The client by itself validates nothing."""
    from anthropic.types import RawMessageStreamEvent
    from anthropic.types.beta import BetaRawMessageStreamEvent

    for adapter in map(TypeAdapter, (RawMessageStreamEvent, BetaRawMessageStreamEvent)):
        for event in events:
            assert adapter.validate_json(json.dumps(event), strict=True, extra="forbid").type == event["type"]
    return replies.built(events)


def test_anthropics_types_take_every_kind_of_block_and_ending(tmp_path):
    from anthropic.types import ErrorResponse, Message

    model, text = served_model(tmp_path, "may think"), f"<think>So</think>Wait. {replies.CALL}"
    for ending, stops in (("stop", []), ("stop", ["."]), ("length", []), ("abort", [])):
        message, events = replies.replied(model, text, ending, tools=[replies.TOOL], stop_sequences=stops)
        assert (
            checked(events) == Message.model_validate_json(json.dumps(message), strict=True, extra="forbid").to_dict()
        )
    ErrorResponse.model_validate(replies.replied(model, text, "error")[1][-1], strict=True, extra="forbid")


def test_anthropic():
    import anthropic

    fields = {
        "model": MODEL,
        "tools": [
            {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
        ],
    }

    def turn(*messages, **more):
        with client.messages.stream(max_tokens=1024, messages=messages, **fields, **more) as stream:
            return stream.get_final_message()

    with anthropic.Anthropic() as client:
        (call,) = (first := turn(ASK)).content
        assert first.stop_reason == "tool_use"
        assert client.messages.count_tokens(messages=[ASK], **fields).input_tokens == (
            first.usage.input_tokens + first.usage.cache_read_input_tokens
        )
        raw = [each.to_dict() for each in client.messages.create(max_tokens=99, messages=[ASK], stream=True, **fields)]
        assert checked(raw)["content"][0]["input"] == call.input
        later = claude_code.results([call.to_dict()], get_weather(**call.input))
        second = turn(ASK, {"role": "assistant", "content": first.content}, later[1], output_format=Report)
        assert second.parsed_output == EXPECTED
        with pytest.raises(anthropic.BadRequestError, match="'web_search_20250305' is not supported"):
            tools = [{"type": "web_search_20250305", "name": "web_search"}]
            client.messages.create(model=MODEL, max_tokens=1, messages=[ASK], tools=tools)


def test_pydantic_ai(loop):
    from pydantic_ai import Agent

    async def run():
        async with Agent(f"anthropic:{MODEL}", tools=[get_weather], output_type=Report).run_stream(QUESTION) as result:
            return [each async for each in result.stream_output()]

    assert loop.run(run())[-1] == EXPECTED


def test_langchain():
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    agent = create_agent(ChatAnthropic(model=MODEL), [get_weather], response_format=Report)
    streamed = list(agent.stream({"messages": [ASK]}, {"recursion_limit": 8}, stream_mode=["messages", "values"]))
    assert sum(mode == "messages" for mode, _ in streamed) > 5
    assert streamed[-1][1]["structured_response"] == EXPECTED


def test_litellm(agent_fleet):
    import litellm

    def turn(*messages, **fields):
        fields |= {"api_base": agent_fleet.url, "tools": [TOOL], "stream": True}
        chunks = list(litellm.completion(f"anthropic/{MODEL}", list(messages), **fields))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    (call,) = (message := turn(ASK)).tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": result_of(call.function.arguments)}
    assert Report.model_validate_json(turn(ASK, message, result, response_format=Report).content) == EXPECTED


def test_claude_codes_requests(agent_fleet):
    def turn(body):
        response = agent_fleet.http.post(agent_fleet.url + claude_code.PATH, json=body, headers=claude_code.HEADERS)
        assert response.status_code == 200, response.text
        return checked(list(events_in([response.content])))

    messages = claude_code.opening("Read the file /project/port.txt and tell me the port.")
    first = turn(claude_code.turn(messages))
    assert (first["stop_reason"], first["content"][-1]["input"]["file_path"]) == ("tool_use", "/project/port.txt")
    messages += claude_code.results(first["content"], "1\tThe port is 8123.")
    second = turn(claude_code.turn(messages))
    assert second["stop_reason"] == "end_turn" and "8123" in second["content"][0]["text"]
    messages += [{"role": "assistant", "content": second["content"]}, {"role": "user", "content": "Which port was it?"}]
    third = turn(claude_code.turn(messages))
    assert "8123" in third["content"][0]["text"]
    for before, after in ((first["usage"], second["usage"]), (second["usage"], third["usage"])):
        assert after["cache_read_input_tokens"] >= 0.95 * (before["input_tokens"] + before["cache_read_input_tokens"])
