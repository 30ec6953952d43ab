"""What real models' shapes take of real cards, and what their steps launch. No kernel runs."""

import json
import re
from collections import Counter

import pytest
import torch

from benchmarks.random_model import DEEPSEEK_V32, LLAMA_8B, QWEN3_5_0_8B, QWEN3_30B_A3B
from engine.device.cuda.runtime import KernelLaunch
from engine.errors import LaunchError
from engine.spec.suffix import SuffixSource
from tests.engine.device.cuda.hollow import Hollow, hollow_executor, sized

QWEN3_32B = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}
MODELS = {"8B": LLAMA_8B, "32B": QWEN3_32B, "30B-A3B": QWEN3_30B_A3B}
CARDS = {24: 22_478 << 20, 40: 40_326 << 20, 48: 45_458 << 20, 80: 81_089 << 20}  # usable: L4, A100, L40S and H100
GPUS_NEEDED = {"8B": [1, 1, 1, 1], "32B": [4, 2, 2, 1], "30B-A3B": [4, 2, 2, 1]}
SHALLOW = {"num_hidden_layers": 2}
LATENT = DEEPSEEK_V32 | {"num_hidden_layers": 1, "vocab_size": 1024}


def advice(shape, memory, **settings):
    """The settings that a refusal names, and the context that it promises."""
    with pytest.raises(LaunchError, match="This fits: ") as refusal:
        sized(Hollow(), shape, memory, **settings)
    text = str(refusal.value).partition("This fits: ")[2]
    flags = {name.replace("-", "_"): json.loads(value) for name, value in re.findall(r"--([\w-]+) ([\d.]+)", text)}
    return flags, int(re.search(r"context of (\d+)", text)[1])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("card", CARDS)
def test_a_model_gets_a_usable_context_or_a_refusal_that_names_a_set_up_that_fits(model, card):
    shape, memory, gpus = MODELS[model], CARDS[card], GPUS_NEEDED[model][list(CARDS).index(card)]
    flags, promised = advice(shape, memory) if gpus > 1 else ({}, None)
    limits = sized(Hollow(), shape, memory, **flags)[2]
    assert flags.get("tp_size", 1) == gpus and limits.step_tokens == 2048
    assert limits.context_length >= 16384 and promised in (None, limits.context_length)


def test_one_worker_has_over_400000_tokens_of_an_8b_model_on_an_h100():
    assert sized(Hollow(), LLAMA_8B, CARDS[80])[2].pages * 16 > 400_000


@pytest.mark.parametrize(
    "card, settings, flags",
    [
        (40, {"sharers": 2, "mem_fraction_static": 0.8}, {"prefill_workers": 0, "decode_workers": 1}),
        (24, {"mem_fraction_static": 0.73}, {}),  # it would leave a context too short to use
        (24, {"source": SuffixSource(8), "max_running_requests": 4096, "chunked_prefill_size": 4096}, None),
    ],
)
def test_a_refusal_asks_for_no_more_gpus_than_it_must(card, settings, flags):
    expected = {"max_running_requests": 32} if flags is None else flags | {"mem_fraction_static": 0.9}
    assert advice(LLAMA_8B, CARDS[card], **settings)[0] == expected


def test_a_short_context_may_be_asked_for():
    assert sized(Hollow(), LLAMA_8B, CARDS[24], mem_fraction_static=0.73, context_length=512)[2].context_length == 512


@pytest.mark.parametrize("model", ["8B", "30B-A3B"])
@pytest.mark.parametrize("ranks", [{}, {"tp_size": 4}, {"dp_size": 4, "enable_dp_attention": True}], ids=str)
def test_sizing_counts_what_an_engine_allocates(model, ranks):
    """Chunks are large here, so that an error in the activations would show beside the fixed scratch."""
    hollow_executor(runtime := Hollow(), MODELS[model] | SHALLOW, SuffixSource(2), chunked_prefill_size=16384, **ranks)
    assert 0.95 * runtime.reserved < runtime.allocated < runtime.reserved + (128 << 20)


@pytest.mark.parametrize("ranks", [{}, {"tp_size": 2}], ids=str)
def test_sizing_covers_what_a_hybrid_allocates(ranks):
    shape = QWEN3_5_0_8B | {"num_hidden_layers": 4}
    hollow_executor(runtime := Hollow(), shape, SuffixSource(2), chunked_prefill_size=16384, **ranks)
    assert 0.8 * runtime.reserved < runtime.allocated < runtime.reserved + (128 << 20)


@pytest.mark.parametrize("architecture", ["DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM"])
def test_sizing_counts_the_scratch_of_latent_attention_and_its_indexer(architecture):
    hollow_executor(runtime := Hollow(), LATENT | {"architectures": [architecture]})
    assert abs(runtime.allocated - runtime.reserved) < 32 << 20


@pytest.mark.parametrize("shape", [LLAMA_8B, QWEN3_30B_A3B], ids=["dense", "experts"])
def test_sizing_counts_the_slots_and_scratch_of_adapters(shape):
    plain, adapted, few_layers = Hollow(), Hollow(), shape | {"num_hidden_layers": 1}
    assert not hollow_executor(plain, few_layers).space.limits.adapters, "a GPU takes none unless it is asked to"
    assert hollow_executor(adapted, few_layers, enable_lora=True).space.limits.adapters == 8
    assert 0.9 < (adapted.allocated - plain.allocated) / (adapted.reserved - plain.reserved) < 1.02


def forward_pass(shape, tokens, **settings):
    executor = hollow_executor(Hollow(), shape, **settings)
    launches = executor.device.launches(executor.device.record(executor._forward), tokens)
    return [each for each in launches if isinstance(each, KernelLaunch)]


def named(launches, name):
    return [each for each in launches if each.kernel.__name__ == name]


def test_a_step_converts_no_dtype_and_plans_its_attention_once():
    names = Counter(each.kernel.__name__ for each in forward_pass(LLAMA_8B | {"num_hidden_layers": 4}, 64))
    # The gathers are the embedding and the outputs' rows. The last layer attends for the outputs alone.
    assert (names["_gather"], names["_plan_attention"], names["_attend"], names.total()) == (2, 2, 4, 9 * 4 + 6)


def test_one_token_fills_the_gpu_and_launches_only_the_experts_that_it_chose():
    assert min(torch.Size(each.grid).numel() for each in named(forward_pass(LLAMA_8B | SHALLOW, 1), "_linear")) > 132
    experts = named(forward_pass(QWEN3_30B_A3B | {"num_hidden_layers": 1}, 1), "_experts")
    assert sum(torch.Size(each.grid).numel() for each in experts) == 352


def test_the_grids_of_a_large_chunk_are_within_cudas_limits():
    launches = forward_pass(LATENT | SHALLOW, 1 << 16, chunked_prefill_size=1 << 16, disable_graph=True)
    assert [each.kernel.__name__ for each in launches if max(each.grid[1:], default=0) > 65535] == []


def test_ranks_exchange_in_float32_only_the_residual():
    moves = named(forward_pass(LLAMA_8B | {"num_hidden_layers": 1}, 1, tp_size=2), "_move_shares")
    shares = [each.arguments[2] for each in moves if each.options["SENDS"]]
    assert [(each.numel(), each.itemsize) for each in shares] == [(4096, 2), (4096, 4), (14336, 2), (4096, 4)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_graph_is_made_before_the_first_step(ranks):
    executor = hollow_executor(runtime := Hollow(), LLAMA_8B | SHALLOW, SuffixSource(2), tp_size=ranks)
    assert len(runtime.graphs) == (4 + 3 + 1) * 13  # a step's parts, each draft length and a rest, for up to 4,096 rows
    for rows in (0, 1, 100, executor.space.limits.pass_tokens):
        executor.device.expect(rows)
        executor._forward()
    assert len(runtime.graphs) == (4 + 3 + 1) * 13
