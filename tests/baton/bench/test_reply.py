import pytest

from baton.bench.load.results import Result
from baton.bench.reply import Reply
from tests.baton.bench.imitation import event

DONE = b"data: [DONE]\n\n"


def chunk(text, total=None, **fields):
    usage = None if total is None else {"completion_tokens": total}
    content = {"delta": text} if isinstance(text, dict) else {"text": text}
    return event({"choices": [] if text is None else [content | fields], "usage": usage})


def read(*reads, max_tokens=None):
    """The first read is at time 1, and so on."""
    reply = Reply(Result(0, 5), max_tokens)
    for now, data in enumerate(reads, start=1):
        reply.feed(now, data)
    reply.close(len(reads) + 1)
    return reply


ROLE = {"role": "assistant", "content": ""}
STREAMS = {
    "running usage": ([chunk("a", 1), chunk("", 4), chunk("b", 6, finish_reason="stop")], {1: 1, 2: 3, 3: 2}),
    "token ids": ([chunk("a", token_ids=[1, 2]), chunk("b", token_ids=[3]), DONE], {1: 2, 2: 1}),
    "usage at the end": ([chunk("a"), chunk("b" * 20), chunk("c"), chunk(None, 5), DONE], {1: 1, 2: 3, 3: 1}),
    "usage in the last chunk": ([chunk("aaaa"), chunk("bbbb", 4, finish_reason="stop")], {1: 2, 2: 2}),
    "zeros until the end": ([chunk("a", 0), chunk("b", 0), chunk(None, 2), DONE], {1: 1, 2: 1}),
    "a role first": ([chunk(ROLE, 0), chunk({"reasoning": "a"}), chunk({"content": "b"}), DONE], {2: 1, 3: 1}),
    "blank tokens": ([chunk(""), chunk("a"), chunk("", 2, finish_reason="length")], {1: 1, 2: 1}),
    "a blank that is no token": ([chunk(""), chunk("a"), chunk("b"), chunk(None, 2), DONE], {2: 1, 3: 1}),
    "nothing but the end": ([b": ping\n\n", chunk("", finish_reason="stop"), chunk(None, 1)], {2: 1}),
    "one read": ([chunk("a", 1), chunk("b", 2) + chunk("c", 3), DONE], {1: 1, 2: 2}),
    "split, with CRLF": ([chunk("a", 2)[:9], chunk("a", 2)[9:].replace(b"\n", b"\r\n"), b"data:[DONE]"], {2: 2}),
}


@pytest.mark.parametrize("name", STREAMS)
def test_tokens_are_counted_in_the_burst_that_brought_them(name):
    reads, bursts = STREAMS[name]
    result = read(*reads).result
    assert (result.error, dict(zip(result.times, result.counts, strict=True))) == (None, bursts)


def test_without_usage_only_a_reply_that_reached_its_limit_has_a_sure_count():
    full, stopped = (read(chunk("ab"), chunk("cd", finish_reason=why), max_tokens=6) for why in ("length", "stop"))
    assert (full.result.output_tokens, full.counted_chunks) == (6, False)
    assert (stopped.result.output_tokens, stopped.counted_chunks) == (2, True)


@pytest.mark.parametrize(
    ("rest", "reason", "detail"),
    [
        ([], "cut stream", "neither"),
        ([chunk("b")[:-5]], "cut stream", "neither"),
        ([event({"error": {"message": "worker lost"}}), DONE], "error event", "worker lost"),
        ([event({"object": "error", "message": "too long"}), DONE], "error event", "too long"),
        ([chunk("", finish_reason="abort"), DONE], "aborted", "abort"),
        ([b"data: {nonsense}\n\n", DONE], "malformed event", "JSON"),
        ([chunk(None, 10**30), DONE], "malformed event", "usage"),
    ],
)
def test_a_broken_stream_fails_with_its_reason(rest, reason, detail):
    reply = read(chunk("a"), *rest)
    assert reply.result.error == reason
    assert detail in reply.detail
