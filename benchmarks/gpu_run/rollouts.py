"""A quantized hybrid as a trainer uses it, over HTTP and then through the library, which must give the same bits."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save, save_file

from baton import LLM
from benchmarks.gpu_run.models import model
from benchmarks.gpu_run.server import PatientFleet
from benchmarks.gpu_run.stage import Stage
from benchmarks.gpu_run.trainer import broadcast, choose_backend
from tests.adapters import plain_adapter
from tests.served import as_flags

Sampled = list[tuple[int, float]]  # tokens and their logprobs
_ADAPTER = "adapter"


def run(stage: Stage) -> None:
    folder, (page_size, length, new_tokens) = (
        model(stage, "FP8 hybrid"),
        (4, 5, 2) if stage.rehearses else (16, 999, 40),
    )
    prompt, adapter = [index * index % 251 for index in range(length)], plain_adapter(folder, stage.work / _ADAPTER)
    settings = {"device": "cuda", "quantization": "int4", "page_size": page_size, "max_total_tokens": 32 * length}
    settings |= {"prefill_workers": 0, "enable_lora": True, "enable_memory_saver": True}
    # Every matrix is packed again by an update, whichever tensors it brings.
    launched = _unquantized(folder)
    tensors = {name: 1.125 * tensor for name, tensor in launched.items()}
    trace, backend = stage.work / "trace.json", choose_backend(stage)

    with PatientFleet(folder, *as_flags(settings | {"kv_host_cache_size": 1, "profile": trace})) as fleet:

        def served(**fields: Any) -> Sampled:
            sampling = {"max_new_tokens": new_tokens, "sampling_seed": 1, "temperature": 1, "ignore_eos": True}
            reply = fleet.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True, **fields)
            return [(token, logprob) for logprob, token, _ in reply["meta_info"]["output_token_logprobs"]]

        def call(route: str, **options: Any) -> None:
            response = fleet.http.post(fleet.url + route, **options)
            assert response.is_success, response.text

        def broadcast_and_serve(weights: dict[str, torch.Tensor], load_format: str | None) -> Sampled:
            save_file(weights, path := stage.work / "broadcast.safetensors")
            broadcast(fleet.url, path, backend, load_format)
            return served()

        base = served()
        with stage.check("HTTP: an adapter is loaded into a running server"):
            call("/load_lora_adapter", json={"lora_name": _ADAPTER, "lora_path": str(adapter)})
            adapted = served(lora_path=_ADAPTER)
            assert adapted != base == served()
        with stage.check("HTTP: after a release, the weights and the adapter come back, and pages from host memory"):
            fleet.wait_until(lambda: fleet.metric("baton_kv_host_written_bytes_total"))
            call("/release_memory_occupation")
            call("/resume_memory_occupation")
            assert (served(), served(lora_path=_ADAPTER)) == (base, adapted)
            fleet.wait_until(lambda: fleet.metric("baton_kv_host_restored_tokens_total"))
        with stage.check("HTTP: weights are updated"):
            call("/update_weights_from_tensor", content=save(tensors))
            call("/end_weight_update")
            updated = served()
            assert updated != base
        with stage.check(f"{backend}: a trainer broadcasts the launch's weights back, in buckets"):
            assert updated != broadcast_and_serve(launched, None) == base
        with stage.check(f"{backend}: a trainer broadcasts the update again, in flattened buckets"):
            assert served() != broadcast_and_serve(tensors, "flattened_bucket") == updated
    with stage.check("the trace has the device's times"):
        assert _forward_passes(trace) >= new_tokens

    with stage.check("LLM repeats it, with tensors from the GPU"), LLM(folder, use_tqdm=False, **settings) as llm:

        def generated(**fields: Any) -> Sampled:
            reply = llm.generate(prompt, max_tokens=new_tokens, seed=1, temperature=1, ignore_eos=True, **fields)
            return list(zip(reply.token_ids, reply.logprobs, strict=True))

        llm.load_lora_adapter(_ADAPTER, adapter)
        assert (generated(), generated(model=_ADAPTER)) == (base, adapted)
        llm.release_memory_occupation()
        place = torch.device("cpu" if stage.rehearses else "cuda")
        llm.update_weights({name: tensor.to(place) for name, tensor in tensors.items()})
        llm.resume_memory_occupation()
        assert generated() == updated


def _unquantized(folder: Path) -> dict[str, torch.Tensor]:
    """From norms to the embedding. A trainer cannot send codes or their scales."""
    stored = load_file(folder / "model.safetensors")
    return {name: each for name, each in stored.items() if each.dtype == torch.bfloat16 and "scale" not in name}


def _forward_passes(trace: Path) -> int:
    return sum(event.get("name") == "forward pass" and event["dur"] > 0 for event in json.loads(trace.read_text()))
