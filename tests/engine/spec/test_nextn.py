"""NEXTN drafts with the layers that a checkpoint has after its own. transformers' GLM layer defines their blocks."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engine.request import SamplingParams
from tests.checkpoints import VOCAB, edit_config, random_weight, tiny_family
from tests.engine.spec.test_heads import STEPS, record_drafts, refusal
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Fleet
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, served

DEPTH, WIDTH = 2, 48
SHAPES = {"eh_proj": (WIDTH, 2 * WIDTH), "embed_tokens": (VOCAB, WIDTH), "shared_head.head": (VOCAB, WIDTH)}
SHAPES |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (WIDTH,))


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A deeper model, whose last layers become its prediction layers."""
    folder = tiny_family(tmp_path_factory.mktemp("glm"), "glm4 moe", num_hidden_layers=DEPTH + STEPS)
    deeper = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for index in range(DEPTH, DEPTH + STEPS):
        tensors |= {
            f"model.layers.{index}.{name}.weight": random_weight(name, *shape) for name, shape in SHAPES.items()
        }
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=DEPTH, num_nextn_predict_layers=STEPS)
    return SimpleNamespace(folder=folder, model=deeper.model, head=deeper.lm_head, tensors=tensors)


@pytest.fixture(scope="module")
def lone(glm, tmp_path_factory):
    """The same with one prediction layer, as published models have."""
    folder = shutil.copytree(glm.folder, tmp_path_factory.mktemp("lone") / "model")
    later = tuple(f"model.layers.{index}." for index in range(DEPTH + 1, DEPTH + STEPS))
    kept = {name: each for name, each in glm.tensors.items() if not name.startswith(later)}
    save_file(kept, folder / "model.safetensors")
    edit_config(folder, num_nextn_predict_layers=1)
    return folder


@torch.no_grad()
def defined_logits(glm, tokens, drafts, layers):
    def weight(index, name):
        return glm.tensors[f"model.layers.{index}.{name}.weight"].float()

    def norm(index, name, x):
        return torch.nn.functional.rms_norm(x, (WIDTH,), weight(index, name), glm.model.config.rms_norm_eps)

    def block(index, x):
        angles = glm.model.rotary_emb(x, torch.arange(x.shape[1])[None])
        return glm.model.layers[index](x, position_embeddings=angles, attention_mask=None)

    def predict(index, ahead, hidden):
        pair = norm(index, "enorm", embedded[:, ahead : ahead + hidden.shape[1]]), norm(index, "hnorm", hidden)
        return block(index, torch.cat(pair, -1) @ weight(index, "eh_proj").T)

    embedded = glm.model.embed_tokens(torch.tensor([tokens + drafts]))
    hidden = embedded[:, : len(tokens) - 1]
    for index in range(DEPTH):
        hidden = block(index, hidden)
    hidden = glm.model.norm(hidden)
    if layers == 1:
        for _ in range(len(drafts) + 1):
            hidden = torch.cat([hidden, norm(DEPTH, "shared_head.norm", predict(DEPTH, 1, hidden)[:, -1:])], 1)
        return glm.head(hidden[0, -1])
    for ahead, index in enumerate(range(DEPTH, DEPTH + len(drafts) + 1), start=1):
        hidden = predict(index, ahead, hidden)
    return glm.head(norm(index, "shared_head.norm", hidden[0, -1]))


@pytest.mark.parametrize("layers", [1, STEPS])
def test_its_logits_match_the_definition(glm, lone, layers):
    settings = {"device": "reference", "dtype": "float32", "chunked_prefill_size": 8, "disable_graph": True}
    folder = lone if layers == 1 else glm.folder
    with running(folder, speculative_algorithm="NEXTN", speculative_num_steps=STEPS, **settings) as engine:
        records = record_drafts(engine)
        generate(engine, [(list(range(20, 38)), SamplingParams(max_new_tokens=8, logit_bias={5: 50, 6: 50}, seed=3))])
    assert len(records) >= 2 * STEPS
    for tokens, drafts, logits in records:
        torch.testing.assert_close(logits, defined_logits(glm, tokens, drafts, layers), atol=2e-4, rtol=0)


@pytest.mark.parametrize("layers", [1, STEPS])
def test_it_changes_no_reply(glm, lone, layers):
    jobs = mixed_jobs(count=8, new_tokens=14)
    drafted = replies_of(
        lone if layers == 1 else glm.folder, jobs, speculative_algorithm="MTP", speculative_num_steps=2
    )
    assert drafted == replies_of(glm.folder, jobs)
    assert sum(each.stats.accepted_tokens for each in drafted) > 0


def test_a_checkpoint_without_enough_layers_is_refused(glm, tiny):
    assert "no multi-token prediction layers" in refusal(tiny, {"speculative_algorithm": "NEXTN"})
    assert "has 3 layers" in refusal(glm.folder, {"speculative_algorithm": "NEXTN", "speculative_num_steps": 4})


@pytest.mark.slow
def test_it_drafts_the_same_in_a_fleet_of_divided_workers(glm):
    jobs, settings = mixed_jobs(count=8, new_tokens=14), {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2}
    one_rank = replies_of(glm.folder, jobs, **settings)
    with Fleet(glm.folder, *ALL_REMOTE, "--tp-size", 2, *as_flags(settings)) as fleet:
        infos = served(fleet, jobs)
    assert_same_bits(infos, one_rank)
    assert [info["spec_accept_token_num"] for info in infos] == [each.stats.accepted_tokens for each in one_rank]
