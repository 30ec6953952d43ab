"""A case's fleet, behind HTTP or behind `LLM`. Both have the calls that `LLM` has, under its names."""

import json
import os
import signal
import socket
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from baton import LLM
from tests.disagg.tiers.valkey import Valkey
from tests.etcd import EtcdCluster, free_ports
from tests.fleet import LAUNCH_SECONDS
from tests.pairs.apis import read_in_python, read_over_http
from tests.pairs.factors import RANKS, STEPS
from tests.processes import Forked, wait_until
from tests.routers import Routers
from tests.served import as_flags

POOL = 896  # tokens: a wave fits, and one prompt can fill it
_PATIENT = {"worker_timeout": 100}  # so that a busy machine loses no worker


class AnyFleet(ExitStack):
    def __init__(self, case, models):
        super().__init__()
        self._case, self._models = case, models
        self._nodes = []  # the decode worker's commands, if the test starts them
        self._back_end, _, resharded = case.transfer.partition(" ")
        is_divided = ("tp_size" in RANKS[case.ranks]) != bool(resharded)
        self._prefill_ranks = 0 if case.transfer == "colocated" else 2 if is_divided else 1
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="baton-test-")))

    def __enter__(self):
        try:
            self._launch(self._settings())
        except BaseException:
            self.close()
            raise
        return self

    def counters(self):
        """By the names of metrics, less `baton_` and `_total`."""
        found = Counter()
        for line in self._metrics().splitlines():
            if line.startswith("baton_"):
                name, _, value = line.rpartition(" ")
                found[name.partition("{")[0].removeprefix("baton_").removesuffix("_total")] += float(value)
        return found

    def decoding_ranks(self):
        return [each for each in self.server_info()["workers"] if each["role"] != "prefill"]

    def wait_for_workers(self, without=()):
        def are_ready():
            assert all(each.process.poll() is None for each in self._nodes), self.log()
            ranks = [each for each in self.server_info()["workers"] if each["id"] not in without]
            return [each["state"] for each in ranks] == ["ready"] * count

        count = self._prefill_ranks + (1 if self._case.ranks == "one" else 2)
        wait_until(are_ready, LAUNCH_SECONDS, self.log)

    def check_layout(self):
        """A setting that never reached the workers would change no reply."""
        ranks, pages = self.server_info()["workers"], POOL // STEPS[self._case.steps].get("page_size", 16)
        decoding = {"one": [True], "tp": [False, True], "nodes": [False, True]}.get(self._case.ranks, [True, True])
        assert sorted(each["leads"] for each in self.decoding_ranks()) == decoding
        assert [each["leads"] for each in ranks if each["role"] == "prefill"] == [True, False][: self._prefill_ranks]
        assert {each["pages_total"] for each in ranks} == {pages}

    def _settings(self):
        """Of every worker."""
        settings = {"threads": 1, "max_total_tokens": POOL, "max_rolling_pages": 96, "local_prefill_tokens": 0}
        settings |= _PATIENT | STEPS[self._case.steps] | self._models.rounding | self._models.drafter()
        if self._prefill_ranks:
            settings["disaggregation_transfer_backend"] = self._back_end
        if self._case.tier == "host":
            settings["kv_host_cache_size"] = 0.05
        elif self._case.tier == "folder":
            settings["kv_store"] = self._folder.as_uri()
        elif self._case.tier == "Valkey":
            self.callback((valkey := Valkey(self._folder)).kill)
            settings["kv_store"] = valkey.url
        return settings


class HttpFleet(AnyFleet):
    """Routers and workers that are each a command."""

    def _launch(self, settings):
        count, self._shared = 1 + ("router kill" in self._case.disturbances), settings
        store = self.enter_context(EtcdCluster()).url if count > 1 else (self._folder / "state").as_uri()
        flags = as_flags(_PATIENT | {"lora_paths": f"layers={self._models.adapters['layers']}"})
        self.callback((commands := Routers(self._models.folder, store, count, *flags)).close)
        self._commands, self._router = commands, commands.start_router(0)
        self._start_decode_worker()
        if self._prefill_ranks:
            own = {"disaggregation_mode": "prefill", "tp_size": self._prefill_ranks}
            self._commands.start_worker(*as_flags(settings | own))
        self.wait_for_workers()
        _wait_until_ready(self._router)

    def _start_decode_worker(self):
        own = RANKS[self._case.ranks] | {"disaggregation_mode": "decode" if self._prefill_ranks else "null"}
        nodes, address = [{}], f"127.0.0.1:{free_ports(1)[0]}"
        if "nnodes" in own:
            nodes = [{"node_rank": rank, "dist_init_addr": address} for rank in range(own["nnodes"])]
        self._nodes = [self._commands.start_worker(*as_flags(self._shared | own | each)) for each in nodes]

    def log(self):
        return "".join(each.log() for each in (*self._commands.routers, *self._commands.workers) if each)

    def _metrics(self):
        return self._router.get("/metrics").text

    def server_info(self):
        return self._router.get("/server_info").json()

    def read(self, stream):
        read_over_http([each for each in self._commands.routers[::-1] if each], stream)

    def call(self, path, **body):
        response = self._router.post(path, body)
        assert response.is_success, response.text

    def generate(self, prompts, **options):
        self.call("/v1/completions", prompt=prompts, **options)

    def update_weights(self, folder, version):
        self.call("/update_weights_from_disk", model_path=str(folder), weight_version=version)

    def load_lora_adapter(self, name, folder):
        self.call("/load_lora_adapter", lora_name=name, lora_path=str(folder))

    def release_memory_occupation(self):
        self.call("/release_memory_occupation")

    def resume_memory_occupation(self):
        self.call("/resume_memory_occupation")

    def replace_decode_worker(self):
        for node in self._nodes:
            node.process.send_signal(signal.SIGKILL)
        self._start_decode_worker()

    def start_doomed_router(self):
        """Streams begin there from now on."""
        _wait_until_ready(self._commands.start_router(1))

    def kill_doomed_router(self):
        self._commands.kill_router(1)


class PythonFleet(AnyFleet):
    def _launch(self, settings):
        settings |= RANKS[self._case.ranks] | {"lora_paths": {"layers": self._models.adapters["layers"]}}
        settings |= {"prefill_workers": min(1, self._prefill_ranks), "prefill_tp_size": max(1, self._prefill_ranks)}
        (self._folder / "log").touch()
        self.callback(lambda: print(self.log()))
        with patch("subprocess.Popen", self._fork_host):
            llm = self.enter_context(LLM(self._models.folder, use_tqdm=False, log_level="info", **settings))
        self._llm, self.generate, self.update_weights = llm, llm.generate, llm.update_weights
        self.load_lora_adapter = llm.load_lora_adapter
        self.release_memory_occupation = llm.release_memory_occupation
        self.resume_memory_occupation = llm.resume_memory_occupation

    def _fork_host(self, command, pass_fds, **options):
        ours, flags = socket.socketpair()
        with ours, flags, socket.socket(fileno=os.dup(*pass_fds)) as caller:
            paths = str(self._folder / "log"), str(self._folder / "status")
            process = Forked("baton", "tests.pairs.host:main", *paths, sockets=[flags, caller])
            process.stdin = ours.makefile("wb")
        return process

    def log(self):
        return (self._folder / "log").read_text()

    def _status(self):
        with socket.socket(socket.AF_UNIX) as status:
            status.settimeout(LAUNCH_SECONDS)
            status.connect(str(self._folder / "status"))
            with status.makefile("rb") as answer:
                return json.load(answer)

    def _metrics(self):
        return self._status()[0]

    def server_info(self):
        return self._status()[1]

    def read(self, stream):
        read_in_python(self._llm, stream)

    def replace_decode_worker(self):
        """Its supervisor starts another."""
        os.kill(self.decoding_ranks()[0]["worker_pid"], signal.SIGKILL)


def _wait_until_ready(router):
    router.wait_until(lambda: router.get("/ready").is_success, LAUNCH_SECONDS)


FLEETS = {"HTTP": HttpFleet, "Python": PythonFleet}
