"""Every API that generates, behind one interface, so that one test covers them all.

A conversation is given in Chat's shape, with `max_tokens` and `temperature`. Each class words it in its own way.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def tool_round(id, city, result, words=""):
    call = {"id": id, "type": "function", "function": {"name": "get_weather", "arguments": json.dumps({"city": city})}}
    return [
        {"role": "assistant", "content": words, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


CONVERSATION = {
    "messages": [
        {"role": "system", "content": "You answer briefly."},
        {"role": "user", "content": "Hello!"},
        {"role": "assistant", "content": "Hello. What can I do?"},
        {"role": "user", "content": "What is the weather in Zürich?"},
        *tool_round("call_1", "Zürich", "Snow, -2 °C", words="I will look."),
    ],
    "tools": [{"type": "function", "function": WEATHER}],
    "max_tokens": 8,
    "temperature": 0,
}


def asking(text, max_tokens):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}


@dataclass
class Answer:
    text: str
    prompt_tokens: int  # with the cached ones
    output_tokens: int
    cached_tokens: int = field(compare=False)


class Api:
    path: str

    def body(self, conversation):
        raise NotImplementedError

    def whole(self, reply):
        raise NotImplementedError

    def streamed(self, events):
        """Its text must come from the deltas."""
        raise NotImplementedError

    def was_aborted(self, events):
        raise NotImplementedError

    def post(self, fleet, conversation, stream=False, **options):
        return fleet.http.post(fleet.url + self.path, json=self.body(conversation) | {"stream": stream}, **options)

    @contextmanager
    def open(self, fleet, conversation):
        """A stream's events. Leaving the block closes the connection."""
        body = self.body(conversation) | {"stream": True}
        with fleet.http.stream("POST", fleet.url + self.path, json=body) as response:
            assert response.status_code == 200, response.read()
            yield events_in(response.iter_bytes())

    def ask(self, fleet, conversation, stream=False):
        response = self.post(fleet, conversation, stream)
        assert response.status_code == 200, response.text
        return self.streamed(list(events_in([response.content]))) if stream else self.whole(response.json())


def events_in(chunks):
    rest = b""
    for chunk in chunks:
        *frames, rest = (rest + chunk).split(b"\n\n")
        for frame in frames:
            fields = dict(line.split(b": ", 1) for line in frame.split(b"\n"))
            if fields[b"data"] != b"[DONE]" and fields.get(b"event") != b"ping":
                yield (event := json.loads(fields[b"data"]))
                assert fields.get(b"event", b"").decode() == event.get("type", "")
    assert not rest


class Chat(Api):
    path = "/v1/chat/completions"

    def body(self, conversation):
        return conversation | {"stream_options": {"include_usage": True}}

    def whole(self, reply):
        return self._answer([reply], reply["usage"])

    def streamed(self, events):
        return self._answer(events, events[-1]["usage"])

    def was_aborted(self, events):
        return events[-2]["choices"][0]["finish_reason"] == "abort"

    def _answer(self, replies, usage):
        text = "".join(self._text(choice) for reply in replies for choice in reply["choices"])
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Answer(text, usage["prompt_tokens"], usage["completion_tokens"], cached)

    def _text(self, choice):
        return (choice.get("delta") or choice["message"])["content"] or ""


class Responses(Api):
    path = "/v1/responses"

    def body(self, conversation):
        body = dict(conversation)
        items = [item for message in body.pop("messages") for item in self._items(message)]
        tools = [{"type": "function", **tool["function"]} for tool in body.pop("tools", ())]
        return {"input": items, "tools": tools, "max_output_tokens": body.pop("max_tokens"), **body}

    def whole(self, reply):
        texts = (part["text"] for item in reply["output"] if item["type"] == "message" for part in item["content"])
        return self._answer(texts, reply["usage"])

    def streamed(self, events):
        texts = (event["delta"] for event in events if event["type"] == "response.output_text.delta")
        return self._answer(texts, events[-1]["response"]["usage"])

    def was_aborted(self, events):
        return events[-1]["type"] == "response.failed" and "aborted" in events[-1]["response"]["error"]["message"]

    def _answer(self, texts, usage):
        cached = usage["input_tokens_details"]["cached_tokens"]
        return Answer("".join(texts), usage["input_tokens"], usage["output_tokens"], cached)

    def _items(self, message):
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        elif message["content"]:
            yield {"role": message["role"], "content": message["content"]}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


class Messages(Api):
    path = "/v1/messages"

    def body(self, conversation):
        body = dict(conversation)
        messages = body.pop("messages")
        functions = (tool["function"] for tool in body.pop("tools", ()))
        return body | {
            "system": [{"type": "text", "text": each["content"]} for each in messages if each["role"] == "system"],
            "messages": [self._turn(each) for each in messages if each["role"] != "system"],
            "tools": [
                {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                for each in functions
            ],
        }

    def whole(self, reply):
        return self._answer(reply["content"], reply["usage"])

    def streamed(self, events):
        return self._answer([event.get("delta", {}) for event in events], events[-2]["usage"])

    def was_aborted(self, events):
        return events[-2]["delta"]["stop_reason"] == "pause_turn"

    def _answer(self, parts, usage):
        text, cached = "".join(part.get("text", "") for part in parts), usage["cache_read_input_tokens"]
        return Answer(text, usage["input_tokens"] + cached, usage["output_tokens"], cached)

    def _turn(self, message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        blocks = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {"role": message["role"], "content": blocks}


class Completions(Chat):
    path = "/v1/completions"

    def body(self, conversation):
        body = super().body(conversation)
        return {"prompt": body.pop("messages")[-1]["content"], **body}

    def _text(self, choice):
        return choice["text"]


class Generate(Api):
    path = "/generate"

    def body(self, conversation):
        sampling = {"max_new_tokens": conversation["max_tokens"], "temperature": conversation["temperature"]}
        return {"text": conversation["messages"][-1]["content"], "sampling_params": sampling}

    def whole(self, reply):
        info = reply["meta_info"]
        return Answer(reply["text"], info["prompt_tokens"], info["completion_tokens"], info["cached_tokens"])

    def streamed(self, events):
        return self.whole(events[-1])

    def was_aborted(self, events):
        return events[-1]["meta_info"]["finish_reason"]["type"] == "abort"


CHAT = Chat()
CONVERSING = [CHAT, Responses(), Messages()]
APIS = [*CONVERSING, Completions(), Generate()]
