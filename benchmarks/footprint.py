"""How long the default fleet takes to be ready, what it costs while idle, and its memory against the weights' size.

python -m benchmarks.footprint --model-path HuggingFaceTB/SmolLM2-1.7B-Instruct

Other flags go to `baton serve`. Memory is the proportional set size of all its processes, so a shared page counts once.
"""

from contextlib import ExitStack
from statistics import median

from benchmarks.memory import cached_kv_bytes, fleet_memory, sampled_memory, weight_bytes
from benchmarks.servers import IDLE_SECONDS, baton, parser_for, serving

GB = 1e9
PROMPT_TOKENS = 513  # a full step of the default size, so that every activation buffer is touched


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--launches", type=int, default=3, help="how many to time")
    options, flags = parser.parse_known_args()
    command, seconds = baton(options.model_path, *flags), []
    for _ in range(options.launches):
        with serving(command) as server:
            seconds.append(server.seconds_to_ready)
    if seconds:
        print(f"ready in {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")

    weights = weight_bytes(options.model_path)
    limit = 1.2 * weights + GB
    print(f"weights: {weights / GB:.2f} GB, so the limit is {limit / GB:.2f} GB")

    def report(moment: str, memory: int) -> None:
        print(f"{moment}: {memory / GB:.2f} GB, {memory / limit:.0%} of the limit")

    with ExitStack() as cleanup:
        with sampled_memory(every=0.05) as samples:
            server = cleanup.enter_context(serving(command))
        report("peak while loading", max(samples))
        report("ready", fleet_memory())
        server.call("/generate", input_ids=[9] * PROMPT_TOKENS, sampling_params={"max_new_tokens": 4, "n": 16})
        kv = cached_kv_bytes(server, options.model_path)
        report(f"after 16 replies, without {kv / GB:.2f} GB of KV", fleet_memory() - kv)
        print(f"idle: {server.cores_in_use(IDLE_SECONDS):.2%} of a core")
        server.call("/generate", text="Count:", sampling_params={"max_new_tokens": 4, "regex": "[0-9]+"})
        report("with the grammar compiler running too", fleet_memory() - kv)


if __name__ == "__main__":
    main()
