"""Where the cuda device's tests run: on the GPU if there is one, and otherwise under Triton's interpreter."""

import os
import sys

import torch

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
THOROUGH = ON_GPU or bool(os.environ.get("BATON_TEST_CUDA_THOROUGHLY"))  # minutes, under the interpreter
DTYPES = ["bfloat16", "float16", "float32"]

if not ON_GPU and "TRITON_INTERPRET" not in os.environ:
    assert "triton" not in sys.modules, "triton reads TRITON_INTERPRET on import, so this module must come first"
    os.environ["TRITON_INTERPRET"] = "1"
