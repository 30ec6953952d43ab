"""A 4-bit checkpoint's memory against bf16's, once loaded and while loading.

python -m benchmarks.checkpoint_memory HuggingFaceTB/SmolLM2-1.7B-Instruct [--group 128]

It writes the model in each layout with random codes. As in published checkpoints, the embedding stays in bf16.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file

from benchmarks.quantization import fresh_processes, measure
from benchmarks.servers import parser_for
from engine.weights.files import model_folder, weight_files
from tests import quantized
from tests.checkpoints import edit_config

Layout = tuple[dict[str, Any], Callable[..., Any]]  # a quantization_config, and what makes a matrix


def layouts(group: int) -> dict[str, Layout]:
    packed = quantized.compressed("pack-quantized", 4, "int", "group", group_size=group)
    return {
        "awq": (quantized.LAYOUTS["awq"][1] | {"group_size": group}, partial(quantized.awq, group=group)),
        "gptq": (
            quantized.LAYOUTS["gptq"][1] | {"group_size": group},
            partial(quantized.gptq, bits=4, group=group, symmetric=True),
        ),
        "w4a16": (packed, partial(quantized.compressed_packed, symmetric=True, group=group)),
        "nvfp4": (quantized.LAYOUTS["nvfp4"][1], quantized.nvfp4),
        "mxfp4": (quantized.LAYOUTS["mxfp4"][1], quantized.mxfp4),
    }


def write(source: Path, folder: Path, layout: Layout) -> None:
    config, make = layout
    parts_for = cache(lambda shape: make(shape)[0])
    stored: dict[str, Any] = {}
    for path in weight_files(source):
        for name, tensor in load_file(path).items():
            parts = parts_for(tuple(tensor.shape)) if name.endswith("_proj.weight") else {"weight": tensor}
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    quantized.save_tensors(folder, stored)
    copy(source / "config.json", folder)
    edit_config(folder, quantization_config=config | {"ignore": ["lm_head"]})


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("model")
    parser.add_argument("--group", type=int, default=128, help="inputs for each scale, where the layout has a choice")
    options = parser.parse_args()
    texts = [[1, 2, 3, 4]]
    with fresh_processes() as pool:
        _, whole, _ = pool.submit(measure, options.model, None, texts).result()
        for name, layout in layouts(options.group).items():
            with TemporaryDirectory() as folder:
                write(model_folder(options.model), Path(folder), layout)
                _, loaded, peak = pool.submit(measure, folder, None, texts).result()
            print(f"{name}: {loaded / whole:.3f} of bf16's {whole:.0f} MB, and {peak / whole:.3f} at most", flush=True)


if __name__ == "__main__":
    main()
