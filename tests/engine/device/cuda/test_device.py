"""Opening the cuda device, its graphs and collectives, and the engine around it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from engine.device import open_device
from engine.device.buffers import INT, REAL
from engine.device.cuda import choose_gpu
from engine.errors import LaunchError
from engine.request import Grammar, SamplingParams
from engine.settings import ComputeSettings, ParallelSettings
from engine.weights.loader import upload
from tests.checkpoints import EOS, tiny_model
from tests.engine.device.cuda.pretend import OnGpu, pretend_gpu
from tests.engine.device.cuda.target import DTYPES, ON_GPU, THOROUGH
from tests.engine.device.cuda.test_compile import ROOT
from tests.engine.device.cuda.test_engine import JOBS
from tests.engine.device.support import count_of, finish
from tests.engines import generate, replies_of, running
from tests.fleet import Fleet
from tests.heads import DRAFTERS, drafter_settings
from tests.served import ALL_REMOTE, assert_same_bits, served

CUDA = {"device": "cuda", "dtype": DTYPES[0]}
DIGITS = (
    [4] * 3,
    SamplingParams(3, stop_token_ids=(EOS,), grammar=Grammar("regex", "[0-9]{9}", (EOS,)), mask="support"),
)
thorough = pytest.mark.skipif(not THOROUGH, reason="slow under the interpreter")
without_gpu = pytest.mark.skipif(ON_GPU, reason="there is a GPU")


def run_python(program, **environment):
    command, environment = [sys.executable, "-c", program], os.environ | environment
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    return result


@without_gpu
def test_what_cannot_run_says_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(LaunchError, match="needs an NVIDIA GPU"):
        open_device(ComputeSettings(device="cuda"))


def test_each_rank_has_its_own_gpu_unless_there_is_only_one():
    assert choose_gpu(ComputeSettings(base_gpu_id=3), ParallelSettings(workers_per_host=4), gpus=1) == (0, 4)
    assert choose_gpu(ComputeSettings(base_gpu_id=3), ParallelSettings(workers_per_host=4, tp_size=2), gpus=4) == (3, 1)
    assert choose_gpu(ComputeSettings(base_gpu_id=1), ParallelSettings(tp_size=4, nnodes=2), gpus=2) == (1, 1)
    with pytest.raises(LaunchError, match="needs GPU 2, but there are 2"):
        choose_gpu(ComputeSettings(base_gpu_id=2), ParallelSettings(), gpus=2)
    with pytest.raises(LaunchError, match="need a GPU each"):
        choose_gpu(ComputeSettings(), ParallelSettings(tp_size=2), gpus=1)


@pytest.mark.slow
def test_the_cpu_device_needs_no_triton(tiny):
    result = run_python(f"""
import sys
from tests.engines import mixed_jobs, replies_of
replies = replies_of({str(tiny)!r}, mixed_jobs(count=3))
print({{reply.finish.reason for reply in replies}} <= {{"length", "stop"}}, "triton" in sys.modules)
""")
    assert result.stdout == "True False\n"


@pytest.mark.slow
def test_what_the_fork_server_imports_leaves_cuda_alone():
    """Once a process has asked the driver for its GPUs, none that it forks can use one. Importing xgrammar asks."""
    result = run_python("""
import importlib, torch
asked = []
torch.cuda.is_available = torch.cuda.device_count = lambda: asked.append(1) or 0
from disagg.workers.topology import ENGINE_MODULES
for module in (*ENGINE_MODULES, "disagg.workers.processes", "disagg.weights.receiver", "baton.options.gpus"):
    importlib.import_module(module)
print(len(asked))
""")
    assert result.stdout == "0\n"


def test_a_graph_is_captured_at_once_for_each_bucket_and_sees_new_counts_and_weights(any_cuda):
    device, stream = any_cuda.device, any_cuda.forward_stream
    x, out, count = upload(device, torch.ones(30, 4)), device.zeros((30, 2), REAL), device.zeros((1,), INT)
    weight, graphs, graph = device.pack(torch.ones(2, 4)), [], device.runtime.graph
    device.runtime.graph = lambda launches: graphs.append(launches) or graph(launches)
    device.limit_rows(30)
    device.prepare(lambda: device.linear(out, x, weight, count, add=True))
    inner = device.capture(lambda: device.linear(out, x, weight, count, add=True))
    replay, before = device.capture(lambda: (inner(), inner())), device.progress()
    assert len(graphs) == 2 * 6
    for live in (30, 0, 3, 4):
        stream.copy(count, count_of(live))
        device.expect(live)
        replay()
    finish(device)
    device.pack(torch.full((2, 4), 10.0), into=weight)
    replay()
    stream.copy(result := torch.empty(30, 2), out)
    finish(device)
    assert result[:, 0].tolist() == [104] * 3 + [96] + [8] * 26
    assert len(graphs) == 2 * 6 and device.progress() > before


@pytest.mark.parametrize("by_rows, dtype", [(False, REAL), (False, torch.bfloat16), (True, REAL)])
def test_every_rank_ends_with_every_share(any_cuda, by_rows, dtype):
    """Three ranks take turns on one device. In the second round each finds the shares that the others left."""
    whole, edges, sent = torch.randn(12, 11, dtype=dtype), [0, 2, 2, 9] if by_rows else [0, 3, 7, 11], {}

    whole[0, 0] = -0.0  # a sum of floats would lose its sign

    def all_gather(peers, shares):
        assert shares.dtype == dtype
        sent[peers.rank] = shares[peers.rank].clone()
        for rank, share in sent.items():
            shares[rank] = share

    def all_reduce(peers, x):
        sent[peers.rank] = x.clone()
        x.copy_(sum(sent.values()))

    any_cuda.device.runtime.all_gather = all_gather
    any_cuda.device.runtime.all_reduce = all_reduce
    any_cuda.expect(5 if by_rows else 9)
    for turn, rank in enumerate([0, 1, 2] * 2):
        x, own, peers = torch.zeros_like(whole), slice(*edges[rank : rank + 2]), SimpleNamespace(rank=rank)
        if by_rows:
            x[:], x[own] = torch.nan, whole[own]
            any_cuda.all_gather_rows(peers, x, torch.tensor(edges, dtype=INT).repeat_interleave(2)[::2], per_token=2)
        else:
            x[:9, own] = whole[:9, own]
            any_cuda.all_gather_columns(peers, x, edges, count_of(9))
        assert turn < 3 or (torch.equal(x[:9].view(torch.uint8), whole[:9].view(torch.uint8)) and not x[9:].any())


@without_gpu
def test_the_gpus_runtime_and_the_engine_keep_a_gpus_rules(tmp_path, monkeypatch):
    model, jobs = tiny_model(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), [DIGITS]
    small = {"page_size": 2, "max_running_requests": 64, "chunked_prefill_size": 8}
    with running(model, device="cuda", **small) as engine:
        expected, pages = generate(engine, jobs), bytes(engine.executor.read_pages([0, 1]))
    replays = pretend_gpu(monkeypatch, memory=64 << 20)
    with running(
        model, device="auto", max_total_tokens=None, mem_fraction_static=0.5, workers_per_host=2, **small
    ) as engine:
        assert engine.device.name.startswith("cuda/sm90/") and engine.executor.space.kv.pages.nbytes == 64 * 512 * 64
        assert generate(engine, jobs) == expected and replays
        engine.executor.write_pages([7, 5], memoryview(bytearray(pages)))
        copies = OnGpu.copies
        engine.executor.read_pages(range(50))
        assert OnGpu.copies - copies == 2  # their numbers in, and the pages out
        assert bytes(engine.executor.read_pages([7, 5])) == bytes(engine.executor.read_pages([0, 1])) == pages
        assert any(pages)


@thorough
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", DRAFTERS[:4])
def test_a_head_changes_no_reply(target, tmp_path, name):
    jobs, head = JOBS[slice(None) if ON_GPU else slice(6, None)], drafter_settings(name, tmp_path)
    drafted = replies_of(target, jobs, **CUDA, **head, speculative_num_steps=2)
    assert drafted == replies_of(target, jobs, **CUDA)
    assert sum(reply.stats.accepted_tokens for reply in drafted) > 0


@thorough
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [(), ("--tp-size", 2), ("--dp-size", 2, "--enable-dp-attention")], ids=str)
def test_a_fleet_gives_the_bits_of_one_engine(tmp_path, ranks):
    if ranks and ON_GPU and torch.cuda.device_count() < 3:
        pytest.skip("it needs three GPUs")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "mlp_only_layers": [1]}
    model, jobs = tiny_model(tmp_path, "Qwen3Moe", intermediate_size=87, **experts), [*JOBS[:3], DIGITS]
    flags = "--device", "cuda", "--dtype", DTYPES[0], "--page-size", 4, "--max-total-tokens", 8192
    with Fleet(model, "--prefill-workers", 1, *ALL_REMOTE, *flags, *ranks) as fleet:
        assert_same_bits(served(fleet, jobs), replies_of(model, jobs, **CUDA))
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0
