"""The limits on one request, each in the shapes that cost most."""

import re
import socket
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from tests.checkpoints import EOS
from tests.fleet import REPLY_SECONDS
from tests.limits.case import (
    CHAT,
    MESSAGES,
    NATIVE,
    RESPONSES,
    TEXT,
    WORKS,
    Case,
    around,
    outcome,
    posting,
    reaching,
    send,
)
from tests.limits.rigs import CONTEXT

HI = {"role": "user", "content": "Hi"}
BRIEF = {"prompt": "Hi", "max_tokens": 1}
LONG = {"prompt": "Hi", "max_tokens": 64, "ignore_eos": True}


def chat(*messages, **fields):
    return {"messages": messages or [HI], "max_tokens": 1, "stream": True, **fields}


def response(input="Hi", **fields):
    return {"input": input, "max_output_tokens": 16, "stream": True, **fields}


def turns(count):
    return [{"role": ("user", "assistant")[(count - 1 - at) % 2], "content": "a"} for at in range(count)]


def nested(depth, key="a", inmost=0):
    for _ in range(depth):
        inmost = {key: inmost}
    return inmost


def tool(name="f", **schema):
    return {"name": name, "parameters": {"type": "object", **schema}}


def tools(count):
    return [tool(f"f{at}", properties={f"a{at}": {"type": "integer"}}) for at in range(count)]


def functions(described):
    return [{"type": "function", "function": each} for each in described]


def filled(body, counted, item):
    """The body with as many items in place of its "@" as bring the count of some characters to the size."""
    start, end = msgspec.json.encode(body).split(b'"@"')

    def body_of(size):
        return start + b",".join([item] * (size - counted(start + end))) + end

    return body_of


def values(text):
    return text.count(b",")


def strings(text):
    return text.count(b'"') // 2


def containers(text):
    return text.count(b"[") + text.count(b"{")


def keys(count):
    return dict.fromkeys(map("k{}".format, range(count)), 0)


def connection(fleet, data):
    address = urlsplit(fleet.url)
    client = socket.create_connection((address.hostname, address.port), REPLY_SECONDS)
    client.sendall(data)
    return client


def head(path, length):
    return b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (path.encode(), length)


def answer(client):
    text = client.recv(1 << 16).decode()
    return WORKS if text.startswith("HTTP/1.1 200") else text


def headers(filler):
    def attempt(fleet, size):
        start = b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\nx: " + filler * (size // len(filler) - 60)
        with connection(fleet, start.ljust(size - 4, b"x") + b"\r\n\r\n") as client:
            return answer(client)

    return around(attempt)


def padded(size, filler=b"x"):
    start = b'{"prompt":"Hi","max_tokens":1,"stream":true,"user":"' + filler * (size // len(filler) - 60)
    return start.ljust(size - 2) + b'"}'


def in_chunks(size):
    return iter([padded(size)])


def is_all_read(fleet):
    """Whether the kernel holds no bytes of a connection to the router."""
    port = f":{urlsplit(fleet.url).port:04X}"
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return all(queues == "00000000:00000000" for _, here, there, _, queues, *_ in rows if port in here + there)


def open_bodies(fleet, limit):
    """Uploads that never end leave room for one small body."""
    room, each = 100, 32 << 20
    with ExitStack() as clients:
        for left in range(limit - room, 0, 1 - each):
            clients.enter_context(connection(fleet, head(TEXT, each) + bytes(min(left, each - 1))))
        # Else a probe could take the room of an upload's last bytes, and that upload would be refused in its place.
        fleet.wait_until(lambda: is_all_read(fleet))
        past = fleet.wait_until(lambda: outcome(send(fleet, TEXT, padded(room + 1))).removeprefix(WORKS))
        return outcome(send(fleet, TEXT, padded(room))), past


def request_id(fleet, size):
    given = send(fleet, TEXT, BRIEF, headers={"x-request-id": "a" * size}).headers["x-request-id"]
    return WORKS if given == "a" * size else "it is replaced"


def id_length(fleet, choices):
    return max(map(len, re.findall("^id: (.*)", send(fleet, TEXT, BRIEF | {"n": choices, "stream": True}).text, re.M)))


def own_pace(fleet, choices):
    """An id has numbers for each group."""
    return WORKS if id_length(fleet, choices) > id_length(fleet, choices - 1) else "they share groups"


def stop_strings(count, length):
    return [f"{at:a>{length}}" for at in range(count)]


def writing(fleet, character):
    return {"logit_bias": {send(fleet, "/tokenize", {"prompt": character}).json()["tokens"][0]: 100}}


def long_stops(fleet, length):
    """The reply begins every one of them, again and again."""
    body = LONG | writing(fleet, "a") | {"max_tokens": length + 9, "stop": stop_strings(64, length), "stream": True}
    return outcome(send(fleet, TEXT, body))


def probing(ids, tokens, **sampling):
    sampling |= {"max_new_tokens": tokens}
    return {"input_ids": [5], "return_logprob": True, "token_ids_logprob": [*range(ids)], "sampling_params": sampling}


def bucket(fleet, size):
    """The served weights again, with a header of tiny entries."""
    data = (fleet.model / "model.safetensors").read_bytes()
    end, entries = (
        8 + int.from_bytes(data[:8], "little"),
        b"".join(b'"%06x":"",' % at for at in range(size // 12 - 999)),
    )
    header = data[8:end].replace(b'"__metadata__":{', b'"__metadata__":{' + entries)
    assert len(header) > 0.99 * size
    data = size.to_bytes(8, "little") + header.ljust(size) + data[end:]
    return outcome(send(fleet, "/update_weights_from_tensor?weight_version=1", data))


def sampling_range(words, field, step):
    trial = posting(TEXT, lambda value: LONG | {field: {"5": value} if field == "logit_bias" else value}, step)
    return Case(words, field, "served", trial, f"400 .*{field}.* between")


BODY, DEPTH, VALUES, STRINGS = "A request's body", "Depth of a body's JSON", "Values in a body", "Strings in a body"
CONTAINERS, TOO_LARGE, TOO_DEEP = "Lists and objects in a body", "413 .*limit of # bytes", "400 .*limit of # levels"

CASES = [
    Case("A request's line and headers", "one header", "mocked", headers(b"x"), "431 (?s:.*)limit of #"),
    Case("A request's line and headers", "tiny headers", "mocked", headers(b"\r\nx:"), "431 (?s:.*)limit of #"),
    Case(BODY, "escapes", "mocked", posting(TEXT, lambda size: padded(size, b'\\"')), TOO_LARGE, 256),
    Case(BODY, "chunked", "mocked", posting(TEXT, in_chunks), TOO_LARGE, 256),
    Case("The bodies of all open requests", "unfinished", "mocked", open_bodies, "429 .*all there is room for", 1280),
    Case(DEPTH, "ignored", "mocked", posting(CHAT, lambda n: chat(metadata=nested(n - 1))), TOO_DEEP),
    Case(
        DEPTH,
        "a tool's schema",
        "served",
        posting(CHAT, lambda n: chat(tools=functions([tool(**nested(n - 4, "items", True))]), tool_choice="required")),
        TOO_DEEP,
        512,
    ),
    Case(DEPTH, "stored", "mocked", posting(RESPONSES, lambda n: response([HI | nested(n - 2)])), TOO_DEEP),
    Case(
        VALUES,
        "stored",
        "mocked",
        posting(RESPONSES, filled(response([HI | {"a": ["@"]}]), values, b"0.5")),
        "413 .*more than # values",
        512,
    ),
    Case(
        STRINGS,
        "a message's keys",
        "mocked",
        posting(CHAT, lambda n: chat(HI | keys(n - strings(msgspec.json.encode(chat()))))),
        "413 .*more than # strings",
        512,
    ),
    *(
        Case(CONTAINERS, shape, "mocked", posting(path, filled(body, containers, item)), "413 .*than # lists", 384)
        for shape, path, body, item in [
            ("parts", CHAT, chat(HI | {"content": ["@"]}), b'{"type":"text","text":"a"}'),
            ("blocks", MESSAGES, chat(HI | {"content": ["@"]}), b'{"type":"text","text":"a"}'),
            ("stored parts", RESPONSES, response([HI | {"content": ["@"]}]), b'{"type":"input_text","text":"a"}'),
        ]
    ),
    Case("Messages", "chat", "mocked", posting(CHAT, lambda n: chat(*turns(n))), "400 .*messages.* #", 128),
    Case("Messages", "Anthropic's", "mocked", posting(MESSAGES, lambda n: chat(*turns(n))), "400 .*messages.* #", 128),
    Case("Messages", "Responses", "mocked", posting(RESPONSES, lambda n: response(turns(n))), "400 .*input.* #", 128),
    Case(
        "Tools",
        "each in the grammar",
        "served",
        posting(
            CHAT,
            lambda n: chat(
                tools=functions(tools(n)), tool_choice="required", max_tokens=32, chat_template_kwargs={"brief": True}
            ),
        ),
        "400 .*tools.*limit is #",
        512,
    ),
    Case(
        "Tools",
        "Responses",
        "mocked",
        posting(RESPONSES, lambda n: response(tools=[{"type": "function", **each} for each in tools(n)])),
        "400 .*tools.*limit of #",
    ),
    Case(
        "Tools",
        "Anthropic's",
        "mocked",
        posting(MESSAGES, lambda n: chat(tools=[{"name": it["name"], "input_schema": {}} for it in tools(n)])),
        "400 .*tools.* #",
    ),
    *(
        Case(
            words,
            "letters",
            "mocked",
            posting(CHAT, lambda n: chat(tools=functions([tool("f" * n)])), step),
            "400 .*name.* #",
        )
        for words, step in [("A tool's name has 1 to # letters", 1), ("A tool's name has # to 128", -1)]
    ),
    Case(
        "Fields and items that a chat template may look up for one prompt",
        "a loop",
        "mocked",
        posting(CHAT, lambda n: chat(chat_template_kwargs={"rounds": n // 1000, "more": n % 1000})),
        "400 .*over # fields",
    ),
    Case("Characters in an `X-Request-Id` that is kept", "letters", "mocked", around(request_id), "replaced"),
    Case(
        "Characters in a text",
        "a token each",
        "mocked",
        posting("/tokenize", lambda n: {"prompt": "a" * n}),
        "400 .*prompt.*limit is #",
        1600,  # the 400 bytes for a character that the docs give
    ),
    Case(
        "Characters that a text may have however short the context",
        "a token each",
        "bare",
        posting("/tokenize", lambda n: {"prompt": "a" * n}),
        "400 .*prompt.*limit is #",
        200,
    ),
    Case(
        "Between those two",
        "a token each",
        "served",
        lambda fleet, each: posting("/tokenize", lambda n: {"prompt": "a" * n})(fleet, each * CONTEXT),
        r"400 .*prompt.*limit is \d+",
        256,
    ),
    Case(
        "Tokens to detokenize", "one list", "mocked", posting("/detokenize", lambda n: {"tokens": [5] * n}), "400.* #"
    ),
    Case("`n`", "streamed", "served", posting(TEXT, lambda n: LONG | {"n": n, "stream": True}), "400 .*n must.* #"),
    Case(
        "Prompts times `n` in a request",
        "prompts",
        "served",
        posting(TEXT, lambda n: BRIEF | {"prompt": [*map(str, range(n))], "stream": True}),
        "400 .*prompt.*limit is #",
    ),
    Case(
        "Prompt tokens times `n` in a request",
        "samples",
        "mocked",
        posting(TEXT, lambda n: BRIEF | {"prompt": [5] * (n // 128), "n": 128}, step=128),
        "400 .*prompt.*limit is #",
        128,
    ),
    Case("Choices of a stream that each go at their own pace", "samples", "mocked", around(own_pace), "share groups"),
    Case("and up to # with many choices", "id", "mocked", reaching(lambda it, _: id_length(it, 128)), "stops at #"),
    Case("Stop strings", "long", "served", posting(TEXT, lambda n: LONG | {"stop": stop_strings(n, 999)}), "400.* #"),
    Case("Characters in a stop string", "nearly written", "served", around(long_stops), "400 .*stop.*limit of #"),
    *(
        Case(
            "Characters in a name",
            field,
            "served",
            posting(TEXT, lambda n, field=field: BRIEF | {field: "😀" * n}),
            f"400 .*{field}.* #",
        )
        for field in ("rid", "cache_salt")
    ),
    Case(
        "Entries in `logit_bias`",
        "ids",
        "served",
        posting(TEXT, lambda n: LONG | {"logit_bias": dict.fromkeys(range(n), 1)}),
        "400 .*logit_bias.* #",
    ),
    Case(
        "Stop token ids",
        "beside EOS",
        "served",
        posting(TEXT, lambda n: BRIEF | {"stop_token_ids": [*range(EOS + 1, EOS + n)]}),
        "400 .*stop_token_ids.* #",
    ),
    Case("Top logprobs", "each token", "served", posting(TEXT, lambda n: LONG | {"logprobs": n}), "400 .*logprobs.* #"),
    Case("Ids in `token_ids_logprob`", "ids", "served", posting(NATIVE, lambda n: probing(n, 4)), "400 .*limit is #"),
    Case(
        "Those ids times the positions of a choice",
        "a reply that stops",
        "served",
        posting(NATIVE, lambda n: probing(n // 65536, 65536 + n % 65536, logit_bias={EOS: 100})),
        "400 .*token_ids_logprob.*limit is #",
    ),
    Case(
        "--max-reply-logprobs",
        "probes",
        "served",
        posting(NATIVE, lambda n: probing(2047, count := n // 2048, min_new_tokens=count), step=2048),
        "400 .*more than # logprobs",
        1024,
    ),
    Case(
        "The header of a bucket of tensors in a request's body",
        "tiny entries",
        "served",
        around(bucket),
        "400 .*limit of # bytes",
        512,
    ),
    sampling_range("It runs from #, which is greedy", "temperature", -0.001),
    sampling_range("which is greedy, to #", "temperature", 0.001),
    sampling_range("It runs from 0.01 to #", "repetition_penalty", 0.001),
    sampling_range("It runs from # to 100", "repetition_penalty", -0.001),
    *(sampling_range("They run from -2 to #", f"{kind}_penalty", 0.001) for kind in ("frequency", "presence")),
    *(sampling_range("They run from # to 2", f"{kind}_penalty", -0.001) for kind in ("frequency", "presence")),
    sampling_range("biases from -100 to #", "logit_bias", 0.001),
    sampling_range("biases from # to 100", "logit_bias", -0.001),
]
