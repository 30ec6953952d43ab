"""A trainer's process: rank 0 of its groups, with the calls that slime, miles and AReaL make, in their order.

Tests start it with `Remote`, and call the methods of `Trainer` in it.
"""

import json
import shutil
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import httpx
import psutil
import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from engine.process.child import stop
from tests.processes import Forked, wait_until

SECONDS = 90
PROMPT = list(range(40, 80))


def weights_of(folder):
    return {
        name: value for path in sorted(Path(folder).glob("*.safetensors")) for name, value in load_file(path).items()
    }


def split(names, count):
    return [names[len(names) * index // count : len(names) * (index + 1) // count] for index in range(count)]


class Trainer:
    def __init__(self, url):
        self.http = httpx.Client(base_url=url, timeout=SECONDS, trust_env=False)
        self.threads = ThreadPoolExecutor(8)
        self.groups = {}

    def call_at(self, url):
        """As a load balancer may decide."""
        self.http.base_url = url

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, body=None):
        response = self.http.post(path, json=body or {})
        assert response.status_code == 200, response.text
        return response.json()

    def join(self, group="trainer", port_as=int, others=(), backend="gloo"):
        """`others` are the URLs of more engines. Gives the body of the first init call."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        size, timeout = 2 + len(others), timedelta(seconds=SECONDS)
        body = {"master_address": "127.0.0.1", "master_port": port_as(port), "rank_offset": 1, "world_size": size}
        body |= {"group_name": group, "backend": backend}
        calls = [
            self.threads.submit(self.post, f"{url}/init_weights_update_group", body | {"rank_offset": rank})
            for rank, url in enumerate(["", *others], 1)
        ]
        store, _, _ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
        store = distributed.PrefixStore(group, store)
        made, _ = _new_process_group_helper(size, 0, [], backend, store, group_name=group, timeout=timeout)
        _world.pg_group_ranks[made] = {rank: rank for rank in range(size)}
        self.groups[group] = made
        assert all(call.result()["success"] for call in calls)
        return body

    def leave(self, group="trainer"):
        call = self.threads.submit(self.post, "/destroy_weights_update_group", {"group_name": group})
        self.vanish(group)
        call.result()

    def vanish(self, group):
        """Close the group without a word to the fleet."""
        if group in self.groups:
            distributed.destroy_process_group(self.groups.pop(group))

    def broadcast(self, tensors, group="trainer", others=(), **fields):
        """One bucket. Gives the status and the body of the first engine's reply."""
        calls = [self._announce(tensors, group, url, **fields) for url in ["", *others]]
        values = list(tensors.values())
        if fields.get("load_format") == "flattened_bucket":
            values = [torch.cat([value.flatten().view(torch.uint8) for value in values])]
        for work in [distributed.broadcast(value, 0, self.groups[group], async_op=True) for value in values]:
            work.wait()
        replies = [call.result() for call in calls]
        return replies[0].status_code, replies[0].json()

    def _announce(self, tensors, group, url="", **fields):
        body = {
            "names": list(tensors),
            "dtypes": [str(value.dtype).removeprefix("torch.") for value in tensors.values()],
            "shapes": [list(value.shape) for value in tensors.values()],
            "group_name": group,
        }
        return self.threads.submit(self.http.post, f"{url}/update_weights_from_distributed", json=body | fields)

    def send(self, folder, names, dtype=None, **options):
        weights = weights_of(folder)
        return self.broadcast({name: weights[name].to(dtype and getattr(torch, dtype)) for name in names}, **options)

    def send_filled(self, name, shape, value=0, dtype="bfloat16", **options):
        return self.broadcast({name: torch.full(shape, value, dtype=getattr(torch, dtype))}, **options)

    def send_unannounced(self, folder, names, group="trainer"):
        """Only the broadcasts: the test makes the HTTP call. They return once the fleet has taken them."""
        weights = weights_of(folder)
        for name in names:
            distributed.broadcast(weights[name], 0, self.groups[group])

    def _send_all(self, folder, groups, **fields):
        names = list(weights_of(folder))
        for group, stage in zip(groups, split(names, len(groups)), strict=True):
            for bucket in split(stage, 3):
                status, reply = self.send(folder, bucket, group=group, **fields)
                assert status == 200 and reply["success"], reply

    def _start_rollout(self, sampling, **fields):
        """A request that is open when this returns, and far from its end."""
        sampling = {"max_new_tokens": 60000, "ignore_eos": True, **sampling}
        body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, **fields}
        call = self.threads.submit(self.post, "/generate", body)
        deadline = time.monotonic() + SECONDS
        while not any(each["running"] for each in self.get("/server_info")["workers"] if each["role"] != "prefill"):
            assert time.monotonic() < deadline and not call.done(), call.result(0)
            time.sleep(0.01)
        return call

    def _start_slime_rollout(self):
        """miles began as a fork of slime, and samples the same way."""
        sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "stop": None, "stop_token_ids": None}
        sampling |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
        return self._start_rollout(sampling)

    # Each replay gives the reply to a rollout that it had open, if any.

    def slime(self, folder):
        """With two pipeline stages, each of which has a group."""
        info = self.get("/server_info")
        assert (info["num_gpus"], info["disaggregation_mode"], info["enable_memory_saver"]) == (1, "null", False)
        groups = ["slime-pp_0", "slime-pp_1"]
        for group in groups:
            self.join(group)
        rollout = self._start_slime_rollout()
        self.post("/abort_request", {"abort_all": True})
        assert [load["num_reqs"] for load in self.get("/v1/loads?include=core")["loads"]] == [0]
        self.post("/pause_generation")
        self.get("/flush_cache")
        self._send_all(folder, groups, flush_cache=False, weight_version="1")
        self.post("/continue_generation")
        assert self.get("/get_weight_version")["weight_version"] == "1"
        for group in groups:
            self.leave(group)
        return rollout.result()

    def miles(self, folder):
        info = self.get("/server_info")
        assert (info["internal_states"][0]["world_size"], info["pp_size"]) == (1, 1)
        self.get("/health_generate")
        self.get("/flush_cache")
        self.leave("miles-pp_0")
        self.join("miles-pp_0")
        rollout = self._start_slime_rollout()
        self.post("/pause_generation", {"mode": "retract"})
        self.get("/flush_cache")
        self.post("/begin_weight_update", {"selector": "all", "sync_base": True})
        self._send_all(folder, ["miles-pp_0"], flush_cache=False, selector="all")
        assert self.post("/end_weight_update", {"expected_lora_checksums": None})["success"]
        self.post("/update_weight_version", {"new_version": "2", "abort_all_requests": False})
        self.post("/continue_generation")
        assert self.get("/model_info")["weight_version"] == "2"
        assert not rollout.done()
        self.post("/abort_request", {"abort_all": True})
        return rollout.result()

    def miles_0_0_2(self, folder):
        """The release on PyPI. It goes on in the group that `miles` made."""
        expected = {"host": self.http.base_url.host, "port": self.http.base_url.port, "enable_memory_saver": False}
        expected |= dict.fromkeys(("nnodes", "gpu_id_step", "tp_size", "dp_size", "pp_size", "ep_size"), 1)
        expected |= {"node_rank": 0, "base_gpu_id": 0}
        info = self.get("/get_server_info")
        assert {name: info.get(name) for name in expected} == expected
        self.post("/pause_generation", {"mode": "retract"})
        self.get("/flush_cache")
        self._send_all(folder, ["miles-pp_0"], flush_cache=False, weight_version="3")
        self.post("/post_process_weights", {"restore_weights_before_load": False, "post_process_quantization": True})
        self.post("/continue_generation")
        self.leave("miles-pp_0")

    def areal(self, folder):
        self.get("/health")
        self.join("update_weight_group", port_as=str)
        sampling = {"top_p": 1.0, "top_k": 10**8, "temperature": 1.0, "stop_token_ids": [], "frequency_penalty": 0.0}
        rollout = self._start_rollout(sampling | {"skip_special_tokens": True}, image_data=[], stream=False)
        self.post("/pause_generation")
        self._send_all(folder, ["update_weight_group"], abort_all_requests=True)
        self.post("/continue_generation")
        self.leave("update_weight_group")
        return rollout.result()

    def areal_from_disk(self, folder):
        self.post("/pause_generation")
        with tempfile.TemporaryDirectory() as saved:
            shutil.copytree(folder, saved, dirs_exist_ok=True)
            self.post("/update_weights_from_disk", {"model_path": saved, "abort_all_requests": True})
        self.post("/continue_generation")


class Remote:
    """`with Remote(url) as trainer: trainer.join()` calls `Trainer.join` in a process of its own."""

    def __init__(self, url):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(SECONDS)
            self.process, self._link = (
                Forked("trainer", f"{__name__}:serve", url, sockets=[theirs]),
                ours.makefile("rw"),
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        stop([self.process])
        self._link.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __getattr__(self, method):
        def call(*arguments, **options):
            print(json.dumps([method, arguments, options], default=str), file=self._link, flush=True)
            line = self._link.readline()
            assert line, f"the trainer crashed in {method}"
            return json.loads(line)

        return call


def serve(url, link):
    answers = link.makefile("w")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)  # the training world
    trainer = Trainer(url)
    for line in link.makefile():
        method, arguments, options = json.loads(line)
        print(json.dumps(getattr(trainer, method)(*arguments, **options)), file=answers, flush=True)
