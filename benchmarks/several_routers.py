"""How a simulated fleet that one router holds back gains from more, and what that does to prefix reuse.

python -m benchmarks.several_routers

Each router has as many clients as keep it busy, and each request goes to a router at random, so the turns of one
conversation seldom meet the same. Other flags go to `baton predict`.
"""

from baton.cli.predict import parse
from baton.plan.predict import predict
from benchmarks.rounds import header, row
from benchmarks.servers import parser_for

# Colocated, so that no prefill worker's cache makes up for a poor placement.
FLEET = "--gpu h100 --model-path Qwen/Qwen3-8B --prefill-workers 0 --decode-workers 256"
LOADS = {
    "conversations": "--load multi-turn --turns 4 --input-tokens 256-768 --output-tokens 96-160",
    "shared prefixes": "--load shared-prefix --prefixes {prefixes} --prefix-tokens 2048 --output-tokens 96-160",
}
_CLIENTS, _REQUESTS_PER_PREFIX = 256, 16


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("--routers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--requests", type=int, default=1024, help="for each router")
    options, flags = parser.parse_known_args()
    header("Load", "Routers", "Requests a second", "Gain", "Prompt tokens reused", "Busiest router", "TTFT p50, ms")
    for name in options.loads:
        first = 0.0
        for routers in options.routers:
            requests = options.requests * routers
            load = LOADS[name].format(prefixes=requests // _REQUESTS_PER_PREFIX)
            size = f"--routers {routers} --requests {requests} --concurrency {_CLIENTS * routers}"
            prediction = predict(parse([*f"{FLEET} {load} {size}".split(), *flags])[1])
            summary = prediction.summary
            assert summary.completed == requests and summary.ttft_ms, summary.failures
            rate, reuse = summary.requests_per_second, summary.cached_tokens / summary.input_tokens
            first, shares = first or rate, (f"{reuse:.1%}", f"{prediction.router:.0%}")
            row(name, routers, round(rate), f"{rate / first:.2f}×", *shares, round(summary.ttft_ms.p50))


if __name__ == "__main__":
    main()
