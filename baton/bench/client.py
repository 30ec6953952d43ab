"""Streams requests from an OpenAI-compatible server. It shares cores with that server, so it does little per chunk."""

from time import perf_counter
from typing import Any

import aiohttp
import msgspec

from baton.bench.load.results import Result
from baton.bench.reply import Reply, error_message

_ERROR_BYTES = 1 << 16
_STREAMED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_JSON = {"Content-Type": "application/json"}


def open_session(api_key: str | None = None, timeout: float = 3600) -> aiohttp.ClientSession:
    """Each request has a new connection: one that the server closed meanwhile would count as its failure."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        timeout=aiohttp.ClientTimeout(total=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def start_reply(body: dict[str, Any], input_tokens: int = 0) -> Reply:
    return Reply(Result(perf_counter(), input_tokens), body.get("max_tokens", body.get("max_completion_tokens")))


async def stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any], reply: Reply | None = None) -> Reply:
    """A failure is in the reply's result, and is never raised. Pass a reply to watch it grow."""
    reply, answered = reply or start_reply(body), False
    data = msgspec.json.encode(_STREAMED | body)
    try:
        async with session.post(url, data=data, headers=_JSON, allow_redirects=False) as response:
            answered = True
            if response.status != 200 or response.content_type in ("application/json", "text/html"):
                reason = "not a stream" if response.status == 200 else f"HTTP {response.status}"
                reply.fail(perf_counter(), reason, error_message(await response.content.read(_ERROR_BYTES)))
            while reply.result.error is None and (data := await response.content.readany()):
                reply.feed(perf_counter(), data)
    except TimeoutError:
        reply.fail(perf_counter(), "timeout", f"not finished after {session.timeout.total:g} s")
    except (aiohttp.ClientError, OSError) as error:
        reply.fail(perf_counter(), "cut stream" if answered else "connection failed", str(error))
    reply.close(perf_counter())
    return reply


async def first_model(session: aiohttp.ClientSession, base_url: str) -> str | None:
    """None if the server lists none. If it cannot be reached at all, the first request will say why."""
    try:
        async with session.get(f"{base_url}/models", allow_redirects=False) as response:
            return str((await response.json(content_type=None))["data"][0]["id"])
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError):
        return None
