"""The whole server over HTTP. A launch with the defaults gives the replies, and a harried fleet must repeat them."""

import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase
from typing import Any

from benchmarks.gpu_run.heads import eagle3_head
from benchmarks.gpu_run.models import model
from benchmarks.gpu_run.stage import Stage
from tests.fleet import Fleet
from tests.served import ALL_REMOTE, as_flags, assert_all_pages_come_back

Body = dict[str, Any]
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
_EVIDENCE = "kv_transfer_bytes", "spec_accepted_tokens", "guard_syncs", "rebootstraps"
_SECONDS = 600
_DRAFTS_ROOM = 12  # tokens past a reply's end, and what rounding to a toy's pages loses


class PatientFleet(Fleet):
    launch_seconds = _SECONDS  # the first launch compiles; the stage's own limit ends a hang


def run(stage: Stage) -> None:
    folder, bodies, began = model(stage, "dense"), _bodies(stage), time.monotonic()
    with stage.check("one worker, with the defaults"), PatientFleet(folder, "--device", "cuda") as fleet:
        seconds, workers = time.monotonic() - began, len(fleet.workers())
        stage.add("launches", {"fleet": "defaults", "workers": workers, "seconds to ready": seconds})
        expected, lengths = zip(*(_chat(fleet, body) for body in bodies), strict=True)
        assert isinstance(json.loads(expected[0][0])["a"], bool), expected[0]
    if stage.checks[-1]["error"]:
        return

    # Every prompt fits the pool at once, but not every reply. The longest fits alone, or it would be cut short.
    pool = max(sum(prompt + reply // 4 for prompt, reply in lengths), max(map(sum, lengths)) + _DRAFTS_ROOM)
    settings = eagle3_head(folder) | {"speculative_num_steps": 2, "prefill_workers": 1, "max_total_tokens": pool}
    flags = "--device", "cuda", "--page-size", 2 if stage.rehearses else 16, *ALL_REMOTE, *as_flags(settings)
    began = time.monotonic()
    with PatientFleet(folder, *flags) as fleet, ThreadPoolExecutor(len(bodies)) as clients:
        stage.add("launches", {"fleet": "disaggregated", "workers": 2, "seconds to ready": time.monotonic() - began})
        with stage.check("prefill and decode workers, with a drafter, a grammar and a retraction"):
            replies = clients.map(lambda body: _chat(fleet, body), bodies)
            for (reply, length), wanted, its_length in zip(replies, expected, lengths, strict=True):
                assert reply == wanted, f"{length}, {reply[2]}: {reply[0]!r}\n{its_length}, {wanted[2]}: {wanted[0]!r}"
            fleet.wait_until(lambda: not any(each["running"] for each in fleet.workers()))
            counts = {name: fleet.metric(f"baton_{name}_total") for name in _EVIDENCE}
            stage.add("what the disaggregated fleet did", counts)
            assert all(counts.values()), counts
        with stage.check("a stream outlives a kill of both workers"):
            streaming = threading.Event()
            streamed, ranks = clients.submit(_chat, fleet, bodies[-1], streaming), fleet.workers()
            assert streaming.wait(_SECONDS)
            for worker in ranks:
                os.kill(worker["pid"], signal.SIGKILL)
            assert streamed.result(_SECONDS)[0] == expected[-1]
            assert fleet.metric("baton_failovers_total") > 0, "the stream had ended before the kill"
            assert_all_pages_come_back(fleet)


def _bodies(stage: Stage) -> list[Body]:
    """A bias lets a random drafter be right at times. The last is biased, so that nothing ends it early."""
    count, letters, new_tokens = (2, 8, 14) if stage.rehearses else (12, 1000, 400)
    choices, bias = random.Random(0), {"logit_bias": {"70": 50, "71": 50}}
    constrained = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}}
    kinds: list[Any] = [constrained | {"max_tokens": 40}, *([{"top_p": 0.9}, bias] * count)[:count]]
    return [
        {"messages": [{"role": "user", "content": "".join(choices.choices(ascii_lowercase, k=letters))}]}
        | {"seed": seed, "temperature": 1, "max_tokens": new_tokens, "logprobs": True}
        | kind
        for seed, kind in enumerate(kinds)
    ]


def _chat(fleet: Fleet, body: Body, streaming: threading.Event | None = None) -> tuple[Any, tuple[int, int]]:
    """Its text, logprobs and ending; and the lengths of its prompt and of itself."""
    body, choices = body | {"stream": True, "stream_options": {"include_usage": True}}, []
    with fleet.http.stream("POST", f"{fleet.url}/v1/chat/completions", json=body, timeout=_SECONDS) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                choices += event["choices"]
                if streaming and any(each["delta"].get("content") for each in event["choices"]):
                    streaming.set()
    text = "".join(each["delta"].get("content") or "" for each in choices)
    logprobs = [entry for each in choices for entry in (each.get("logprobs") or {}).get("content") or ()]
    assert logprobs, "the reply has no logprobs"
    usage = event["usage"]
    return (text, logprobs, choices[-1]["finish_reason"]), (usage["prompt_tokens"], usage["completion_tokens"])
