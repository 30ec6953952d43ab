"""LoRA adapters in fleets of real processes. Each reply is compared with that of an engine which ran nothing else."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Lock

import pytest

from baton import LLM, RequestError
from engine.request import SamplingParams
from tests.adapters import opened, plain_adapter
from tests.checkpoints import tiny_model
from tests.disagg.tiers.support import PATIENT, page_files
from tests.disagg.weights.support import ok
from tests.engines import generate, running
from tests.etcd import EtcdCluster
from tests.fleet import Command, Fleet
from tests.routers import Routers
from tests.served import ALL_REMOTE, assert_same_bits, body

PROMPT, TOKENS, LONG = list(range(3, 53)), 8, 4000
PAGES = 48  # tokens in the prompt's whole pages
SMALL = "--threads", 1, "--max-total-tokens", 10000, "--worker-timeout", PATIENT
ASK = [{"role": "user", "content": "Hi"}]


class Site:
    """A model, and adapters by their numbers. 0 is the base model."""

    def __init__(self, folder, engine):
        self.model, self._folder, self._engine, self._lock = engine.folder, folder, engine, Lock()
        self.adapter, self.alone = cache(self._adapter), cache(self._reply)

    def _adapter(self, number):
        return plain_adapter(self.model, self._folder / str(number), seed=number, rank=2 * number)

    def _reply(self, number, tokens):
        with self._lock:
            id = opened(self._engine, self.adapter(number)) if number else ""
            return generate(self._engine, [(PROMPT, SamplingParams(tokens, adapter=id))])[0]

    def load(self, fleet, name, number, **fields):
        """From a folder that is gone as soon as the call has returned."""
        copy = shutil.copytree(self.adapter(number), self._folder / "copy")
        try:
            return ok(fleet, "/load_lora_adapter", {"lora_name": name, "lora_path": str(copy), **fields})
        finally:
            shutil.rmtree(copy)

    def check(self, fleet, name, number, tokens=TOKENS):
        info = fleet.generate(**body(PROMPT, SamplingParams(tokens)), lora_path=name)["meta_info"]
        assert_same_bits([info], [self.alone(number, tokens)])
        assert not number or self.alone(number, TOKENS) != self.alone(0, TOKENS)
        return info


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    with running(model, disable_radix_cache=True, threads=1) as engine:
        yield Site(tmp_path_factory.mktemp("adapters"), engine)


@pytest.fixture(scope="module")
def fleet(site):
    flags = "--served-model-name", "base", "--max-loras-per-batch", 2, "--max-loaded-loras", 4, "--max-lora-rank", 16
    paths = [f"{name}={site.adapter(number)}" for number, name in enumerate("abc", 1)]
    with Fleet(site.model, *SMALL, *ALL_REMOTE, *flags, "--lora-paths", *paths) as fleet:
        yield fleet


def names(fleet):
    return [card["id"] for card in fleet.get("/v1/models").json()["data"]][1:]


def unload(fleet, name):
    return ok(fleet, "/v1/unload_lora_adapter", {"lora_name": name})


def staged_files(folder):
    return [path for path in folder.iterdir() if path.suffix != ".kept"]


def test_more_adapters_than_slots_reply_as_alone_through_a_prefill_worker(site, fleet):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda job: site.check(fleet, *job, tokens=40), 2 * [(None, 0), ("a", 1), ("b", 2), ("c", 3)]))
    fleet.wait_until(lambda: fleet.metric("baton_remote_prefill_tokens_total") == 4 * PAGES)


def test_a_reloaded_name_never_gets_the_pages_of_its_last_content(site, fleet):
    site.load(fleet, "policy", 4)
    assert [site.check(fleet, "policy", 4)["cached_tokens"] for _ in range(2)] == [0, PAGES]
    site.load(fleet, "policy", 5, load_inplace=True)
    assert site.check(fleet, "policy", 5)["cached_tokens"] == 0  # which counts the prefill worker's hits too
    assert "policy" not in unload(fleet, "policy")["loaded_adapters"]
    site.load(fleet, "renamed", 4, pinned=True)
    assert site.check(fleet, "renamed", 4)["cached_tokens"] == PAGES
    unload(fleet, "renamed")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 24}),
        ("/v1/chat/completions", {"messages": ASK, "max_tokens": 24}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 24}),
        ("/v1/messages", {"messages": ASK, "max_tokens": 24}),
    ],
)
@pytest.mark.slow_except("chat")
def test_every_api_chooses_an_adapter_and_refuses_an_unknown_one(fleet, path, fields):
    def post(**choice):
        return fleet.post(path, fields | {"seed": 1, "rid": "r", "temperature": 0} | choice)

    def said(**choice):
        reply = post(**choice).json()
        parts = reply.get("choices") or reply.get("content") or reply["output"][0]["content"]
        return reply["model"], parts

    chosen, (_, base) = said(model="a"), said(model="base")
    assert chosen == said(model="base:a") == said(model="base", lora_path="a") and chosen[0] == "a"
    assert chosen[1] not in (base, said(model="b")[1])
    for unknown in {"model": "z"}, {"model": "base:z"}, {"model": "base:"}, {"lora_path": "z"}:
        assert post(**unknown).status_code == post(**unknown, stream=True).status_code == 404
    assert post(model="a", lora_path="b").status_code == 400


@pytest.mark.slow
def test_the_routes_of_tokens_choose_too_and_each_prompt_of_a_batch_has_its_own(site, fleet):
    sampling = body(PROMPT, SamplingParams(TOKENS))["sampling_params"]
    replies = fleet.generate(input_ids=[PROMPT] * 2, sampling_params=sampling, lora_path=["b", None])
    expected = [site.check(fleet, *each)["output_token_logprobs"] for each in (("b", 2), (None, 0))]
    assert [reply["output_ids"] for reply in replies] == [[row[1] for row in rows] for rows in expected]
    tokens = {
        "model": "b",
        "token_ids": PROMPT,
        "sampling_params": {"max_tokens": TOKENS, "seed": 0, "ignore_eos": True},
    }
    assert fleet.post("/inference/v1/generate", tokens).json()["choices"][0]["token_ids"] == replies[0]["output_ids"]
    both = fleet.post("/inference/v1/generate", tokens | {"sampling_params": {"lora_path": "a"}})
    assert (both.status_code, both.json()["error"]["param"]) == (400, "sampling_params.lora_path")
    assert fleet.post("/generate", {"input_ids": [PROMPT] * 2, "lora_path": ["b", "z"]}).status_code == 404


@pytest.mark.slow
def test_a_load_that_is_refused_changes_nothing(site, fleet, tmp_path):
    def refusal(name, folder, **fields):
        response = fleet.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **fields})
        assert response.status_code == 400 and not response.json()["success"]
        return response.json()["message"]

    assert "does not exist" in refusal("a", tmp_path / "missing")
    assert "adapter_config.json" in refusal("a", tmp_path)
    assert "--max-lora-rank" in refusal("a", site.adapter(9))
    assert "already been loaded" in refusal("a", site.adapter(2), load_inplace=False)
    for name in "base", "default", "base:a", "claude-x":
        assert "stands for the base model" in refusal(name, site.adapter(2))
    for name in " ", "a ", "a\nb":
        assert "must be printable" in refusal(name, site.adapter(2))
    site.load(fleet, "fourth", 4)
    assert "--max-loaded-loras" in refusal("fifth", site.adapter(5))
    unload(fleet, "fourth")
    assert fleet.post("/unload_lora_adapter", {"lora_name": "fourth"}).status_code == 404
    assert names(fleet) == ["a", "b", "c"] and fleet.get("/v1/models/base:a").json()["parent"] == "base"
    site.check(fleet, "a", 1)


def test_a_stream_resumes_only_on_the_content_that_it_began_with(site, fleet):
    def stream(**headers):
        request = {"model": "policy", "prompt": "Hi", "stream": True, "max_tokens": 4, "ignore_eos": True}
        return fleet.http.post(f"{fleet.url}/v1/completions", json=request, headers=headers)

    site.load(fleet, "policy", 4)
    last = {"Last-Event-ID": next(line[4:] for line in stream().text.splitlines() if line.startswith("id: "))}
    site.load(fleet, "policy", 5)
    assert (refusal := stream(**last)).status_code == 409 and refusal.json()["error"]["code"] == "weights_changed"
    site.load(fleet, "policy", 4)
    assert (rest := stream(**last)).status_code == 200 and "error" not in rest.text
    unload(fleet, "policy")
    assert stream(**last).status_code == 404


@pytest.mark.slow
def test_adapters_outlast_a_release_of_memory_and_an_update_and_load_meanwhile(site, fleet):
    site.check(fleet, "a", 1)
    (
        ok(fleet, "/release_memory_occupation", {}),
        site.load(fleet, "meanwhile", 6),
        ok(fleet, "/resume_memory_occupation", {}),
    )
    site.check(fleet, "a", 1), site.check(fleet, "meanwhile", 6), unload(fleet, "meanwhile")
    ok(fleet, "/update_weights_from_disk", {"model_path": str(site.model)})
    site.check(fleet, "a", 1)


@pytest.mark.slow
def test_status_shows_the_adapters(fleet):
    with Command("status", "--url", fleet.url) as status:
        assert status.process.wait(60) == 0
        assert [line.split()[0] for line in status.log().splitlines()[-4:]] == ["ADAPTER", "a", "b", "c"]


@pytest.mark.slow
def test_the_python_api_loads_chooses_and_unloads(site):
    def logprobs(**choice):
        return llm.generate(PROMPT, max_tokens=TOKENS, seed=0, ignore_eos=True, **choice).logprobs

    with LLM(site.model, prefill_workers=0, threads=1, max_total_tokens=1000, lora_paths={"a": site.adapter(1)}) as llm:
        llm.load_lora_adapter("b", site.adapter(2))
        expected = [[token.logprob for token in site.alone(number, TOKENS).tokens] for number in range(3)]
        assert [logprobs(), logprobs(model="a"), logprobs(lora_path="b")] == expected
        llm.unload_lora_adapter("a")
        with pytest.raises(RequestError, match="'a' does not exist"):
            logprobs(lora_path="a")


@pytest.mark.slow
def test_a_batch_chooses_by_line_and_never_goes_on_with_other_content(site, tmp_path):
    def run(number):
        flags = "--prefill-workers", 0, "--lora-paths", f"a={site.adapter(number)}", "-i", lines, "-o", rows
        with Command("run-batch", "--model-path", site.model, *SMALL, *flags) as command:
            return command.process.wait(120)

    lines, rows = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    fields = {"prompt": PROMPT, "max_tokens": TOKENS, "seed": 0, "ignore_eos": True, "return_token_ids": True}
    requests = [{"custom_id": name, "url": "/v1/completions", "body": fields | {"model": name}} for name in "az"]
    lines.write_text("".join(f"{json.dumps(each)}\n" for each in requests))
    run(1)
    known, unknown = (json.loads(row)["response"] for row in rows.read_text().splitlines())
    assert known["body"]["choices"][0]["token_ids"] == site.alone(1, TOKENS).ids and unknown["status_code"] == 404
    rows.write_text(first := rows.read_text().splitlines(keepends=True)[0])
    assert run(2) != 0 and rows.read_text() == first


@pytest.mark.slow
def test_a_restart_keeps_what_calls_did_and_follows_what_the_flag_changed(site, tmp_path):
    def launch(**paths):
        given = ["--lora-paths", *(f"{name}={site.adapter(number)}" for name, number in paths.items())]
        stores = "--state-store", state.as_uri(), "--weights-dir", weights, "--kv-store", pages.as_uri()
        return Fleet(site.model, *SMALL, "--prefill-workers", 0, *stores, *given)

    state, weights, pages = tmp_path / "state", tmp_path / "weights", tmp_path / "pages"
    with launch(kept=1, edited=1, dropped=1, replaced=1, unloaded=1) as fleet:
        site.load(fleet, "replaced", 2), site.load(fleet, "called", 3), unload(fleet, "unloaded")
        site.check(fleet, "edited", 1)
        fleet.wait_until(lambda: len(page_files(pages)) >= PAGES // 16)
        os.killpg(fleet.process.pid, signal.SIGKILL)
    assert json.loads((state / "state.json").read_text())["version"] == 2
    with launch(kept=1, edited=4, replaced=1, unloaded=1) as fleet:
        assert names(fleet) == ["called", "edited", "kept", "replaced"]
        assert site.check(fleet, "edited", 4)["cached_tokens"] == 0
        assert site.check(fleet, "kept", 1)["cached_tokens"] == PAGES  # from the store, by content
        site.check(fleet, "replaced", 2), site.check(fleet, "called", 3)
        unload(fleet, "called")
        fleet.wait_until(lambda: len(staged_files(weights)) == 3)
    shutil.rmtree(weights)
    with Command("serve", "--model-path", site.model, "--port", 0, "--state-store", state.as_uri()) as lost:
        assert lost.process.wait(60) != 0 and "the adapter 'replaced'" in lost.log() and "--fresh" in lost.log()


@pytest.mark.slow
@pytest.mark.parametrize(("number", "reason"), [(0, "adapter_config.json"), (9, "--max-lora-rank")])
def test_a_launch_with_a_bad_adapter_says_why(site, number, reason):
    path = site.adapter(number) if number else site.model
    flags = "--port", 0, "--prefill-workers", 0, "--max-lora-rank", 8, "--lora-paths", f"bad={path}"
    with Command("serve", "--model-path", site.model, *SMALL, *flags) as command:
        assert command.process.wait(120) != 0
        assert "adapter 'bad' of --lora-paths" in command.log() and reason in command.log()
        assert "Traceback" not in command.log() and "Ready at" not in command.log()


@pytest.mark.slow
def test_across_hosts_a_request_outlives_its_adapter_and_its_worker_and_all_outlives_a_restart(site):
    with EtcdCluster() as etcd, Routers(site.model, f"{etcd.url}?lease=5", 2, "--worker-timeout", PATIENT) as hosts:
        (first, second), doomed = hosts.routers, hosts.start_worker(*SMALL)
        hosts.wait_for("ready")
        site.load(first, "policy", 1), site.load(second, "other", 3)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(site.check, second, "policy", 1, LONG)
            second.wait_until(lambda: second.metric("baton_generated_tokens_total"))
            ok(first, "/pause_generation", {"mode": "in_place"})
            site.load(first, "policy", 2)
            hosts.start_worker(*SMALL)
            hosts.wait_for("ready", "ready")
            os.killpg(doomed.process.pid, signal.SIGKILL)
            hosts.wait_for("ready")
            ok(first, "/continue_generation")
            assert reply.result(120)["num_failovers"] == 1
        site.check(first, "policy", 2), site.check(second, "other", 3)

        hosts.workers[1].stop(), first.stop(), second.stop()
        third = hosts.start_router(0, "--lora-paths", f"given={site.adapter(4)}")
        assert third.post("/v1/completions", {"model": "given", "prompt": "Hi"}).status_code == 503
        hosts.start_worker(*SMALL, routers=[0])
        third.wait_until(lambda: third.get("/ready").status_code == 200, 120)
        site.check(third, "policy", 2), site.check(third, "other", 3), site.check(third, "given", 4)

        fourth = hosts.start_router(1)
        assert names(fourth) == ["given", "other", "policy"]  # while a router has the flag
        third.stop()
        assert names(hosts.start_router(0)) == ["other", "policy"]
        fourth.wait_until(lambda: names(fourth) == ["other", "policy"])
