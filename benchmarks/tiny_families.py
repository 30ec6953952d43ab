"""A tiny config for each family, with every feature on, under the keys that its published checkpoints have.

The tests have transformers write their weights. Without it, `write_random_model(folder, FAMILIES[name])` does.
"""

from typing import Any

Config = dict[str, Any]

SHAPE = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "eos_token_id": 256,
    "bos_token_id": None,
    "pad_token_id": None,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.2, 2, 3, 5, 8, 13]}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 24}
_GRANITE: Config = {
    "embedding_multiplier": 6,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
}
_GRANITE_4 = _GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 40, "mamba_n_heads": 4}
_GEMMA = {"sliding_window": 21, "query_pre_attn_scalar": 24}
_GEMMA_4: Config = {"sliding_window": 21, "global_head_dim": 32, "final_logit_softcapping": 6.0, "num_hidden_layers": 4}
_GEMMA_4 |= {"layer_types": [_SLIDING, _FULL] * 2, "vocab_size_per_layer_input": 259}
_GLM: Config = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_shared_experts": 2}
_GLM |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True}
_MAMBA: Config = {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "mamba_d_state": 12}
_DELTA: Config = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
_DELTA |= {"linear_value_head_dim": 10, "num_hidden_layers": 3, "full_attention_interval": 2}
_MROPE = {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_NEMOTRON: Config = {"mamba_num_heads": 4, "mamba_head_dim": 10, "ssm_state_size": 12, "n_groups": 2}
_LATENT: Config = {"num_key_value_heads": 6, "q_lora_rank": 40, "kv_lora_rank": 24, "qk_nope_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 12, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_shared_experts": 2}
_DEEPSEEK: Config = {"rope_scaling": _YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}, "n_group": 3, "topk_group": 2}
_INDEXER = {"index_n_heads": 20, "index_head_dim": 16, "index_topk": 21}


def _config(family: str, *shared: Config, **own: Any) -> Config:
    merged = {key: value for each in (SHAPE, *shared, own) for key, value in each.items()}
    return {"architectures": [f"{family}ForCausalLM"], **merged}


FAMILIES = {
    "llama": _config("Llama", rope_scaling=_LLAMA3, rope_theta=5000.0, attention_bias=True, tie_word_embeddings=True),
    "mistral": _config("Mistral", sliding_window=21),
    "qwen2": _config("Qwen2", rope_scaling=_YARN, use_sliding_window=True, sliding_window=37, max_window_layers=1),
    "qwen3": _config("Qwen3", head_dim=24),
    "qwen3 moe": _config(
        "Qwen3Moe", num_experts=6, num_experts_per_tok=3, moe_intermediate_size=24, mlp_only_layers=[0]
    ),
    "qwen3 next": _config("Qwen3Next", _DELTA, _SHARED, mlp_only_layers=[0], norm_topk_prob=False, attention_bias=True),
    "qwen3.5": _config("Qwen3_5", _DELTA, rope_parameters=_MROPE, num_hidden_layers=2, tie_word_embeddings=True),
    "qwen3.5 moe": _config("Qwen3_5Moe", _DELTA, _SHARED, rope_parameters=_MROPE, linear_conv_kernel_dim=3),
    "nemotron-h": _config("NemotronH", _NEMOTRON, hybrid_override_pattern="M*M-", use_bias=True, use_conv_bias=False),
    "nemotron 3": _config(
        "NemotronH",
        _NEMOTRON,
        {key: _GLM[key] for key in _GLM.keys() - {"n_shared_experts", "attention_bias", "use_qk_norm"}},
        hybrid_override_pattern="ME*E",
        moe_shared_expert_intermediate_size=40,
        moe_latent_size=32,
        time_step_limit=[0.2, 1.0],
    ),
    "smollm3": _config("SmolLM3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=21),
    "granite": _config("Granite", _GRANITE, attention_bias=True),
    "granite moe": _config("GraniteMoe", _GRANITE, _EXPERTS),
    "granite moe shared": _config("GraniteMoeShared", _GRANITE, _EXPERTS, shared_intermediate_size=40),
    "granite 4": _config("GraniteMoeHybrid", _GRANITE_4, num_local_experts=0, position_embedding_type="rope"),
    "granite 4 moe": _config("GraniteMoeHybrid", _GRANITE_4, _EXPERTS, position_embedding_type="nope"),
    "granite 4 h": _config("GraniteMoeHybrid", _GRANITE_4, _MAMBA, _EXPERTS, mamba_proj_bias=True),
    "olmo2": _config("Olmo2"),
    "olmo3": _config(
        "Olmo3", rope_scaling=_YARN | {"attention_factor": 1.3}, sliding_window=21, layer_types=[_SLIDING, _FULL]
    ),
    "phi3": _config("Phi3", sliding_window=21),
    "phi4 mini": _config(
        "Phi3", hidden_size=96, rope_scaling=_LONG, partial_rotary_factor=0.75, original_max_position_embeddings=32
    ),
    "mixtral": _config("Mixtral", _EXPERTS, sliding_window=21),
    "minimax m2": _config("MiniMaxM2", _EXPERTS, rotary_dim=8),
    "glm4 moe": _config("Glm4Moe", _GLM, num_hidden_layers=3),
    "deepseek v2": _config("DeepseekV2", _LATENT, _DEEPSEEK, q_lora_rank=None, routed_scaling_factor=1.5),
    "deepseek v3": _config("DeepseekV3", _LATENT, _DEEPSEEK, attention_bias=True),
    "deepseek v3.2": _config("DeepseekV32", _LATENT, _DEEPSEEK, _INDEXER),
    "glm4 moe lite": _config("Glm4MoeLite", _LATENT, rope_interleave=False),
    "glm5": _config("GlmMoeDsa", _LATENT, _INDEXER, num_hidden_layers=4, index_topk_freq=2, index_skip_topk_offset=1),
    "gpt-oss": _config("GptOss", _EXPERTS, sliding_window=21, swiglu_limit=1.5),
    "gemma2": _config("Gemma2", _GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=6.0),
    "gemma3": _config(
        "Gemma3",
        _GEMMA,
        sliding_window_pattern=2,
        rope_local_base_freq=500.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4 edge": _config(
        "Gemma4", _GEMMA_4, hidden_size_per_layer_input=8, num_kv_shared_layers=2, use_double_wide_mlp=True
    ),
    "gemma4 moe": _config(
        "Gemma4",
        _GEMMA_4,
        {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 24},
        hidden_size_per_layer_input=0,
        num_attention_heads=4,
        num_key_value_heads=4,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
    ),
}
