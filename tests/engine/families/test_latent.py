"""What the families with latent attention add: a compressed cache, derived matrices, and their published forms."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.families.config import parse_config
from engine.request import SamplingParams
from tests.checkpoints import edit_config, random_weight, save_random, tiny_family
from tests.engine.families.support import EXACT, PROMPT, ROUNDING, ours, scores
from tests.engine.families.test_checkpoints import as_trained, tensors_of
from tests.engine.spec.test_heads import STEPS, record_drafts
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Fleet
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, served

# In bfloat16: a latent of 24 and a rotated key of 8 for each layer, and a key of 16 for each unshared indexer.
TOKEN_BYTES = {"deepseek v3": 2 * 2 * (24 + 8), "glm5": 2 * (4 * (24 + 8) + 2 * 16)}
NEXTN = {"speculative_algorithm": "NEXTN", "speculative_num_steps": STEPS}


def spec_of(name, **changes):
    return parse_config(FAMILIES[name] | changes, FAMILIES[name]["architectures"][0])


@pytest.mark.parametrize("name", TOKEN_BYTES)
def test_the_pool_holds_only_the_latents(name, written):
    with running(written(name)) as engine:
        pool = engine.executor.space.kv.pages
        assert pool.nbytes == engine.limits.pages * engine.limits.page_size * TOKEN_BYTES[name]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefill_ranks", "decode_ranks"), [("deepseek v3", 2, 3), ("glm5", 3, 2)])
def test_they_cross_the_wire_once_whatever_the_ranks(name, prefill_ranks, decode_ranks, written):
    jobs = [(PROMPT[: 9 * 16 + 1], SamplingParams(max_new_tokens=8, seed=1))]
    ranks = "--prefill-tp-size", prefill_ranks, "--tp-size", decode_ranks
    with Fleet(written(name), *ALL_REMOTE, "--threads", 1, *ranks) as fleet:
        assert_same_bits(served(fleet, jobs), replies_of(written(name), jobs))
        assert fleet.wait_until(lambda: fleet.metric("baton_kv_transfer_bytes_total")) == 9 * 16 * TOKEN_BYTES[name]


def test_an_update_reaches_both_matrices_that_come_from_one_tensor(written, tmp_path):
    folder, name = written("deepseek v3.2"), "model.layers.1.self_attn.kv_b_proj.weight"
    trained = as_trained(written("deepseek v3.2", seed=1), tmp_path / "trained")
    assert not torch.equal(tensors_of(folder)[name], tensors_of(trained)[name])
    with running(folder, chunked_prefill_size=64) as engine:
        before, path = scores(engine), trained / "model.safetensors"
        engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
        assert torch.equal(after := scores(engine), ours(trained)) and not torch.equal(after, before)


@pytest.mark.slow
def test_the_text_model_of_kimi_k25(tmp_path):
    text = json.loads(json.dumps(FAMILIES["deepseek v3"] | {"model_type": "kimi_k2"}))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(text_config=dict(text), vision_config=vision, tie_word_embeddings=False)
    folder = save_random((model := transformers.Kimi_K25ForConditionalGeneration(config)), tmp_path / "saved")
    assert {name.partition(".")[0] for name in tensors_of(folder)} >= {"language_model", "vision_tower", "mm_projector"}
    with torch.no_grad():
        truth = model.float().eval()(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)[range(149), PROMPT[1:]]
    assert (ours(folder, **EXACT) - truth).abs().max() < ROUNDING
    expected = ours(folder)
    save_file({name: each.clone() for name, each in model.state_dict().items()}, folder / "model.safetensors")
    edit_config(folder, architectures=["KimiK25ForConditionalGeneration"], text_config=text)  # the published keys
    assert torch.equal(ours(folder), expected)


def test_shared_selections_may_be_stated_in_three_ways():
    kinds = {"indexer_types": ["full", "shared"] * 2}, {"index_topk_pattern": "FSFS"}
    assert [layer[0].indexer.shared for layer in spec_of("glm5").layers] == [False, True] * 2
    assert all(spec_of("glm5", index_topk_freq=1, **each) == spec_of("glm5") for each in kinds)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek v2", "topk_method", "group_limited_greedy"),
        ("deepseek v2", "norm_topk_prob", True),
        ("deepseek v3", "moe_layer_freq", 2),
        ("deepseek v3", "scoring_func", "softmax"),
        ("deepseek v3", "num_key_value_heads", 3),
        ("deepseek v3", "qk_rope_head_dim", 7),
        ("deepseek v3", "mlp_bias", True),
        ("deepseek v3.2", "index_head_dim", 4),
        ("deepseek v3.2", "index_topk_freq", 2),
        ("deepseek v3.2", "q_lora_rank", None),
        ("deepseek v3.2", "layer_types", ["indexed_attention", "full_attention"]),
        ("glm5", "index_topk_pattern", "FSXS"),
        ("glm5", "indexer_types", ["shared"] * 4),
        ("glm5", "indexer_rope_interleave", False),
        ("glm5", "index_kpool", 4),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, key, value):
    with pytest.raises(LaunchError, match=key):
        spec_of(name, **{key: value})


def test_ranks_must_divide_the_heads():
    with pytest.raises(LaunchError, match="6 heads cannot be divided among 4"):
        spec_of("deepseek v3").check_ranks(4, 4)


@pytest.fixture(scope="module", params=["deepseek v3", "deepseek v3.2"])
def with_prediction_layer(request, tmp_path_factory):
    """A folder whose third layer has become one, and transformers' model with that layer."""
    folder = tiny_family(tmp_path_factory.mktemp("nextn"), request.param, num_hidden_layers=3)
    deeper = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    shapes = {"eh_proj": (48, 96), "enorm": (48,), "hnorm": (48,), "shared_head.norm": (48,)}
    own = {name: random_weight(name, *shape) for name, shape in shapes.items()}
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors |= {f"model.layers.2.{name}.weight": each for name, each in own.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1, mlp_layer_types=..., layer_types=...)
    return folder, deeper, own


@torch.no_grad()
def defined_logits(deeper, own, tokens, drafts):
    """For each earlier draft, the layer reads its own output in place of the target's."""

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, (48,), own[name].float(), deeper.config.rms_norm_eps)

    def read_pair(layer, args):
        ahead = deeper.model.embed_tokens(torch.tensor([(tokens + drafts)[1 : len(tokens) + len(outputs)]]))
        hidden = torch.cat([deeper.model.norm(args[0][:, : len(tokens) - 1]), *outputs], dim=1)
        pair = norm("enorm", ahead), norm("hnorm", hidden)
        return torch.cat(pair, -1) @ own["eh_proj"].float().T

    def keep(layer, args, output):
        outputs.append(norm("shared_head.norm", output[:, -1:]))

    outputs, layer = [], deeper.model.layers[2]
    with layer.register_forward_pre_hook(read_pair), layer.register_forward_hook(keep):
        for earlier in range(len(drafts) + 1):
            deeper(torch.tensor([(tokens + drafts)[: len(tokens) + earlier - 1]]), use_cache=False)
    return deeper.lm_head(outputs[-1][0, 0])


@pytest.mark.slow
def test_the_prediction_layer_matches_its_definition_past_the_top_k(with_prediction_layer):
    folder, deeper, own = with_prediction_layer
    with running(folder, **NEXTN, **EXACT, chunked_prefill_size=8, disable_graph=True) as engine:
        records = record_drafts(engine)
        generate(engine, [(PROMPT[:30], SamplingParams(max_new_tokens=6, seed=3))])
    assert len(records) >= 2 * STEPS
    for tokens, drafts, logits in records:
        torch.testing.assert_close(logits, defined_logits(deeper, own, tokens, drafts), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_it_changes_no_reply_with_divided_experts(with_prediction_layer):
    folder, jobs = with_prediction_layer[0], mixed_jobs(count=8, new_tokens=14)
    flags = "--prefill-tp-size", 2, "--dp-size", 2, "--enable-dp-attention", "--threads", 1
    with Fleet(folder, *ALL_REMOTE, *flags, *as_flags(NEXTN)) as fleet:
        infos = served(fleet, jobs)
    assert_same_bits(infos, replies_of(folder, jobs))
    accepted, drafted = (sum(info[f"spec_{kind}_token_num"] for info in infos) for kind in ("accept", "draft"))
    assert 0 < accepted < drafted
