"""Exact replies would hide a broken head, so its logits are compared with its definition."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import LaunchError
from engine.request import SamplingParams
from tests.checkpoints import edit_config, tiny_model
from tests.engines import generate, running
from tests.heads import ALL_HEADS, Eagle, Eagle3, MultiLayer, drafter_settings

STEPS = 3


def record_drafts(engine):
    """Gives a list that grows by (tokens, earlier drafts, logits) for each draft of a lone request."""
    device, sample, records, calls = engine.device, engine.device.sample, [], []

    def note(logits, batch, depth):
        if depth >= 0 and int(batch.output_count):
            index = int(batch.output_index[0])
            seen = batch.rows.tokens[int(batch.token_rows[index]), : int(batch.positions[index]) + 1].tolist()
            records.append((seen[: len(seen) - depth], seen[len(seen) - depth :], logits[0].clone()))

    def recording_sample(out, logits, batch, *details):
        depth = len(calls) % (STEPS + 1) - 1  # the target samples first in each step
        calls.append(depth)
        device.forward_stream.call(lambda: note(logits, batch, depth))
        sample(out, logits, batch, *details)

    device.sample = recording_sample
    return records


@pytest.mark.parametrize("kind", ALL_HEADS, ids=lambda kind: kind.__name__)
@pytest.mark.slow_except("^(Eagle|Eagle3|MultiLayer)$")
def test_a_heads_logits_match_its_definition(kind, target, tmp_path):
    head = kind(tmp_path)
    settings = {"device": "reference", "dtype": "float32", "chunked_prefill_size": 8, "page_size": 4}
    params = SamplingParams(max_new_tokens=10, logit_bias={5: 50, 6: 50}, seed=3)
    with running(target, **head.flags, **settings, speculative_num_steps=STEPS, disable_graph=True) as engine:
        generate(engine, [(list(range(20, 33)), SamplingParams(max_new_tokens=0))])  # the rest starts from its pages
        records = record_drafts(engine)
        (reply,) = generate(engine, [(list(range(20, 45)), params)])
    assert reply.stats.cached_tokens == 12
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert len(records) >= 3 * STEPS
    for tokens, drafts, logits in records:
        torch.testing.assert_close(logits, head.logits(target, tokens, drafts), atol=2e-4, rtol=0)


def refusal(target, settings):
    with pytest.raises(LaunchError) as error, running(target, **settings):
        pass
    return str(error.value)


@pytest.mark.parametrize("kind", [Eagle, Eagle3, MultiLayer], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize(
    ("change", "said"),
    [({"vocab_size": 300}, "259 tokens, the target's 300"), ({"hidden_size": 96}, "of 48, but the target's is 96")],
)
def test_a_head_for_another_target_is_refused(kind, change, said, tmp_path):
    other = tiny_model(tmp_path / "target", num_hidden_layers=7, **change)
    assert said in refusal(other, kind(tmp_path / "head").flags)


@pytest.mark.parametrize("kind", [Eagle3, MultiLayer], ids=lambda kind: kind.__name__)
@pytest.mark.slow
def test_every_missing_tensor_is_named(kind, target, tmp_path):
    head, path = kind(tmp_path), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for missing in tensors.keys() - {"t2d"}:
        save_file({name: tensor for name, tensor in tensors.items() if name != missing}, path)
        assert f"lacks the tensor {missing}" in refusal(target, head.flags)


def test_a_d2t_of_ids_instead_of_offsets_is_refused(target, tmp_path):
    head = Eagle3(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file({**tensors, "d2t": tensors["d2t"] + torch.arange(len(tensors["d2t"]))}, tmp_path / "model.safetensors")
    assert "d2t" in refusal(target, head.flags)


def test_taps_past_the_targets_layers_are_refused(target, tmp_path):
    head = Eagle3(tmp_path)
    edit_config(tmp_path, eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 15, 28]})
    assert "layers [1, 15, 28], but the target has 7" in refusal(target, head.flags)


def test_a_head_of_another_kind_or_a_later_format_is_refused(target, tmp_path):
    flags = MultiLayer(tmp_path).flags
    assert "--enable-multi-layer-eagle" in refusal(target, {**flags, "enable_multi_layer_eagle": False})
    assert "has 3 layers" in refusal(target, {**flags, "speculative_num_steps": 4})
    assert "STANDALONE" in refusal(target, {**flags, "speculative_draft_model_path": str(target)})
    edit_config(tmp_path, baton_head_version=2)
    assert "format version is 2" in refusal(target, flags)


def test_a_draft_model_with_another_vocabulary_is_refused(target, tmp_path):
    settings = drafter_settings("STANDALONE", tmp_path)
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<a>", "<z>"))
    assert "token 257 is '<z>', but the target's is '<a>'" in refusal(target, settings)
    tokenizer.unlink()
    assert "264 tokens, the target's 259" in refusal(target, settings)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"speculative_algorithm": "NGRAM", "speculative_eagle_topk": 4}, "--speculative-eagle-topk"),
        ({"speculative_algorithm": "EAGLE3"}, "needs a --speculative-draft-model-path"),
        ({"speculative_num_steps": 3}, "needs --speculative-algorithm"),
        ({"speculative_algorithm": "NGRAM", "speculative_num_steps": 3, "speculative_num_draft_tokens": 8}, "plus one"),
    ],
)
def test_settings_that_contradict_each_other(target, settings, said):
    assert said in refusal(target, settings)
