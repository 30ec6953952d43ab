"""The fleet in the words of vLLM's configuration, which TRL reads from /server_info."""

from typing import Any

from server.service import Service


def vllm_config(service: Service) -> dict[str, Any]:
    return {
        "model_config": {
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": True,
        },
        "parallel_config": {"data_parallel_size": 1},  # whatever a trainer loads reaches every worker
        "lora_config": None,
        "weight_transfer_config": None,  # vLLM's engines meet through pickles
    }
