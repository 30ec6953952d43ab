"""NEXTN drafts with the layers that a checkpoint has after its own. transformers' GLM layer defines their blocks."""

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
    return SimpleNamespace(folder=folder, model=deeper.model, tensors=tensors)


@torch.no_grad()
def defined_logits(glm, tokens, drafts):
    def weight(index, name):
        return glm.tensors[f"model.layers.{index}.{name}.weight"].float()

    def norm(index, name, x):
        return torch.nn.functional.rms_norm(x, (WIDTH,), weight(index, name), glm.model.config.rms_norm_eps)

    embedded, length = glm.model.embed_tokens(torch.tensor([tokens + drafts])), len(tokens) - 1
    common = {"position_embeddings": glm.model.rotary_emb(embedded, torch.arange(length)[None]), "attention_mask": None}
    hidden = embedded[:, :length]
    for layer in glm.model.layers[:DEPTH]:
        hidden = layer(hidden, **common)
    hidden = glm.model.norm(hidden)
    for ahead, index in enumerate(range(DEPTH, DEPTH + len(drafts) + 1), start=1):
        pair = norm(index, "enorm", embedded[:, ahead : ahead + length]), norm(index, "hnorm", hidden)
        hidden = glm.model.layers[index](torch.cat(pair, -1) @ weight(index, "eh_proj").T, **common)
    return weight(index, "shared_head.head") @ norm(index, "shared_head.norm", hidden[0, -1])


def test_its_logits_match_the_definition(glm):
    settings = {"device": "reference", "dtype": "float32", "chunked_prefill_size": 8, "disable_graph": True}
    with running(glm.folder, speculative_algorithm="NEXTN", speculative_num_steps=STEPS, **settings) as engine:
        records = record_drafts(engine)
        generate(engine, [(list(range(20, 38)), SamplingParams(max_new_tokens=8, logit_bias={5: 50, 6: 50}, seed=3))])
    assert len(records) >= 2 * STEPS
    for tokens, drafts, logits in records:
        torch.testing.assert_close(logits, defined_logits(glm, tokens, drafts), atol=2e-4, rtol=0)


def test_it_changes_no_reply(glm):
    jobs = mixed_jobs(count=8, new_tokens=14)
    drafted = replies_of(glm.folder, jobs, speculative_algorithm="MTP", speculative_num_steps=2)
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
