"""Starting and stopping: one line for a launch that fails, and nothing left behind however it ends."""

import json
import os
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil
import pytest

from engine.weights.files import model_folder
from tests.fleet import LAUNCH_SECONDS, SMALL_MODEL, Command, Fleet
from tests.processes import alive, named
from tests.server.streams import all_events, open_stream

CONFIGS = Path(__file__).parents[3] / "configs"
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


@pytest.fixture
def temp() -> Iterator[Path]:
    """A TMPDIR for a launch. pytest's own are too long to hold a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def serve(*flags: object, temp: Path, model: object = SMALL_MODEL, **env: str) -> Command:
    return Command("serve", "--model-path", model, "--port", 0, *flags, env={"TMPDIR": str(temp), **env})


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def family(command: Command, *names: str) -> list[psutil.Process]:
    """All that a launch has started, as soon as these are among them."""
    command.wait_until(lambda: all(named(name, command.processes()) for name in names), LAUNCH_SECONDS)
    return [each for each in command.processes() if each.pid != command.process.pid]


def failure(command: Command) -> str:
    """The one line, other than progress, that a failed launch printed."""
    assert command.process.wait(LAUNCH_SECONDS) == 1
    (line,) = [line for line in command.log().splitlines() if not line.startswith("Loading")]
    return line


@pytest.mark.parametrize("model", ["/no/such/folder", "nobody/no-such-model", CONFIGS, ""])
def test_a_missing_model(temp: Path, model: object) -> None:
    with serve(temp=temp, model=model, HF_HUB_OFFLINE="1") as command:
        assert f"model {model}".strip() in failure(command).replace("model folder", "model")


def test_a_port_in_use(temp: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken, serve("--port", taken.getsockname()[1], temp=temp) as command:
        assert f"port {taken.getsockname()[1]} is in use" in failure(command)


def test_health_answers_during_a_download(temp: Path) -> None:
    port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as hub:  # it never answers
        hub.settimeout(60)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(temp), "HF_HUB_OFFLINE": "0"}
        with serve("--port", port, temp=temp, model="our/model", no_proxy="*", **env), hub.accept()[0]:
            response = httpx.get(f"http://127.0.0.1:{port}/health", timeout=30, trust_env=False)
            assert response.status_code == 503 and "starting" in response.json()["error"]["message"]


@pytest.mark.slow
def test_a_frozen_worker_is_killed_and_restarted_but_one_that_wakes_soon_rejoins(tiny: Path) -> None:
    with Fleet(tiny, "--prefill-workers", 0, "--worker-timeout", 1) as fleet:
        worker = psutil.Process(fleet.workers()[0]["pid"])
        worker.suspend()
        fleet.wait_until(lambda: not fleet.workers())
        worker.resume()
        assert fleet.wait_until(fleet.workers)[0]["pid"] == worker.pid
        worker.suspend()
        fleet.wait_until(lambda: f"(pid {worker.pid}) ended: it was killed after 6 s out of the fleet" in fleet.log())
        assert not alive(worker) and fleet.wait_until(fleet.workers)[0]["pid"] != worker.pid


@pytest.mark.slow
def test_too_little_memory(temp: Path) -> None:
    with serve("--host-memory", 0.2, temp=temp) as command:
        family(command, "fork server")
        assert "not enough memory" in failure(command)
        assert not command.processes()
    assert not list(temp.glob("baton-*"))


def test_health_waits_for_every_worker_and_a_death_ends_the_launch(temp: Path) -> None:
    port = free_port()
    with serve("--port", port, temp=temp) as command:
        workers = family(command, "prefill", "decode")
        (prefill,) = named("prefill", workers)
        prefill.suspend()
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            command.wait_until(lambda: http.get("/ready").status_code == 200, LAUNCH_SECONDS)
            assert http.get("/health").status_code == 503
        prefill.kill()
        assert "prefill worker could not start: it was killed" in failure(command)
    assert not any(map(alive, workers)) and not list(temp.glob("baton-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["importing", "loading"])
@pytest.mark.slow_except("importing-9")
def test_a_signal_during_the_launch_leaves_nothing(temp: Path, number: int, moment: str) -> None:
    with serve(temp=temp) as command:
        family(command, *(["fork server"] if moment == "importing" else ["prefill", "decode"]))
        if moment == "loading":
            command.wait_until(lambda: "Loading" in command.log())
        assert list(temp.glob("baton-*"))
        os.killpg(command.process.pid, number)  # as a terminal does
        assert command.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        command.wait_until(lambda: not command.processes())
        assert not list(temp.glob("baton-*")) and "Traceback" not in command.log()


def test_ctrl_c_ends_open_streams_and_leaves_nothing(temp: Path) -> None:
    with Fleet(SMALL_MODEL, "--max-total-tokens", 4096, env={"TMPDIR": str(temp)}) as fleet:
        workers = family(fleet, "fork server", "prefill", "decode")
        assert f"curl {fleet.url}/v1/chat/completions" in fleet.log()
        with open_stream(fleet, "/generate", text="Once", sampling_params=ENDLESS) as events:
            next(events)
            os.killpg(fleet.process.pid, signal.SIGINT)
            *_, last = events
        assert last["meta_info"]["finish_reason"]["type"] == "abort" and last["output_ids"]
        assert fleet.process.wait(30) == 0
        assert not any(map(alive, workers)) and not list(temp.glob("baton-*")) and "Traceback" not in fleet.log()


@pytest.mark.slow
def test_a_fleet_outlives_its_fork_server(tiny: Path, temp: Path) -> None:
    with Fleet(tiny, "--dp-size", 2, "--prefill-workers", 0, env={"TMPDIR": str(temp)}) as fleet:
        request = {"input_ids": [5], "sampling_params": {"regex": "[a-z]{9}", "sampling_seed": 1}}
        (server,), ranks = named("fork server", fleet.processes()), {each["pid"] for each in fleet.workers()}
        assert server.num_threads() == 1 and {psutil.Process(pid).ppid() for pid in ranks} == {server.pid}
        server.kill()
        fleet.wait_until(lambda: not alive(server))
        reply = fleet.generate(**request)["output_ids"]  # its grammar needs a new process
        assert {each["pid"] for each in fleet.workers()} == ranks
        os.kill(min(ranks), signal.SIGKILL)
        fleet.wait_until(
            lambda: [(each["pid"] in ranks, each["state"]) for each in fleet.workers()] == [(False, "ready")] * 2,
            LAUNCH_SECONDS,
        )
        assert fleet.generate(**request)["output_ids"] == reply
        fleet.process.kill()
        fleet.wait_until(lambda: not fleet.processes())
        assert not list(temp.glob("baton-*")) and "Traceback" not in fleet.log()


def test_a_router_and_a_worker_started_apart(temp: Path) -> None:
    config, endpoint = CONFIGS / "separate.yaml", f"ipc://{temp}/router"
    flags = ("--config", config, "--worker-endpoint", endpoint, "--profile", temp / "trace.json")
    with Fleet(SMALL_MODEL, *flags, command="router") as router:
        assert "a router writes no trace" in router.log()
        assert router.get("/ready").status_code == router.post("/generate", {"text": "Hi"}).status_code == 503
        with Command("worker", "--config", config, "--router", endpoint, "--disaggregation-mode", "decode") as worker:
            worker.wait_until(lambda: router.get("/ready").status_code == 200, LAUNCH_SECONDS)
            reply = router.generate(text="one, two,", sampling_params={"temperature": 0, "max_new_tokens": 1})
            assert reply["text"] == " three"
        assert worker.process.returncode == 0


class TestConfiguredFleet:
    """One colocated worker, on a model folder whose generation_config.json asks for greedy sampling."""

    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
        folder = tmp_path_factory.mktemp("model")
        (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": 2}))
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            (folder / name).symlink_to(model_folder(SMALL_MODEL) / name)
        (template := folder / "mine.jinja").write_text("{{ messages[0].content }}{{ ending }}")
        flags = ("--config", CONFIGS / "colocated.yaml", "--chat-template", template, "--incremental-streaming-output")
        with Fleet(folder, *flags, env={"BATON_CONTEXT_LENGTH": "24"}) as fleet:
            yield fleet

    def test_only_chat_takes_the_models_sampling_defaults(self, fleet: Fleet) -> None:
        hot = {"model": "smollm2", "temperature": 50, "seed": 0, "max_tokens": 1}
        chat = hot | {"messages": [{"role": "user", "content": "one, two"}], "chat_template_kwargs": {"ending": ","}}
        assert fleet.post("/v1/chat/completions", chat).json()["choices"][0]["message"]["content"] == " three"
        text = fleet.post("/v1/completions", hot | {"prompt": "one, two,"}).json()["choices"][0]["text"]
        overridden = fleet.post("/v1/chat/completions", chat | {"top_k": -1}).json()["choices"][0]["message"]
        assert text == overridden["content"] != " three"

    def test_an_incremental_stream_adds_up_and_is_cut_at_the_context_length(self, fleet: Fleet) -> None:
        sampling = ENDLESS | {"sampling_seed": 0, "max_new_tokens": 1000}
        request = {"input_ids": [100] * 20, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
        whole, events = fleet.generate(**request), all_events(fleet, "/generate", **request)
        assert whole["meta_info"]["finish_reason"] == {"type": "length", "length": 4}
        assert "".join(event["text"] for event in events) == whole["text"]
        assert [id for event in events for id in event["output_ids"]] == whole["output_ids"]
        for name in ("input_token_logprobs", "output_token_logprobs"):
            assert [row for event in events for row in event["meta_info"][name]] == whole["meta_info"][name]

    def test_a_dead_worker_is_restarted(self, fleet: Fleet) -> None:
        (old,) = fleet.workers()
        assert old["role"] == "null"
        os.kill(old["pid"], signal.SIGKILL)
        fleet.wait_until(
            lambda: [(each["pid"] == old["pid"], each["state"]) for each in fleet.workers()] == [(False, "ready")],
            LAUNCH_SECONDS,
        )
        assert f"(pid {old['pid']}) ended" in fleet.log()
        assert len(fleet.generate(text="Hi", sampling_params=ENDLESS | {"max_new_tokens": 1})["output_ids"]) == 1
