"""Tensors and models that are the same on every host, since records name them by digest and hold no weights.

Changing a number here makes every record and digest wrong. torch's random numbers differ between processors, and
transformers' defaults between its releases, so neither is used.
"""

import json
import random
from ast import literal_eval
from pprint import pformat

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, EOS, WIDTH, INNER, HEADS, KV_HEADS, HEAD_DIM = 259, 256, 48, 88, 6, 2, 16
SKELETON = ".skeleton"


def numbers(name, shape, seed=0):
    """Multiples of a power of two, which bfloat16 holds exactly. A norm's are near 1."""
    drawn = bytearray(random.Random(f"{seed} {name}").randbytes(torch.Size(shape).numel()))
    values = torch.frombuffer(drawn, dtype=torch.int8).view(shape)
    return 1 + values // 4 / 128 if "norm" in name else values / 512


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<a>", "<b>"])
    return tokenizer


def write_model(folder, family="Llama", layers=4, seed=0, **own):
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
        **own,
    }
    shapes = {"model.embed_tokens.weight": (VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB, WIDTH)
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _layer(family, config).items()}
    return write_tensors(folder, config, shapes, seed)


def write_tensors(folder, config, shapes, seed=0):
    folder.mkdir()
    tensors = {name: numbers(name, shape, seed).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": template}))
    return folder


def _layer(family, config):
    shapes = {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    shapes["self_attn.o_proj.weight"] = (WIDTH, HEADS * HEAD_DIM)
    for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        shapes[f"self_attn.{name}_proj.weight"] = (heads * HEAD_DIM, WIDTH)
        if family == "Qwen2":
            shapes[f"self_attn.{name}_proj.bias"] = (heads * HEAD_DIM,)
        if family.startswith("Qwen3") and name != "v":
            shapes[f"self_attn.{name}_norm.weight"] = (HEAD_DIM,)
    mlps, inner = ["mlp"], config.get("moe_intermediate_size", INNER)
    if experts := config.get("num_experts"):
        mlps, shapes["mlp.gate.weight"] = [f"mlp.experts.{index}" for index in range(experts)], (experts, WIDTH)
    for mlp in mlps:
        shapes |= {f"{mlp}.{name}_proj.weight": (inner, WIDTH) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj.weight"] = (WIDTH, inner)
    return shapes


def skeleton_of(path):
    """A file of tensors as a Python literal: all that it holds, but the numbers in its large or floating tensors."""

    def hollow(value):
        if isinstance(value, torch.Tensor):
            dtype, is_float = str(value.dtype).removeprefix("torch."), value.is_floating_point()
            if value.ndim == 0 or (not is_float and value.numel() <= 512):
                return {"tensor": dtype, "values": value.tolist()}
            return {"tensor": dtype, "shape": list(value.shape)}
        if isinstance(value, dict):
            return {key: hollow(each) for key, each in value.items()}
        return type(value)(map(hollow, value)) if isinstance(value, list | tuple) else value

    if path.suffix == ".pt":
        contents = torch.load(path, weights_only=True)
    else:
        with safe_open(path, "pt") as file:
            contents = {"metadata": file.metadata(), "tensors": {name: file.get_tensor(name) for name in file.keys()}}  # noqa: SIM118
    return pformat(hollow(contents), width=120, compact=True, sort_dicts=False) + "\n"


def flesh_out(skeleton, seed=0):
    """Writes the file that a skeleton describes, beside it."""

    def filled(value, name=""):
        if isinstance(value, dict) and "tensor" in value:
            dtype = getattr(torch, value["tensor"])
            if "values" in value:
                return torch.tensor(value["values"], dtype=dtype)
            drawn = numbers(name, value["shape"], seed)
            if not dtype.is_floating_point:  # token ids
                return (drawn * 512 + 128).to(dtype)
            return (drawn.abs() if name == "exp_avg_sq" else drawn).to(dtype)
        if isinstance(value, dict):
            return {key: filled(each, str(key)) for key, each in value.items()}
        return type(value)(filled(each, name) for each in value) if isinstance(value, list | tuple) else value

    contents, path = filled(literal_eval(skeleton.read_text())), skeleton.with_suffix("")
    if path.suffix == ".pt":
        torch.save(contents, path)
    else:
        save_file(contents["tensors"], path, contents["metadata"])
    skeleton.unlink()
