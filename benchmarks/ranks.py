"""One model on one rank and on several: the same bits, the speed of one stream, and the cost of an idle fleet.

python -m benchmarks.ranks --model-path HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import asyncio
from statistics import median

from benchmarks.footprint import IDLE_SECONDS
from benchmarks.servers import Server, baton, cores_in_use, parser_for, serving, stream_all

LAYOUTS = ["--dp-size 2", "--dp-size 2 --enable-dp-attention", "--tp-size 2", "--prefill-tp-size 2"]
REQUESTS = {
    "text": ["The quick brown fox jumps over the lazy dog. " * 9, "def fibonacci(n):", "Dear Sir or Madam, " * 20],
    "sampling_params": [{"temperature": each, "sampling_seed": 1, "max_new_tokens": 24} for each in (0, 0.7, 1)],
    "return_logprob": True,
}


def bits_of(server: Server) -> list[object]:
    return [reply["meta_info"]["output_token_logprobs"] for reply in server.call("/generate", **REQUESTS).json()]


def decode_speed(url: str, tokens: int) -> float:
    body = {"prompt": list(range(1000, 1016)), "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    (timing,) = asyncio.run(stream_all(f"{url}/v1/completions", [body]))
    assert timing.tokens == tokens
    return (tokens - 1) / (timing.last - timing.first)


def main() -> None:
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--layout", action="append", help="flags to compare with one rank, as in --layout='--tp 2'")
    parser.add_argument("--rounds", type=int, default=5, help="of each layout and one rank in turn")
    parser.add_argument("--tokens", type=int, default=64, help="in a round")
    options, flags = parser.parse_known_args()
    common = baton(options.model_path, "--max-total-tokens", "2048", *flags)
    print("| Flags | Same bits | `decode`, tokens/s | Of one rank's (range) | Idle decode worker | Idle fleet |")
    print("|---" * 6 + "|")
    with serving(common) as one:
        expected = bits_of(one)
        for layout in options.layout or LAYOUTS:
            with serving([*common, *layout.split()]) as server:
                assert bits_of(server) == expected and server.counter("baton_kv_transfer_bytes_total"), layout
                pairs = [
                    [decode_speed(each.url, options.tokens) for each in (server, one)] for _ in range(options.rounds)
                ]
                speed, ratios = median(ours for ours, _ in pairs), [ours / alone for ours, alone in pairs]
                decode = server.workers(role="decode")[0]["worker_pid"]
                idle = " | ".join(f"{share:.1%}" for share in cores_in_use(IDLE_SECONDS, decode, server.pid))
                ratio = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| `{layout}` | yes | {speed:.1f} | {ratio} | {idle} |", flush=True)


if __name__ == "__main__":
    main()
