"""Hybrids as they are published and trained: wrapped, with a prediction layer, and updated in place."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.families.config import load_config, parse_config
from engine.request import SamplingParams
from tests.checkpoints import edit_config, random_weight, save_random, tiny_family
from tests.engine.families.support import EXACT, PROMPT, ROUNDING, float32_error, ours, scores
from tests.engine.families.test_checkpoints import as_trained, tensors_of
from tests.engine.spec.test_heads import STEPS, record_drafts
from tests.engines import generate, mixed_jobs, replies_of, running

HYBRIDS = ["qwen3 next", "qwen3.5", "qwen3.5 moe", "granite 4 h", "nemotron-h", "nemotron 3"]
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
WIDTH = 48

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", HYBRIDS)
def test_its_state_remembers_far_enough_for_a_wrong_one_to_show(name, written, tmp_path):
    """With attention's output cut off, only the state can carry the first token to the last."""
    tensors = tensors_of(folder := tiny_family(tmp_path, name))
    save_file({key: each * ("o_proj" not in key) for key, each in tensors.items()}, folder / "model.safetensors")
    assert not torch.equal(ours(folder)[-4:], ours(folder, [PROMPT[0] + 1, *PROMPT[1:]])[-4:])


@pytest.mark.parametrize("name", HYBRIDS)
def test_an_update_in_a_trainers_form_gives_the_new_weights_bits(name, written, tmp_path):
    path, expected = (
        as_trained(written(name, seed=1), tmp_path / "trained") / "model.safetensors",
        ours(written(name, 1)),
    )
    with running(written(name), chunked_prefill_size=64) as engine:
        assert not torch.equal(scores(engine), expected)
        engine.replace_weights(path, engine.weights.examine(path, lambda numbers: None), lambda: None)
        assert torch.equal(scores(engine), expected)


@pytest.mark.parametrize(("family", "name"), [("Qwen3_5", "qwen3.5"), ("Qwen3_5Moe", "qwen3.5 moe")])
def test_the_text_model_inside_a_multimodal_one(family, name, tmp_path):
    text = FAMILIES[name] | {"architectures": None, "rope_parameters": dict(FAMILIES[name]["rope_parameters"])}
    tied = text.get("tie_word_embeddings", False)
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=VISION, tie_word_embeddings=tied)
    folder = save_random(getattr(transformers, f"{family}ForConditionalGeneration")(config), tmp_path)
    assert {name.split(".")[1] for name in tensors_of(folder)} >= {"visual", "language_model"}
    expected = ours(folder, **EXACT)
    assert float32_error(expected, folder) < ROUNDING
    assert torch.equal(ours(edit_config(folder, text_config=text, architectures=...), **EXACT), expected)


def test_nemotron_loads_under_its_published_names(written):
    assert {"backbone.embeddings.weight", "backbone.layers.1.mixer.experts.0.up_proj.weight"} <= set(
        tensors_of(written("nemotron 3"))
    )


@pytest.mark.parametrize(("name", "ranks"), [("qwen3.5", 4), ("nemotron-h", 4), ("granite 4 h", 3)])
def test_ranks_that_cannot_divide_the_heads_are_refused(name, ranks):
    with pytest.raises(LaunchError, match=f"recurrent layers cannot be divided among {ranks}"):
        parse_config(FAMILIES[name], FAMILIES[name]["architectures"][0]).check_ranks(ranks, 1)


@pytest.fixture(scope="module", params=["qwen3 next", "qwen3.5", "qwen3.5 moe"])
def predicting(request, tmp_path_factory):
    """A deeper model, whose last layer becomes its prediction layer."""
    kinds = ["linear_attention", "full_attention", "full_attention"]
    folder = tiny_family(tmp_path_factory.mktemp("mtp"), request.param, num_hidden_layers=3, layer_types=kinds)
    deeper = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    tensors = {
        name.replace("model.layers.2.", "mtp.layers.0."): each.clone() for name, each in tensors_of(folder).items()
    }
    tensors |= {
        f"mtp.{name}.weight": random_weight(name, WIDTH) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    tensors |= {"mtp.norm.weight": random_weight("", WIDTH), "mtp.fc.weight": random_weight("", WIDTH, 2 * WIDTH)}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=2, layer_types=kinds[:2], mtp_num_hidden_layers=1)
    return SimpleNamespace(folder=folder, deeper=deeper, tensors=tensors)


@torch.no_grad()
def defined_logits(predicting, tokens, drafts):
    """As vLLM drafts: a further draft reads the layer's own last output, after its norm."""
    model, tensors = predicting.deeper.model, predicting.tensors

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, (WIDTH,), 1 + tensors[f"mtp.{name}.weight"].float(), 1e-6)

    def run(layer, x):
        positions = torch.arange(x.shape[1])[None]
        return layer(x, position_embeddings=model.rotary_emb(x, positions), attention_mask=None)

    embedded = model.embed_tokens(torch.tensor([tokens + drafts]))
    hidden = model.norm(run(model.layers[1], run(model.layers[0], embedded[:, : len(tokens) - 1])))
    for _ in range(len(drafts) + 1):
        pair = norm("pre_fc_norm_embedding", embedded[:, 1 : 1 + hidden.shape[1]]), norm("pre_fc_norm_hidden", hidden)
        outputs = norm("norm", run(model.layers[2], torch.cat(pair, -1) @ tensors["mtp.fc.weight"].float().T))
        hidden = torch.cat([hidden, outputs[:, -1:]], dim=1)
    return predicting.deeper.lm_head(hidden[0, -1])


def test_nextn_matches_its_definition(predicting):
    settings = {"speculative_algorithm": "NEXTN", "speculative_num_steps": STEPS, "chunked_prefill_size": 7}
    with running(predicting.folder, **EXACT, **settings, disable_graph=True) as engine:
        records = record_drafts(engine)
        generate(engine, [(list(range(20, 38)), SamplingParams(max_new_tokens=8, logit_bias={5: 50, 6: 50}, seed=3))])
    assert len(records) >= 2 * STEPS
    for tokens, drafts, logits in records:
        torch.testing.assert_close(logits, defined_logits(predicting, tokens, drafts), atol=2e-4, rtol=0)


def test_nextn_changes_no_reply(predicting):
    jobs, settings = mixed_jobs(count=8, new_tokens=40), {"speculative_num_steps": 3, "chunked_prefill_size": 7}
    drafted = replies_of(predicting.folder, jobs, speculative_algorithm="NEXTN", **settings, page_size=4)
    assert drafted == replies_of(predicting.folder, jobs) and load_config(predicting.folder).depth == 2
    assert 0 < sum(each.stats.accepted_tokens for each in drafted) < sum(each.stats.drafted_tokens for each in drafted)
