"""LoRA adapters for the tiny checkpoints, with both factors random."""

import json
import warnings
from math import isqrt

import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from engine.families.config import load_config
from engine.lora.peft import convert
from engine.request import SamplingParams
from tests.compat.seeded import numbers
from tests.engines import generate, running


def write_adapter(model, folder, seed=0, dtype=torch.float32, size=0.1, **options):
    """PEFT writes it. `options` are those of its LoraConfig. Gives the folder."""
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                spread = size if "_B" in name else 0.5 if "embedding" in name else parameter.shape[-1] ** -0.5
                parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * spread)
        adapted.to(dtype).save_pretrained(folder)
    return folder


def plain_adapter(model, folder, seed=0, rank=4, targets=None, size=0.2):
    """Without PEFT, and the same on every host. It changes the modules that end in `targets`, or all in the layers."""
    spec, tensors = load_config(model), {}
    for name, shape in (spec.shapes | dict(spec.head.tensors)).items():
        module = name.removesuffix(".weight")
        if len(shape) == 2 and (module.endswith(tuple(targets)) if targets else ".layers." in module):
            is_table = "embed_tokens" in module
            outputs, inputs = shape[::-1] if is_table else shape
            a, b = (
                numbers(f"{half} {module}", each, seed) * 8
                for half, each in enumerate([(rank, inputs), (outputs, rank)])
            )
            key = f"base_model.model.{module}.lora_" + ("embedding_{}" if is_table else "{}.weight")
            tensors |= {key.format("A"): a if is_table else a / isqrt(inputs), key.format("B"): b * size / isqrt(rank)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))
    return folder


def peft_logprobs(model, adapter, prompt, dtype):
    import peft
    from transformers import AutoModelForCausalLM

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    base, ids = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **plain), torch.tensor([prompt])
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        logits = peft.PeftModel.from_pretrained(base, adapter)(ids, use_cache=False).logits
    return logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None]).flatten()


def our_logprobs(model, adapter, prompt, **settings):
    """With the adapter, and in the same batch without."""
    with running(model, **settings) as engine:
        jobs = [(prompt, SamplingParams(0, score_from=1, adapter=id)) for id in (opened(engine, adapter), "")]
        return [torch.tensor([score.logprob for score in reply.scores]) for reply in generate(engine, jobs)]


def with_adapters(jobs, ids):
    """The jobs take the adapters in turn. "" is the base model."""
    return [(prompt, replace(params, adapter=ids[at % len(ids)])) for at, (prompt, params) in enumerate(jobs)]


def opened(engine, folder):
    """Gives the id by which the engine's requests name the adapter."""
    staged = folder / "staged.safetensors"
    id = convert(folder, staged)
    try:
        assert engine.adapters.open(staged) == id
    finally:
        staged.unlink()
    return id
