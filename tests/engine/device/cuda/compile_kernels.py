"""Compiles kernels for a GPU that need not be there, and prints a JSON line for each.

python -m tests.engine.device.cuda.compile_kernels 90 [SETTINGS | wide | latent | ranks | quantized]

They are what an 8B model and a 30B mixture of experts launch in bfloat16, and the kernels that only draft heads and
ranks use. With an engine's settings as JSON, it compiles what that engine does instead.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.random_model import LLAMA_8B, QWEN3_5_0_8B, QWEN3_30B_A3B
from engine.activation import GELU_TANH, SIGMOID, SQUARED_RELU, Activation
from engine.assemble import assemble
from engine.device.buffers import INT, Attention, Convolution, Latents, Recurrence, Routing, Scoring
from engine.device.cuda import CudaDevice
from engine.device.cuda.kernels.recurrence import group_norm, recur
from engine.device.cuda.launcher import compile_all
from engine.device.low_rank import LowRank
from engine.formats import Format
from engine.settings import Settings
from engine.spec.suffix import SuffixSource
from engine.weights.rounding import rounded
from tests.engine.device.cuda.hollow import Hollow, hollow_executor
from tests.engine.device.test_recurrence import REAL_SHAPES

OTHER_HEADS = [(28, 4, 128), (40, 8, 128), (15, 5, 64)]  # of Qwen2.5-7B, Qwen3-14B and SmolLM2-360M
FORMATS = [
    Format("int4", 128, True, True, True),
    Format("int8", 32),
    Format("fp4", 16, narrow=True),
    Format("fp8", 128, True),
]


def matrix_input(space, width):
    return space.device.zeros((space.limits.pass_tokens, width), space.device.input_dtype)


class Compiler(Hollow):
    def __init__(self, capability):
        super().__init__(capability)
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)

    def load(self, launches):
        self.kernels |= {kernel.hash: kernel for kernel in compile_all(launches)}


def launch_everything(compiler):
    hollow_executor(compiler, QWEN3_30B_A3B | {"num_hidden_layers": 2})
    executor = hollow_executor(compiler, LLAMA_8B | {"num_hidden_layers": 2}, SuffixSource(4))
    device, space = executor.device, executor.space
    batch, count, x = space.batch, space.batch.token_count, space.per_token(4096)

    def the_rest():
        device.scatter(x, x, batch.output_index, count)
        device.spread(x, x, device.zeros((4096,), INT), count)
        device.store_hidden(space.kv.pages, x, batch)
        device.all_gather_columns(SimpleNamespace(rank=0), x, [0, 2048, 4096], count)
        device.all_gather_rows(SimpleNamespace(rank=0), x, device.zeros((3,), INT))
        device.stash(space.samples, batch, executor.futures.slots, True, -2.0)
        device.trim(batch.spans)
        device.lay_out_blocks(batch, device.zeros(batch.positions.shape, INT), 7, 5, 4)
        device.stash_blocks(space.samples, batch, executor.futures.slots, 4, -2.0)
        for heads, kv_heads, dim in OTHER_HEADS:
            layer, qkv = (
                Attention(heads, kv_heads, dim, x, space.kv.pages),
                space.per_token((heads + 2 * kv_heads) * dim),
            )
            device.attend(matrix_input(space, heads * dim), qkv, layer, batch)
        vector, clamped = device.zeros((4096,), x.dtype), Activation(1.702, limit=7.0, shift=1.0)
        options = {"v_norm": vector, "soft_cap": 50.0, "sinks": vector}
        layer, qkv = Attention(64, 8, 64, space.per_token(32), space.kv.pages, **options), space.per_token(80 * 64)
        device.rotate_and_store(qkv, layer, batch)
        device.attend(matrix_input(space, 4096), qkv, layer, batch)
        device.rms_norm(x, x, vector, 1e-6, count, add=True)
        device.multiply(x, x, x, count, GELU_TANH, soft_cap=30.0)
        routing = Routing(device.zeros, len(x), 256, 8)
        device.route(routing, x[:, :256], True, count, Scoring(True, vector, 8, 4, 2.5, vector))
        square = torch.zeros(()).expand(4096, 4096)
        expert = device.pack(square, square), device.pack(square)
        device.run_experts(x, x, {0: expert, 1: expert}, routing, (x, x), count, clamped, (x, x))
        device.embed(x, device.pack(rounded(square[:1], FORMATS[1])), batch)

    device.prepare(the_rest)
    launch_latent_attention(compiler)
    launch_adapters(compiler)
    device.limit_rows(1)
    device.prepare(lambda: launch_what_hybrids_add(device, space))


def launch_adapters(compiler):
    """On a dense layer and on experts, for few rows and for many."""
    shape = QWEN3_30B_A3B | {"num_hidden_layers": 2, "mlp_only_layers": [0], "intermediate_size": 6144}
    executor = hollow_executor(Hollow(compiler.capability), shape, enable_lora=True)
    operations = executor.device.record(executor._forward_with(True, False))
    adapted = [each for each in operations if any(map(has_delta, each.args))]
    compiler.load([each for rows in (16, 2048) for each in executor.device.launches(adapted, rows)])


def has_delta(argument):
    return isinstance(argument, LowRank) or (isinstance(argument, tuple) and any(map(has_delta, argument)))


def launch_what_hybrids_add(device, space):
    batch, count, x = space.batch, space.batch.token_count, space.per_token(4096)
    device.multiply(x, space.per_token(1), x, count, SIGMOID, add=True)
    device.linear(x, x, device.pack(torch.zeros(()).expand(4096, 4096)), count, activation=SQUARED_RELU)
    for drafts, (delta_rule, heads, key_heads, key_dim, value_dim, taps) in zip((4, 0, 4), REAL_SHAPES, strict=True):
        keys, values, vector = 2 * key_heads * key_dim, heads * value_dim, None if delta_rule else x
        convolutions = (Convolution(device.zeros((size, taps), x.dtype), vector, x) for size in (keys, values))
        inputs, out = space.per_token(keys + values + (1 + delta_rule) * heads), space.per_token(values)
        saved = device.zeros((1, drafts * inputs.shape[1]), x.dtype) if drafts else None
        shape = heads, key_heads, key_dim, value_dim, delta_rule
        device.recur(out, inputs, Recurrence(*shape, x, *convolutions, x, x, (0.0, 9.0), vector, count, saved), batch)
        size, gates = (value_dim, out) if delta_rule else (values // key_heads, None)
        device.group_norm(
            matrix_input(space, values), out, out[0, :size] if delta_rule else out[0], size, 1e-6, count, gates
        )


def launch_latent_attention(compiler, dtype=torch.bfloat16):
    """At the shapes of DeepSeek-V3.2, with and without its indexer, and of GLM-4.7-Flash."""
    space = hollow_executor(Hollow(compiler.capability), LLAMA_8B | {"num_hidden_layers": 1}).space
    device, batch, count = CudaDevice(compiler, dtype), space.batch, space.batch.token_count
    device.limit_rows(32)
    key, weights, rotation = space.per_token(128), space.per_token(64), space.per_token(64)
    kv, selection = device.zeros((64, 16 * 576), dtype), device.zeros((32, 2048), INT)

    def launch():
        for heads, plain, chosen in ((128, 128, selection), (128, 128, None), (20, 192, None)):
            queries, absorbed, out = (device.zeros((32, heads, width), dtype) for width in (plain + 64, 576, 512))
            layer, up = Latents(kv, 0.1, 0, chosen), device.pack(torch.zeros(()).expand(heads * 512, plain))
            device.linear_by_head(absorbed[:, :, :512], queries[:, :, :plain], up, count)
            device.rotate(absorbed[:, :, 512:], queries[:, :, plain:], rotation, batch, True)
            device.attend_latent(out, absorbed, layer, batch)
        device.layer_norm(key, key[0], key[0], 1e-6, count)
        device.select_positions(device.zeros((32, 64, 128), dtype), weights, kv, Latents(kv, 0.1, 0, selection), batch)

    device.prepare(launch)


def launch_quantized(compiler):
    """Each format, at Llama 8B's shapes and as experts, with the tiles for few rows, for some and for many."""
    space = hollow_executor(Hollow(compiler.capability), LLAMA_8B | {"num_hidden_layers": 1}).space
    device, count = CudaDevice(compiler, torch.bfloat16), space.batch.token_count
    out, x, routing = space.per_token(4096), matrix_input(space, 4096), Routing(device.zeros, 2048, 8, 2)
    for format in FORMATS:
        weight = rounded(torch.zeros(1, 4096), format).map(lambda table: table.expand(4096, -1))
        gated, plain = device.pack(weight, weight), device.pack(weight)

        def launch(gated=gated, plain=plain):
            device.embed(out, plain, space.batch)
            device.linear(x, x, gated, count)
            device.linear(out, x, plain, count, add=True)
            device.run_experts(out, x, dict.fromkeys(range(8), (gated, plain)), routing, (x, x), count)

        operations = device.record(launch)
        compiler.load([each for rows in (1, 64, 2048) for each in device.launches(operations, rows)])


def attend_with_the_widest_heads(compiler):
    """Gemma 4's."""
    space = hollow_executor(Hollow(compiler.capability), LLAMA_8B | {"num_hidden_layers": 1}).space
    device, layer = CudaDevice(compiler, torch.bfloat16), Attention(8, 1, 512, None, space.kv.pages)
    device.limit_rows(1)
    device.prepare(lambda: device.attend(matrix_input(space, 8 * 512), space.per_token(10 * 512), layer, space.batch))


def recur_on_one_rank_and_on_four(compiler):
    """On four, the rows of its inputs are not aligned, and triton picks its layouts by that."""
    shape = QWEN3_5_0_8B | {"num_hidden_layers": 2, "full_attention_interval": 2, "num_key_value_heads": 4}
    for ranks in (1, 4):
        executor = hollow_executor(Hollow(compiler.capability), shape, tp_size=ranks)
        operations = [
            each for each in executor.device.record(executor._forward) if each.function in (recur, group_norm)
        ]
        compiler.load(executor.device.launches(operations, 16))


def assemble_engine(device, settings):
    with patch("engine.assemble.open_device", return_value=device):
        executor = assemble(settings).executor
    at_start = set(device.runtime.kernels)
    for rows in (1, 3, 16, 40, 100, 512, 9999):
        device.expect(rows)
        executor._forward()
        executor._sample()
        for steps in range(executor.space.limits.drafts + 1):
            executor.draft_runner.run(steps)
    assert set(device.runtime.kernels) == at_start, "a step would have to compile"


def summed_layouts(kernel):
    """How threads share each tensor of floats that it sums, which decides the order."""
    text = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", text, re.MULTILINE))
    reductions = re.findall(r'"tt.reduce"(.*?)\}\) : \((tensor<[^)]*)\)', text, re.DOTALL)
    summed = (operand for body, operand in reductions if "addf" in body)
    return [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), each) for each in summed]


def describe(kernel, compiler):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "fits": kernel.metadata.shared <= compiler.most_shared_memory,
        "has_dot": "tt.dot" in kernel.asm["ttir"],
        "tensor_cores": [name for name in ("tcgen05.mma", "wgmma.mma_async", "mma.sync") if name in kernel.asm["ptx"]],
        "registers": registers,
        "stack": stack,  # bytes; spills go there
        "sums": summed_layouts(kernel),
    }


if __name__ == "__main__":
    compiler = Compiler(int(sys.argv[1]))
    if sys.argv[2:] == ["wide"]:
        attend_with_the_widest_heads(compiler)
    elif sys.argv[2:3] == ["latent"]:
        launch_latent_attention(compiler, getattr(torch, sys.argv[3]))
    elif sys.argv[2:] == ["ranks"]:
        recur_on_one_rank_and_on_four(compiler)
    elif sys.argv[2:] == ["quantized"]:
        launch_quantized(compiler)
    elif len(sys.argv) > 2:
        settings = Settings.of(**json.loads(sys.argv[2]), max_total_tokens=1024)
        assemble_engine(CudaDevice(compiler, getattr(torch, settings.compute.dtype)), settings)
    else:
        launch_everything(compiler)
    for each in compiler.kernels.values():
        print(json.dumps(describe(each, compiler)))
