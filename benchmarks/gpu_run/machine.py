"""Prints, as JSON, what the stages will run on."""

import json
import os
import platform
import sys

import torch
import triton


def describe() -> dict[str, object]:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    if os.environ.get("TRITON_INTERPRET") == "1":
        return {"gpu": "Triton's interpreter", **versions}
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU. --rehearse runs the stages without one.")
    card = torch.cuda.get_device_properties(0)
    return {"gpu": card.name, "gpus": torch.cuda.device_count(), "memory": card.total_memory, **versions}


if __name__ == "__main__":
    print(json.dumps(describe()))
