"""One model on one rank and on several: the same bits, the speed of one stream, and the cost of an idle fleet.

python -m benchmarks.ranks --model-path HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

from statistics import median

from benchmarks.rounds import header, ratio, row, take_turns
from benchmarks.servers import (
    IDLE_SECONDS,
    Server,
    baton,
    cores_in_use,
    parser_for,
    serving,
)
from benchmarks.streams import (
    GREEDY,
    stream_all,
)

LAYOUTS = ["--dp-size 2", "--dp-size 2 --enable-dp-attention", "--tp-size 2", "--prefill-tp-size 2"]
REQUESTS = {
    "text": ["The quick brown fox jumps over the lazy dog. " * 9, "def fibonacci(n):", "Dear Sir or Madam, " * 20],
    "sampling_params": [{"temperature": each, "sampling_seed": 1, "max_new_tokens": 24} for each in (0, 0.7, 1)],
    "return_logprob": True,
}


def bits_of(server: Server) -> list[object]:
    return [reply["meta_info"]["output_token_logprobs"] for reply in server.call("/generate", **REQUESTS).json()]


def main() -> None:
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--layout", action="append", help="flags to compare with one rank, as in --layout='--tp 2'")
    parser.add_argument("--rounds", type=int, default=5, help="of each layout and one rank in turn")
    parser.add_argument("--tokens", type=int, default=64, help="in a round")
    options, flags = parser.parse_known_args()
    common = baton(options.model_path, "--max-total-tokens", "2048", *flags)
    body = GREEDY | {"prompt": list(range(1000, 1016)), "max_tokens": options.tokens}
    header("Flags", "Same bits", "`decode`, tokens/s", "Of one rank's (range)", "Idle decode worker", "Idle fleet")
    with serving(common) as one:
        expected = bits_of(one)
        for layout in options.layout or LAYOUTS:
            with serving([*common, *layout.split()]) as server:
                assert bits_of(server) == expected and server.counter("baton_kv_transfer_bytes_total"), layout
                found = take_turns(
                    (server, one), lambda each, _: stream_all(each, [body])[0].decode_speed, options.rounds
                )
                decode = server.workers(role="decode")[0]["worker_pid"]
                idle = (f"{share:.1%}" for share in cores_in_use(IDLE_SECONDS, decode, server.pid))
                row(f"`{layout}`", "yes", f"{median(found[server]):.1f}", ratio(*found.values()), *idle)


if __name__ == "__main__":
    main()
