"""The modules that are trained compute what the engine computes from their saved weights."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.train import trainer as trainer_module
from baton.train.batches import batches, pack
from baton.train.corpus import Sample
from baton.train.generate import Deadline, Task, generate
from baton.train.recorder import Recorder
from baton.train.students import Eagle3Student, MultiLayerStudent
from baton.train.teacher import Distillation, Teacher, choose_vocabulary
from baton.train.trainer import Trainer
from engine.assemble import assemble
from engine.families.config import load_config
from engine.request import SamplingParams
from engine.settings import Settings
from engine.spec.chain import ChainDrafter, Stage
from engine.weights.checkpoint import Checkpoint
from tests import engines
from tests.checkpoints import SHAPE, VOCAB, tiny_family, tiny_model

WIDTH = SHAPE["hidden_size"]
KINDS = [Eagle3Student, MultiLayerStudent]
PROMPTS = [[(7 * index + 11 * position) % 256 for position in range(5 + 3 * index)] for index in range(7)]


def recorded(model, kind, prompts=PROMPTS):
    """Three rows and small chunks, so that rows are reused and prompts are split."""
    recorder = Recorder(kind.recorded_layers(load_config(model)))
    settings = Settings.of(
        model_path=str(model),
        max_running_requests=3,
        chunked_prefill_size=8,
        disable_overlap_schedule=True,
        disable_radix_cache=True,
    )
    engine = assemble(settings, source=recorder)
    tasks = (Task(prompt, SamplingParams(max_new_tokens=12 + len(prompt) % 5, temperature=0)) for prompt in prompts)
    try:
        replies = list(generate(engine, tasks, Deadline(lambda: 0, math.inf), lambda: None, recorder))
    finally:
        engine.device.close()
    return [
        Sample(torch.tensor(each.task.prompt + each.tokens), len(each.task.prompt), each.states) for each in replies
    ]


@pytest.mark.parametrize("name", ["granite moe", "gemma2"])
def test_the_teacher_has_the_targets_logit_scale_cap_and_norm(name, tmp_path):
    oracle = AutoModelForCausalLM.from_pretrained(tiny_family(tmp_path, name), dtype=torch.float32)
    residuals = []
    oracle.model.norm.register_forward_pre_hook(lambda module, inputs: residuals.append(inputs[0][0]))
    wanted = (oracle(torch.tensor(PROMPTS[-1:])).logits[0] / 0.7).softmax(-1)
    teacher = Teacher(Checkpoint(tmp_path), load_config(tmp_path), torch.arange(VOCAB), torch.float32)
    torch.testing.assert_close(teacher.probabilities(residuals[0]), wanted, atol=1e-5, rtol=0)


def test_recorded_states_are_those_of_transformers(target):
    oracle = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    oracle.model.norm = torch.nn.Identity()
    samples = recorded(target, Eagle3Student)
    assert len(samples) == len(PROMPTS)
    for sample in samples:
        hidden = oracle(sample.tokens[None, :-1], output_hidden_states=True).hidden_states
        wanted = torch.cat([hidden[layer][0] for layer in Eagle3Student.recorded_layers(load_config(target))], dim=1)
        assert (sample.states.float() - wanted).norm(dim=1).max() < 0.08 * wanted.norm(dim=1).min()


def engine_draft_logits(model, head, kind, prompt, monkeypatch, forced):
    """The logits of each draft step after `prompt`, with the drafts replaced by `forced`."""
    seen, buffers, run = [], [], ChainDrafter._run

    def watched(drafter, futures, stage, index, drafts):
        def logits():
            out = stage.logits()
            buffers.append(out)

            def keep_and_force():
                seen.append(out[0].clone())
                out[0, forced[index]] = 1e4

            drafter._space.device.forward_stream.call(keep_and_force)
            return out

        run(drafter, futures, Stage(stage.forward, logits), index, drafts)
        drafter._space.device.forward_stream.call(lambda: buffers[-1][0].copy_(seen[-1]))

    monkeypatch.setattr(ChainDrafter, "_run", watched)
    engines.replies_of(
        model,
        [(prompt, SamplingParams(max_new_tokens=1, temperature=0))],
        disable_graph=True,
        speculative_algorithm="EAGLE" if kind is MultiLayerStudent else "EAGLE3",
        enable_multi_layer_eagle=kind is MultiLayerStudent,
        speculative_draft_model_path=str(head),
        speculative_num_steps=kind.draft_steps,
    )
    monkeypatch.undo()
    return seen


@pytest.mark.parametrize("products", [torch.bfloat16, torch.float32], ids=str)  # a processor picks only one
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Qwen3", {"num_hidden_layers": 6}),
        ("Mistral", {"sliding_window": 8}),
        ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
@pytest.mark.slow_except("Llama.*bfloat16")
def test_the_engine_drafts_with_the_logits_that_were_trained(products, kind, family, config, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "product_dtype", lambda: products)
    model = tiny_model(tmp_path / "model", family, **config)
    samples = recorded(model, kind)
    trainer = Trainer(kind, model, samples, 200, tmp_path / "none")
    for batch, _ in zip(trainer.batches(), range(8), strict=False):  # moves the norms off 1
        trainer.step(batch, 0)
    trainer.publish(tmp_path)

    batch, steps = pack(samples[:3], WIDTH), []
    trainer.student.survivors = (1, 1, 1)

    def judge(hidden, rows):
        steps.append(dict(zip(rows.tolist(), hidden @ trainer.teacher.output_layer.float().T, strict=True)))
        return torch.ones(len(rows))

    with torch.autocast("cpu", enabled=trainer.teacher.dtype == torch.bfloat16), torch.no_grad():
        trainer.student(batch, judge)

    # A chain that starts a few tokens into the last sample's reply.
    row = int((batch.sample[batch.scored] == 2).nonzero()[3])
    position, tokens = int(batch.positions[batch.scored[row]]), samples[2].tokens.tolist()
    drafted = engine_draft_logits(model, tmp_path, kind, tokens[:position], monkeypatch, tokens[position + 1 :])
    assert len(drafted) == len(steps) == kind.draft_steps
    for depth, logits in enumerate(drafted):
        wanted = steps[depth][row + depth].float()
        assert logits.isfinite().sum() == 200
        assert (logits[trainer.teacher.vocabulary] - wanted).norm() < 0.04 * wanted.norm(), depth


def test_the_gradient_is_that_of_cross_entropy_with_the_target(target, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "product_dtype", lambda: torch.float32)
    samples = recorded(target, Eagle3Student)
    teacher, batch = Trainer(Eagle3Student, target, samples, VOCAB, tmp_path / "none").teacher, pack(samples, WIDTH)
    wanted = teacher.probabilities(batch.final)
    assert (wanted.argmax(dim=1) == batch.following).float().mean() > 0.9  # the replies are greedy
    hidden = torch.randn(len(wanted), WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (plain,) = torch.autograd.grad(torch.nn.functional.cross_entropy(hidden @ teacher.output_layer.T, wanted), hidden)
    loss = Distillation(teacher, batch)
    loss.judge(hidden, torch.arange(len(wanted)))
    loss.backward()
    torch.testing.assert_close(hidden.grad, plain)


@pytest.mark.parametrize("kind", KINDS)
def test_the_published_layout(kind, target, tmp_path):
    Trainer(kind, target, recorded(target, kind), 100, tmp_path / "none").publish(tmp_path)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    block = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    block += ["input_layernorm", "post_attention_layernorm"]
    assert (config["baton_head_version"], config["draft_vocab_size"], config["vocab_size"]) == (1, 100, VOCAB)
    if kind is Eagle3Student:
        weights = ["fc", "norm", "lm_head", "midlayer.hidden_norm", *(f"midlayer.{name}" for name in block)]
        assert config["architectures"] == ["LlamaForCausalLMEagle3"]
        assert torch.equal(tensors.pop("t2d").nonzero()[:, 0], tensors["d2t"] + torch.arange(100))
    else:
        block += ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
        weights = [f"model.layers.{layer}.{name}" for layer in (4, 5, 6) for name in block]
        weights.append("model.layers.4.shared_head.head")
        assert config["num_nextn_predict_layers"] == 3
    assert set(tensors) == {"d2t", *(f"{name}.weight" for name in weights)}


def test_the_vocabulary_has_the_commonest_tokens_of_replies_and_not_of_prompts():
    sample = Sample(torch.tensor([9, 9, 9, 9, 7, 5, 7, 8, 5]), 4, torch.zeros(8, 1))
    assert choose_vocabulary([sample], 10, 2).tolist() == [5, 7]
    assert choose_vocabulary([sample], 10, 4).tolist() == [0, 5, 7, 8]
    assert len(choose_vocabulary([sample], 10, None)) == 10


def test_batches_are_full_and_keep_tokens_beside_their_states():
    samples = []
    for index in range(9):
        tokens = 100 * index + torch.arange(8 + index)
        samples.append(Sample(tokens, 3, tokens[:-1, None].float()))
    for batch, _ in zip(batches(samples, 20, 1, seed=0), range(30), strict=False):
        assert len(batch.tokens) == sum(batch.lengths) == 20
        assert torch.equal(batch.positions, batch.tokens % 100)
        assert torch.equal(batch.previous[:, 0].long(), batch.tokens - 1)
        assert torch.equal(batch.tokens[batch.scored], batch.tokens[batch.positions >= 3])
        assert torch.equal(batch.final[:, 0].long(), batch.tokens[batch.scored])
        assert torch.equal(batch.following, batch.tokens[batch.scored] + 1)
