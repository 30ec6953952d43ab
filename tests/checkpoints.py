"""Tiny random checkpoints, written by transformers."""

import json
from copy import deepcopy

import torch
import transformers

from benchmarks.random_model import slowed
from benchmarks.tiny_families import FAMILIES, SHAPE
from tests.compat.seeded import byte_tokenizer

VOCAB, EOS = SHAPE["vocab_size"], SHAPE["eos_token_id"]


def tiny_model(folder, family="Llama", seed=0, shard_size="1GB", **config):
    """Weights are bf16 values, large enough for every part of the model to matter. Gives the folder."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    kind = getattr(transformers, f"{family}ForCausalLM")
    return save_random(kind(kind.config_class(**deepcopy(SHAPE | config))), folder, shard_size)


def tiny_family(folder, name, **changes):
    config = FAMILIES[name] | changes
    return tiny_model(folder, config.pop("architectures")[0].removesuffix("ForCausalLM"), **config)


def save_random(model, folder, shard_size="1GB"):
    for name, parameter in model.named_parameters():
        parameter.data = random_weight(name, *parameter.shape)
    for name in sorted(model.state_dict().keys() & dict(model.named_buffers()).keys()):
        model.get_buffer(name).data = random_weight(name, *model.get_buffer(name).shape)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return write_tokenizer(folder)


def write_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": template}))
    return folder


def random_weight(name, *shape):
    if len(shape) > 1:
        return (torch.randn(shape) * 1.3 * shape[-1] ** -0.5).bfloat16()
    return slowed(name, torch.randn(shape) * 0.2 + ("norm" in name or "scal" in name)).bfloat16()


def edit_config(folder, **changes):
    """A value of ... removes the key."""
    config = {**json.loads((folder / "config.json").read_text()), **changes}
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder
