"""What `--quantization` costs and saves: the KL divergence from bf16, and the peak memory while loading.

python -m benchmarks.quantization HuggingFaceTB/SmolLM2-135M-Instruct int4 fp8

To set llama.cpp beside it, save its logprobs, and this uses their tokens:

llama-perplexity -m Q4_0.gguf -f TEXT -c 512 --chunks 4 --kl-divergence-base Q4_0.logits
python -m benchmarks.quantization MODEL int4 --llama-logits Q4_0.logits
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.memory import resident_bytes
from benchmarks.servers import parser_for
from engine.layers.decoder import Decoder
from engine.request import SamplingParams
from engine.weights.files import model_folder
from tests.engines import generate, running

LENGTH = 512  # of a text; as in llama.cpp, its second half is scored


def read_llama_logits(path: Path) -> tuple[list[list[int]], Tensor]:
    """A row has a scale and an offset, and then 16 bits for each token."""
    length, vocab_size, chunks = np.fromfile(path, np.int32, 3, offset=8).tolist()
    texts = np.fromfile(path, np.int32, chunks * length, offset=20).reshape(chunks, length)
    rows = np.fromfile(path, np.uint16, offset=20 + texts.nbytes).reshape(-1, 4 + vocab_size + vocab_size % 2)
    scales, offsets = np.split(rows[:, :4].copy().view(np.float32), 2, axis=1)
    return texts.tolist(), torch.from_numpy(rows[:, 4 : 4 + vocab_size] * scales + offsets)


def _megabytes(at_peak: bool = False) -> float:
    return resident_bytes(os.getpid(), at_peak) / 1e6


def fresh_processes() -> ProcessPoolExecutor:
    """One for each call of `measure`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def measure(model: str, quantization: str | None, texts: list[list[int]]) -> tuple[np.ndarray, float, float]:
    """Logprobs, and by how many MB the process has grown once loaded and at most."""
    length, before, rows = len(texts[0]), _megabytes(), []
    sizes = {"max_running_requests": length, "chunked_prefill_size": length, "context_length": length + 1}
    with (
        patch.object(Decoder, "project", autospec=True, side_effect=Decoder.project) as project,
        running(model, quantization=quantization, disable_weight_sharing=True, **sizes) as engine,
    ):
        loaded, peak = _megabytes() - before, _megabytes(at_peak=True) - before
        for text in texts:  # each is one step, which leaves its logits in the executor's buffer
            (reply,) = generate(engine, [(text, SamplingParams(max_new_tokens=0, score_from=length // 2 + 1))])
            rows.append(project.call_args.args[1][: len(reply.scores)].log_softmax(-1))
            chosen = rows[-1][range(len(reply.scores)), [score.id for score in reply.scores]]
            torch.testing.assert_close(chosen, torch.tensor([each.logprob for each in reply.scores]), atol=1e-4, rtol=0)
    return torch.cat(rows).numpy(), loaded, peak


def closeness(full: Tensor, other: Tensor) -> str:
    divergence, agreement = (full.exp() * (full - other)).sum(-1), (full.argmax(-1) == other.argmax(-1)).float().mean()
    error = divergence.std() / len(divergence) ** 0.5
    return f"KL {divergence.mean():.4f} ± {error:.4f} over {len(full)} tokens, same likeliest token {agreement:.1%}"


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("model")
    parser.add_argument("formats", nargs="+", choices=["int8", "fp8", "int4"])
    parser.add_argument("--llama-logits", type=Path)
    options = parser.parse_args()
    if options.llama_logits:
        texts, theirs = read_llama_logits(options.llama_logits)
    else:
        tokenizer = Tokenizer.from_file(str(model_folder(options.model) / "tokenizer.json"))
        names = "types", "execmodel", "formatstrings", "debugger"
        texts, theirs = [tokenizer.encode(topics[name]).ids[:LENGTH] for name in names], None
    with fresh_processes() as pool:
        logprobs, whole, peak = pool.submit(measure, options.model, None, texts).result()
        full = torch.from_numpy(logprobs)
        print(f"bf16: {whole:.0f} MB loaded, {peak:.0f} MB at most", flush=True)
        if theirs is not None:
            print(f"llama.cpp: {closeness(full, theirs)}", flush=True)
        for each in options.formats:
            logprobs, loaded, peak = pool.submit(measure, options.model, each, texts).result()
            memory = f"{loaded / whole:.3f} of bf16's memory, and {peak / whole:.3f} at most"
            print(f"{each}: {closeness(full, torch.from_numpy(logprobs))}; {memory}", flush=True)


if __name__ == "__main__":
    main()
