"""How far logprobs with an adapter are from PEFT's in float32, on a page of Python's reference manual.

python -m benchmarks.lora_accuracy [--tokens 500]
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from engine.weights.files import model_folder
from tests.adapters import our_logprobs, peft_logprobs, write_adapter


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=500)
    options = parser.parse_args()
    model = model_folder(options.model_path)
    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode(topics["execmodel"]).ids[: options.tokens + 1]
    with tempfile.TemporaryDirectory() as work:
        adapter = write_adapter(model, Path(work), size=0.01, r=16, lora_alpha=32)
        truth, theirs = (peft_logprobs(model, adapter, prompt, dtype) for dtype in (torch.float32, torch.bfloat16))
        ours, base = our_logprobs(model, adapter, prompt)
    header("Logprobs of", "Mean distance", "Largest")
    for name, each in {"Baton": ours, "PEFT in bfloat16": theirs, "Baton without the adapter": base}.items():
        row(name, f"{(each - truth).abs().mean():.4f}", f"{(each - truth).abs().max():.3f}")


if __name__ == "__main__":
    main()
