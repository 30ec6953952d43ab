"""One layer's latent attention and indexer on the cpu device, at the head shapes of published models.

python -m benchmarks.latent [--threads N]
"""

from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from benchmarks.kernels import milliseconds
from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from engine.device.buffers import INT, Batch, Latents, Rows, Spans
from engine.device.cpu import CpuDevice

RANK, ROPE, PLAIN, INDEX_HEADS, INDEX_DIM, TOP_K, PAGE_SIZE = 512, 64, 128, 64, 128, 2048, 16
# Heads, new tokens and the context: DeepSeek-V3 has 128 heads, and GLM-4.7-Flash 20.
LOADS = [(128, 1, 2048), (128, 1, 32768), (128, 32, 2048), (20, 1, 8192), (20, 64, 2048)]


def kernels(device: CpuDevice, heads: int, tokens: int, context: int) -> Iterator[tuple[str, int, Callable[[], None]]]:
    """Each one's name, its products, and what launches it."""
    rows = Rows(device.zeros, 1, context, PAGE_SIZE)
    batch, pages = Batch(device.zeros, rows, Spans(device.zeros, 1), tokens, 1), context // PAGE_SIZE
    rows.pages[0], batch.token_count[0] = torch.randperm(pages), tokens
    batch.positions[:] = torch.arange(context - tokens, context)
    kv, keys = (torch.randn(pages, PAGE_SIZE * width, dtype=device.dtype) for width in (RANK + ROPE, INDEX_DIM))
    queries, out = torch.randn(tokens, heads, RANK + ROPE), torch.empty(tokens, heads, RANK)
    dense, sparse = Latents(kv, 0.07), Latents(kv, 0.07, selection=device.zeros((tokens, TOP_K), INT))
    up, pair = device.pack(torch.randn(heads * RANK, PLAIN)), heads * (2 * RANK + ROPE)
    seen, absorb = int(batch.positions.sum()) + tokens, (out, queries[:, :, :PLAIN], up, batch.token_count)
    yield "absorb", tokens * heads * RANK * PLAIN, lambda: device.linear_by_head(*absorb)
    yield "dense", seen * pair, lambda: device.attend_latent(out, queries, dense, batch)
    if context > TOP_K:
        index = torch.randn(tokens, INDEX_HEADS, INDEX_DIM), torch.randn(tokens, INDEX_HEADS), keys, sparse, batch
        yield "select", seen * INDEX_HEADS * INDEX_DIM, lambda: device.select_positions(*index)
        yield "sparse", tokens * TOP_K * pair, lambda: device.attend_latent(out, queries, sparse, batch)


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.8, help="spent on each figure, which is the best")
    options = parser.parse_args()
    with closing(CpuDevice(options.threads)) as device:
        print(device.description)
        header("Heads", "Tokens", "Context", "Kernel", "ms", "GFLOP/s")
        for heads, tokens, context in LOADS:
            for name, products, launch in kernels(device, heads, tokens, context):
                best = min(milliseconds(device, launch, options.seconds))
                row(heads, tokens, context, name, f"{best:.2f}", f"{2e-6 * products / best:.1f}")


if __name__ == "__main__":
    main()
