"""How a simulated fleet that one router holds back gains from more, and what that does to prefix reuse.

python -m benchmarks.several_routers

Each router has as many clients as keep it busy, and each request goes to a router at random, so the turns of one
conversation seldom meet the same. Other flags go to `baton predict`.
"""

import argparse

from baton.cli.predict import parse
from baton.plan.predict import predict

# Colocated, so that no prefill worker's cache makes up for a poor placement.
FLEET = "--gpu h100 --model-path Qwen/Qwen3-8B --prefill-workers 0 --decode-workers 256"
LOADS = {
    "conversations": "--load multi-turn --turns 4 --input-tokens 256-768 --output-tokens 96-160",
    "shared prefixes": "--load shared-prefix --prefixes {prefixes} --prefix-tokens 2048 --output-tokens 96-160",
}
_CLIENTS, _REQUESTS_PER_PREFIX = 256, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--routers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--requests", type=int, default=1024, help="for each router")
    options, flags = parser.parse_known_args()
    print("| Load | Routers | Requests a second | Gain | Prompt tokens reused | Busiest router | TTFT p50, ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in options.loads:
        first = 0.0
        for routers in options.routers:
            requests = options.requests * routers
            load = LOADS[name].format(prefixes=requests // _REQUESTS_PER_PREFIX)
            size = f"--routers {routers} --requests {requests} --concurrency {_CLIENTS * routers}"
            prediction = predict(parse([*f"{FLEET} {load} {size}".split(), *flags])[1])
            summary = prediction.summary
            assert summary.completed == requests and summary.ttft_ms, summary.failures
            first = first or summary.requests_per_second
            print(
                f"| {name} | {routers} | {summary.requests_per_second:.0f} | {summary.requests_per_second / first:.2f}×"
                f" | {summary.cached_tokens / summary.input_tokens:.1%}"
                f" | {prediction.router:.0%} | {summary.ttft_ms.p50:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
