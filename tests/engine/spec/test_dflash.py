"""DFlash against its definition. The tests that every drafter passes cover its replies."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from engine.request import SamplingParams
from tests.checkpoints import edit_config, tiny_family
from tests.engine.device.cuda.target import ON_GPU  # noqa: F401  # without one, it turns on the interpreter
from tests.engine.spec.test_heads import refusal
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Fleet
from tests.heads import TARGET_LAYERS, DFlash, SpeculatorsDFlash, WindowedDFlash
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, served


@pytest.fixture(scope="module")
def model(target):
    return AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)


def states_of(model, tokens):
    return [each[0] for each in model(torch.tensor([tokens]), output_hidden_states=True).hidden_states]


def record_blocks(engine, steps):
    """Gives a list that grows by (tokens, the logits of all drafts) for each block."""
    device, sample, records = engine.device, engine.device.sample, []

    def note(logits, batch):
        for first in range(0, int(batch.output_count), steps):
            index = int(batch.output_index[first])
            seen = batch.rows.tokens[int(batch.token_rows[index]), : int(batch.positions[index]) + 1].tolist()
            records.append((seen, logits[first : first + steps].clone()))

    def recording_sample(out, logits, batch, *details):
        if not details:  # only the target's come with them
            device.forward_stream.call(lambda: note(logits, batch))
        sample(out, logits, batch, *details)

    device.sample = recording_sample
    return records


@pytest.mark.parametrize(
    ("kind", "steps", "device"),
    [
        (DFlash, 5, "reference"),
        (DFlash, 2, "reference"),
        (WindowedDFlash, 5, "reference"),
        (SpeculatorsDFlash, 6, "reference"),
        (WindowedDFlash, 5, "cpu"),
        (WindowedDFlash, 5, "cuda"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
@pytest.mark.slow_except("Speculators|cpu")
def test_its_logits_match_the_definition(kind, steps, device, target, model, tmp_path):
    head, dtype = kind(tmp_path), "bfloat16" if device == "cpu" else "float32"
    settings = {"device": device, "dtype": dtype, "chunked_prefill_size": 16, "page_size": 4, "disable_graph": True}
    params = SamplingParams(max_new_tokens=8, logit_bias={5: 50, 6: 50}, seed=3)
    with running(target, **head.flags, **settings, speculative_num_steps=steps) as engine:
        generate(engine, [(list(range(20, 33)), SamplingParams(max_new_tokens=0))])  # the first starts from its pages
        records = record_blocks(engine, steps)
        replies = generate(engine, [(list(range(20, 45)), params), (list(range(90, 97)), params)])
    assert replies[0].stats.cached_tokens == 12
    assert 0 < sum(each.stats.accepted_tokens for each in replies) < sum(each.stats.drafted_tokens for each in replies)
    assert {tokens[0] for tokens, _ in records} == {20, 90}
    ours, blocks = torch.cat([logits for _, logits in records]), [tokens for tokens, _ in records]
    defined = torch.cat([head.block_logits(model, states_of(model, tokens), tokens, steps) for tokens in blocks])
    if device != "cpu":
        torch.testing.assert_close(ours, defined, atol=2e-4, rtol=0)
        return
    # Its factors are bfloat16, so it must be as near as the definition is in bfloat16.
    linear, narrow = head.linear, AutoModelForCausalLM.from_pretrained(target, dtype=torch.bfloat16)
    head.linear = lambda name, x: linear(name, x).float()  # for the complex numbers of its rotation
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        rounded = [head.block_logits(narrow, states_of(narrow, tokens), tokens, steps) for tokens in blocks]
    our_error, their_error = ((each - defined).norm() for each in (ours, torch.cat(rounded)))
    print(f"{our_error / their_error:.2f} of bfloat16's error")
    assert our_error <= their_error


@pytest.mark.slow
def test_a_head_that_is_fitted_to_a_reply_gets_whole_blocks_accepted(target, model, tmp_path):
    head, prompt, steps = DFlash(tmp_path), list(range(20, 40)), DFlash.size - 1
    jobs = [(prompt, SamplingParams(max_new_tokens=1 + 4 * DFlash.size, temperature=0))]
    (before,) = replies_of(target, jobs, **head.flags, speculative_num_steps=steps)
    tokens = prompt + before.ids
    states, ends = states_of(model, tokens), range(len(prompt) + 1, len(tokens), DFlash.size)
    optimizer = torch.optim.Adam([each.requires_grad_() for each in head.weights.values()], lr=1e-2)
    for _ in range(60):
        logits = torch.cat([head.block_logits(model, states, tokens[:end], steps) for end in ends])
        wanted = torch.tensor([token for end in ends for token in tokens[end : end + steps]])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, wanted).backward()
        optimizer.step()
    save_file({name: each.detach() for name, each in head.weights.items()}, tmp_path / "model.safetensors")
    (after,) = replies_of(target, jobs, **head.flags, speculative_num_steps=steps)
    assert after == before == replies_of(target, jobs)[0]
    assert before.stats.accepted_tokens < steps
    assert (after.stats.verify_steps, after.stats.accepted_tokens) == (4, 4 * steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {}),
        ("qwen3.5 moe", {"layer_types": ["linear_attention", "full_attention"] * 3 + ["linear_attention"]}),
    ],
    ids=["scaled embeddings and windows", "recurrent layers and experts"],
)
def test_it_drafts_for_other_kinds_of_target(family, changes, tmp_path):
    target = tiny_family(tmp_path / "target", family, num_hidden_layers=TARGET_LAYERS, **changes)
    model, head = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32), DFlash(tmp_path / "head")
    settings, jobs = head.flags | {"speculative_num_steps": 4}, mixed_jobs(count=6, new_tokens=30)
    with running(target, **settings, device="reference", dtype="float32", disable_graph=True) as engine:
        records = record_blocks(engine, 4)
        generate(engine, [(list(range(20, 45)), SamplingParams(max_new_tokens=4))])
    assert records
    for tokens, logits in records:
        defined = head.block_logits(model, states_of(model, tokens), tokens, 4)
        torch.testing.assert_close(logits, defined, atol=2e-4, rtol=0)
    replies = replies_of(target, jobs, **settings, chunked_prefill_size=7, page_size=4)
    assert replies == replies_of(target, jobs) and sum(each.stats.accepted_tokens for each in replies) > 0


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [("--tp-size", 2), ("--dp-size", 2, "--enable-dp-attention")], ids=str)
def test_it_drafts_the_same_in_a_fleet_of_divided_workers(target, tmp_path, ranks):
    jobs, settings = mixed_jobs(count=6, new_tokens=14), WindowedDFlash(tmp_path).flags | {"speculative_num_steps": 5}
    one_rank = replies_of(target, jobs, **settings)
    with Fleet(target, *ALL_REMOTE, *ranks, *as_flags(settings)) as fleet:
        infos = served(fleet, jobs)
    assert_same_bits(infos, one_rank)
    accepted = [each.stats.accepted_tokens for each in one_rank]
    assert [info["spec_accept_token_num"] for info in infos] == accepted and sum(accepted) > 0


def test_a_block_longer_than_a_step_changes_no_reply(target, tmp_path):
    jobs, settings = mixed_jobs(count=4, new_tokens=12), {"speculative_num_steps": 5, "chunked_prefill_size": 3}
    replies = replies_of(target, jobs, **DFlash(tmp_path).flags, **settings)
    assert replies == replies_of(target, jobs) and sum(each.stats.accepted_tokens for each in replies) > 0


@pytest.mark.parametrize(
    ("config", "flags", "said"),
    [
        ({}, {"speculative_num_steps": 6}, "block holds 5 drafts"),
        ({}, {"speculative_algorithm": "EAGLE3"}, "use --speculative-algorithm DFLASH"),
        ({"num_target_layers": 36}, {}, "a target of 36 layers, but this one has 7"),
        ({"num_hidden_layers": 3}, {}, "num_hidden_layers = 3, but tensors for 2"),
        ({"block_size": 1}, {}, "block_size to be 2 or more"),
        ({"dflash_config": {}}, {}, "needs mask_token_id"),
        ({"dflash_config": {"mask_token_id": 259}}, {}, "mask_token_id to be below 259"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 3, 7]}}, {}, "layers [1, 3, 7]"),
        ({"dflash_config": {"mask_token_id": 1, "conv_kernel_size": 2}}, {}, "conv_kernel_size = 2"),
        ({"is_neox_style": False}, {}, "is_neox_style = false"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(config, flags, said, target, tmp_path):
    head = DFlash(tmp_path)
    edit_config(tmp_path, **config)
    assert said in refusal(target, head.flags | flags)
