"""What we don't implement is refused by name, never run wrongly."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.families.config import ARCHITECTURES, parse_config
from tests.checkpoints import edit_config
from tests.engines import running


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(folder, **settings):
    with pytest.raises(LaunchError) as error, running(folder, **settings):
        pass
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ..., "model_type": "gpt2"}, "Gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "48"}, "hidden_size"),
        ({"vocab_size": ...}, "vocab_size"),
        ({"intermediate_size": 80}, "gate_proj.weight"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "not supported, such as model.layers.1."),
    ],
)
def test_a_config_that_we_cannot_follow(folder, change, named):
    assert named in refusal(edit_config(folder, **change))


def test_an_unknown_architecture_gets_the_list_of_known_ones(folder):
    assert ", ".join(ARCHITECTURES) in refusal(edit_config(folder, architectures=["MambaForCausalLM"]))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("granite 4", {"layer_types": ["attention", "moe"]}, '"moe" in layer_types'),
        ("granite 4", {"layer_types": ["mamba", "mamba"]}, "no layer with attention"),
        ("granite 4 h", {"mamba_d_head": 16}, "mamba_d_head"),
        ("granite 4 h", {"mamba_n_groups": 3}, "mamba_n_groups"),
        ("granite 4 h", {"mamba_d_conv": 1}, "mamba_d_conv to be an integer, 2 or more"),
        ("granite 4 h", {"time_step_limit": [1, 0.5]}, "time_step_limit"),
        ("nemotron-h", {"hybrid_override_pattern": "M*X"}, '"X" in hybrid_override_pattern'),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron-h", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron-h", {"sliding_window": 16}, "sliding_window"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("qwen3.5 moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3 next", {"mlp_only_layers": 1}, "mlp_only_layers to be a list of integers"),
        ("qwen3 moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers to be a list of integers"),
        ("qwen3 next", {"norm_topk_prob": "false"}, "norm_topk_prob to be true or false"),
        ("deepseek v3", {"rope_interleave": "false"}, "rope_interleave to be true or false"),
        ("granite 4", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite", {"mlp_bias": True}, "mlp_bias"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("olmo2", {"clip_qkv": 8}, "clip_qkv"),
        ("olmo3", {"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ("phi4 mini", {"partial_rotary_factor": 0.5}, "long_factor"),
        ("phi4 mini", {"rope_scaling": FAMILIES["phi4 mini"]["rope_scaling"] | {"long_mscale": 1.2}}, "long_mscale"),
        ("phi3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("minimax m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4 moe", {"n_group": 5}, "n_group"),
        ("glm4 moe", {"topk_group": 4}, "topk_group"),
        ("gpt-oss", {"quantization_config": {"quant_method": "quark"}}, "quantization_config"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma4 edge", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4 edge", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4 edge", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
    ],
)
def test_what_a_family_can_say_and_we_do_not_compute(name, change, named):
    with pytest.raises(LaunchError, match=named):
        parse_config(FAMILIES[name] | change, FAMILIES[name]["architectures"][0])


def test_integer_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] = tensors["model.layers.0.mlp.up_proj.weight"].to(torch.int8)
    save_file(tensors, folder / "model.safetensors")
    assert "torch.int8" in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_cut_short(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert name in refusal(folder)


def test_no_weights(folder):
    (folder / "model.safetensors").unlink()
    assert "no .safetensors" in refusal(folder)


def test_the_identity_follows_weights_and_arithmetic_but_not_the_folder(tiny, folder):
    def identity(model):
        with running(model) as engine:
            return engine.weights.identity

    original = identity(tiny)
    assert identity(folder) == original
    other_eps = identity(edit_config(folder, rms_norm_eps=1e-3))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][3] += 1
    save_file(tensors, folder / "model.safetensors")
    assert len({original, other_eps, identity(folder)}) == 3
