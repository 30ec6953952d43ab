"""One model on one rank and on several: the same bits, the speed of one stream, and the cost of an idle fleet.

python -m benchmarks.ranks --model-path HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import asyncio

from benchmarks.footprint import IDLE_SECONDS
from benchmarks.servers import baton, cores_in_use, parser_for, serving, stream_all

LAYOUTS = ["", "--dp-size 2", "--dp-size 2 --enable-dp-attention", "--tp-size 2", "--prefill-tp-size 2"]
REQUESTS = {
    "text": ["The quick brown fox jumps over the lazy dog. " * 9, "def fibonacci(n):", "Dear Sir or Madam, " * 20],
    "sampling_params": [{"temperature": each, "sampling_seed": 1, "max_new_tokens": 24} for each in (0, 0.7, 1)],
    "return_logprob": True,
}


def decode_speed(url: str, tokens: int = 128) -> float:
    body = {"prompt": list(range(1000, 1016)), "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    (timing,) = asyncio.run(stream_all(f"{url}/v1/completions", [body]))
    assert timing.tokens == tokens
    return (tokens - 1) / (timing.last - timing.first)


def main() -> None:
    options = parser_for(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct").parse_args()
    expected = None
    print("| Flags | Same bits | `decode`, tokens/s | Idle decode worker | Idle fleet |\n|---|---|---|---|---|")
    for layout in LAYOUTS:
        with serving(baton(options.model_path, "--max-total-tokens", "2048", *layout.split())) as server:
            replies = server.call("/generate", **REQUESTS).json()
            bits = [reply["meta_info"]["output_token_logprobs"] for reply in replies]
            expected = expected or bits
            assert bits == expected and server.counter("baton_kv_transfer_bytes_total"), layout
            speed = decode_speed(server.url)
            decode = server.workers(role="decode")[0]["worker_pid"]
            idle = " | ".join(f"{share:.1%}" for share in cores_in_use(IDLE_SECONDS, decode, server.pid))
            print(f"| `{layout or '--dp-size 1'}` | yes | {speed:.1f} | {idle} |", flush=True)


if __name__ == "__main__":
    main()
