"""Each client finishes a streamed conversation with a tool call and a structured answer, by Responses and by Chat."""

import openai
import pytest
from openai.types.chat import ChatCompletionChunk

from tests.clients.weather import ASK, EXPECTED, MODEL, QUESTION, TOOL, Report, get_weather, result_of
from tests.server.apis import WEATHER
from tests.server.strict import checked_stream

pytestmark = pytest.mark.slow
each_api = pytest.mark.parametrize("api", ["responses", "chat"])


def test_openai_by_responses():
    tools = [{"type": "function", **WEATHER}]

    def turn(**fields):
        with client.responses.stream(model=MODEL, tools=tools, **fields) as stream:
            return stream.get_final_response()

    with openai.OpenAI() as client:
        first = turn(input=QUESTION)
        (call,) = first.output
        events = client.responses.create(model=MODEL, input=QUESTION, tools=tools, stream=True)
        assert checked_stream([event.to_dict() for event in events])["output"][0]["arguments"] == call.arguments
        result = {"type": "function_call_output", "call_id": call.call_id, "output": result_of(call.arguments)}
        stored = turn(input=[result], previous_response_id=first.id, text_format=Report)
        resent = turn(input=[ASK, call, result], text_format=Report)
        assert stored.output_parsed == resent.output_parsed == EXPECTED
        assert (
            stored.usage.input_tokens == resent.usage.input_tokens > resent.usage.input_tokens_details.cached_tokens > 0
        )
        assert client.responses.retrieve(stored.id).output_text == stored.output_text
        client.responses.delete(stored.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(stored.id)


def test_openai_by_chat():
    def turn(*messages, **fields):
        tools = [{"type": "function", "function": WEATHER | {"strict": True}}]  # or the helper refuses to parse
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools, **fields) as stream:
            for chunk in (event.chunk for event in stream if event.type == "chunk"):
                ChatCompletionChunk.model_validate_json(chunk.to_json(), strict=True)
            return stream.get_final_completion().choices[0].message

    with openai.OpenAI() as client:
        (call,) = (message := turn(ASK)).tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": result_of(call.function.arguments)}
        assert turn(ASK, message, result, response_format=Report).parsed == EXPECTED


def test_a_custom_tools_regex_is_enforced():
    tool = {
        "type": "custom",
        "name": "dial",
        "format": {"type": "grammar", "syntax": "regex", "definition": r"7\d|8\d"},
    }
    with openai.OpenAI() as client:
        choice = {"type": "custom", "name": "dial"}
        (call,) = client.responses.create(model=MODEL, input="Dial 12345.", tools=[tool], tool_choice=choice).output
    assert len(call.input) == 2 and 70 <= int(call.input) < 90


@each_api
def test_the_agents_sdk(api, loop):
    import agents

    async def run():
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(use_responses=False)) if api == "chat" else None
        agent = agents.Agent("Forecaster", model=MODEL, tools=[agents.function_tool(get_weather)], output_type=Report)
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        return [event.data.type async for event in result.stream_events() if event.type == "raw_response_event"], result

    types, result = loop.run(run())
    assert {"response.function_call_arguments.delta", "response.output_text.delta"} <= set(types)
    assert result.final_output == EXPECTED


@each_api
def test_pydantic_ai(api, loop):
    from pydantic_ai import Agent

    async def run():
        agent = Agent(f"openai-{api}:{MODEL}", tools=[get_weather], output_type=Report)
        async with agent.run_stream(QUESTION) as result:
            return [each async for each in result.stream_output()]

    assert loop.run(run())[-1] == EXPECTED


@each_api
def test_langchain(api):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(
        ChatOpenAI(model=MODEL, use_responses_api=api == "responses" or None), [get_weather], response_format=Report
    )
    streamed = list(agent.stream({"messages": [ASK]}, {"recursion_limit": 8}, stream_mode=["messages", "values"]))
    assert sum(mode == "messages" for mode, _ in streamed) > 5
    assert streamed[-1][1]["structured_response"] == EXPECTED


@each_api
def test_litellm(api):
    import litellm

    def turn(*messages, **fields):
        model = f"openai/responses/{MODEL}" if api == "responses" else f"openai/{MODEL}"
        chunks = list(litellm.completion(model, list(messages), tools=[TOOL], stream=True, **fields))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    (call,) = (message := turn(ASK)).tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": result_of(call.function.arguments)}
    assert Report.model_validate_json(turn(ASK, message, result, response_format=Report).content) == EXPECTED
