import json

import pytest

from baton.plan.cost import RankCosts
from baton.plan.roofline import CARDS, estimate
from baton.sim.layout import Batch
from benchmarks.random_model import DEEPSEEK_V32, write_random_model
from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.settings import Settings
from tests.engines import running
from tests.quantized import write_quantized

LLAMA, LLAMA_PARAMETERS = "meta-llama/Llama-3.1-8B-Instruct", 8.03e9
H100 = CARDS["h100"]


def costs(model=LLAMA, **settings):
    return estimate(H100, 1.0, Settings.of(model_path=str(model), **settings))


def seconds(model, rows=1, start=0, length=1, ranks=1):
    return RankCosts(model).forward(Batch([start] * rows, [length] * rows, 0, rows, 0, rows * length * ranks))


@pytest.fixture
def moe(tmp_path):
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936}
    sizes |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_moe", "max_position_embeddings": 999, **sizes})
    )
    return tmp_path


@pytest.mark.parametrize(
    ("model", "parameters", "kv_bytes"),
    [(LLAMA, 8.03e9, 131072), ("meta-llama/Llama-3.1-70B-Instruct", 70.6e9, 327680), ("Qwen/Qwen3-8B", 8.19e9, 147456)],
)
def test_known_models_have_their_published_sizes(model, parameters, kv_bytes):
    target = costs(model).target
    assert (target.weight_bytes, target.kv_bytes_per_token) == (pytest.approx(2 * parameters, rel=0.002), kv_bytes)


def test_decoding_is_bound_by_memory_and_prefill_by_arithmetic():
    model = costs()
    assert model.estimate
    assert seconds(model) == pytest.approx(2 * LLAMA_PARAMETERS / 3.35e12, rel=0.15)
    assert seconds(model, rows=32) == pytest.approx(seconds(model), rel=0.01)
    assert seconds(model, rows=32, start=4000) - seconds(model) == pytest.approx(32 * 4000 * 131072 / 3.35e12, rel=0.05)
    assert seconds(model, length=4096) == pytest.approx(2 * LLAMA_PARAMETERS * 4096 / 989e12, rel=0.1)


def test_a_mixture_reads_only_the_experts_that_are_chosen(moe):
    model, launches = costs(moe), 48 * 25e-6
    assert model.target.weight_bytes == pytest.approx(2 * 30.5e9, rel=0.01)
    assert seconds(model) - launches == pytest.approx(2 * 3.05e9 / 3.35e12, rel=0.05)
    assert seconds(model, rows=128) - launches == pytest.approx(2 * 30.2e9 / 3.35e12, rel=0.05)


def test_each_rank_holds_the_whole_latent_and_past_the_top_k_only_the_indexer_grows(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V32))
    one, eight = costs(tmp_path), costs(tmp_path, tp_size=8)
    assert one.target.weight_bytes == pytest.approx(2 * 672e9, rel=0.002)
    assert one.target.kv_bytes_per_token == eight.target.kv_bytes_per_token == 61 * 2 * (512 + 64 + 128)
    indexer = 61 * (2 * 128 / 3.35e12 + 2 * 64 * 128 / 989e12)
    assert seconds(one, start=104_000) - seconds(one, start=4000) == pytest.approx(100_000 * indexer)


def test_ranks_divide_a_step_but_pay_for_their_collectives(moe):
    one, four = costs(), costs(tp_size=4)
    assert four.target.kv_bytes_per_token * 4 == one.target.kv_bytes_per_token
    assert seconds(one, length=2048) / 4 < seconds(four, length=2048) < seconds(one, length=2048)
    whole, pooled = costs(moe), costs(moe, dp_size=8, enable_dp_attention=True)
    assert pooled.target.kv_bytes_per_token == whole.target.kv_bytes_per_token
    assert pooled.target.weight_bytes < whole.target.weight_bytes / 5
    assert seconds(pooled, rows=16) < seconds(pooled, rows=16, ranks=8) < seconds(whole, rows=16)
    with pytest.raises(LaunchError, match="8 KV heads cannot be divided among 3"):
        costs(tp_size=3)


@pytest.mark.parametrize("name", ["granite 4 moe", "gpt-oss", "gemma4 edge", "gemma4 moe", "glm5"])
def test_it_counts_the_matrices_and_pages_that_an_engine_holds(name, tmp_path):
    target = costs(write_random_model(tmp_path, FAMILIES[name])).target
    with running(tmp_path) as engine:
        matrices = engine.weights.loader.matrices.values()
        assert target.weight_bytes == sum(2 * each.outputs * each.inputs * (1 + each.gated) for each in matrices)
        both = engine.executor.page_bytes + engine.executor.rolling_page_bytes
        assert target.kv_bytes_per_token * engine.limits.page_size == both


@pytest.mark.parametrize(("name", "drafts"), [("gpt-oss", 16), ("qwen3.5", 8)])
def test_it_allows_the_suffix_drafter_as_many_drafts_as_an_engine_does(name, drafts, tmp_path):
    estimated = costs(write_random_model(tmp_path, FAMILIES[name]), speculative_algorithm="SUFFIX").most_drafts
    with running(tmp_path, speculative_algorithm="SUFFIX") as engine:
        assert estimated == engine.limits.drafts == drafts


def test_a_hybrid_pays_for_each_rows_state_however_long_the_row_is(tmp_path):
    model = costs(write_random_model(tmp_path, FAMILIES["qwen3.5"]))
    with running(tmp_path) as engine:
        assert model.target.rolling.state_bytes == engine.executor.rolling_page_bytes > 0
        assert model.target.kv_bytes_per_token * engine.limits.page_size == engine.executor.page_bytes
    assert model.target.rolling.per_row == pytest.approx(2 * model.target.rolling.state_bytes / 3.35e12)
    assert seconds(model, rows=2, length=8) > seconds(model, rows=1, length=16) + model.target.rolling.per_row / 2


@pytest.mark.parametrize(
    "layout, quantization", [("fp8 blocks", None), ("w4a16", None), ("w4a16", "int4"), ("mxfp4 gpt-oss", None)]
)
def test_it_knows_from_the_config_what_quantized_matrices_take(layout, quantization, tmp_path):
    folder, _ = write_quantized(tmp_path, layout)
    with running(folder, quantization=quantization) as engine:
        matrices = engine.weights.loader.matrices.values()
        held = sum(
            engine.device.number_bytes(each.format) * each.outputs * each.inputs * (1 + each.gated) for each in matrices
        )
    assert costs(folder, quantization=quantization).target.weight_bytes == pytest.approx(held, abs=1)


def test_fewer_bits_speed_up_decoding_and_not_prefill():
    plain, rounded = costs(), costs(quantization="int4")
    assert seconds(rounded) < 0.5 * seconds(plain)
    assert seconds(rounded, length=8192) == pytest.approx(seconds(plain, length=8192), rel=0.01)
