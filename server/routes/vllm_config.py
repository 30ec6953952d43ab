"""The fleet in the words of vLLM's configuration, which TRL reads from /server_info."""

from typing import Any

from server.service import Service


def vllm_config(service: Service) -> dict[str, Any]:
    lora = service.settings.lora
    limits = {"max_lora_rank": lora.max_lora_rank, "max_loras": lora.max_loras_per_batch}
    return {
        "model_config": {
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": True,
        },
        "parallel_config": {"data_parallel_size": 1},  # whatever a trainer loads reaches every worker
        # Only on request, even on a CPU: TRL then sends paths, which must lead to the same folders here.
        "lora_config": limits if lora.enable_lora or lora.lora_paths else None,
        "weight_transfer_config": None,  # vLLM's engines meet through pickles
    }
