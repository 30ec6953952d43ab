"""NGRAM beside plain decoding on RL's rollouts and an agent's edit loop, over HTTP, alternating call by call.

python -m benchmarks.suffix

Each problem gets 8 rollouts in one call, and in each later epoch 8 more with other seeds. The weights stay as they are.
Each session of the agent has four turns that rewrite a file. Times include prefill, and replies must be the same.
"""

from collections import defaultdict
from functools import partial
from itertools import count
from typing import Any

from benchmarks.repetitive_loads import GROUP, SESSIONS, word_problem
from benchmarks.rounds import header, ratio, row
from benchmarks.servers import Server, baton, parser_for, serving_all
from benchmarks.streams import user_says

_COUNTERS = "baton_spec_draft_tokens_total", "baton_spec_accepted_tokens_total"


class Race:
    def __init__(self, servers: dict[str, Server], seed: int) -> None:
        self._servers, self._seeds = servers, count(seed)
        # For each load and server: the tokens, seconds, drafts and accepted drafts of each call.
        self._calls: defaultdict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)

    def ask(self, load: str, messages: list[dict[str, str]], **sampling: Any) -> str:
        seed, replies = next(self._seeds), set()
        for name, server in list(self._servers.items())[:: -1 if seed % 2 else 1]:
            before = list(map(server.counter, _COUNTERS))
            reply = server.call("/v1/chat/completions", messages=messages, seed=seed, **sampling)
            seconds = reply.elapsed.total_seconds()
            counts = (server.counter(each) - start for each, start in zip(_COUNTERS, before, strict=True))
            self._calls[load, name].append((reply.json()["usage"]["completion_tokens"], seconds, *counts))
            replies.add(tuple(choice["message"]["content"] for choice in reply.json()["choices"]))
        assert len(replies) == 1, "a drafter changed a reply"
        return replies.pop()[0]

    def report(self, load: str) -> None:
        plain = [call[1] for call in self._calls[load, "none"]]
        for name in self._servers:
            calls = self._calls[load, name]
            tokens, seconds, drafts, accepted = map(sum, zip(*calls, strict=True))
            speed = f"{tokens / seconds:.1f}", f"{sum(plain) / seconds:.2f}×", ratio(plain, (call[1] for call in calls))
            row(load, name, round(tokens), *speed, f"{accepted / tokens:.0%}", f"{accepted / max(drafts, 1):.0%}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--problems", type=int, nargs="*", default=range(8, 12), help="their numbers")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rollout-temperature", type=float, default=1.0)
    parser.add_argument("--rollout-tokens", type=int, default=200)
    parser.add_argument("--sessions", type=int, nargs="*", default=[4, 5], choices=range(len(SESSIONS)))
    parser.add_argument("--agent-temperature", type=float, default=0.7)
    parser.add_argument("--agent-tokens", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1000)
    options, flags = parser.parse_known_args()
    plain = baton(options.model_path, "--max-total-tokens", "16384", "--prefill-workers", "0", *flags)
    with serving_all(plain, [*plain, "--speculative-algorithm", "NGRAM"]) as servers:
        race = Race(dict(zip(("none", "NGRAM"), servers, strict=True)), options.seed)
        race.ask("warm-up", user_says("Hi!"), n=GROUP, max_tokens=4)
        header(
            "Load", "Drafter", "Tokens", "A second", "Ratio", "Of each call", "Tokens from drafts", "Drafts accepted"
        )
        rollouts = {"n": GROUP, "temperature": options.rollout_temperature, "max_tokens": options.rollout_tokens}
        for epoch in range(options.epochs if options.problems else 0):
            load = f"Rollouts, epoch {epoch + 1}"
            for number in options.problems:
                race.ask(load, user_says(word_problem(number)), **rollouts)
            race.report(load)
        edit = partial(race.ask, "Edits", temperature=options.agent_temperature, max_tokens=options.agent_tokens)
        for number in options.sessions:
            SESSIONS[number].play(edit)
        if options.sessions:
            race.report("Edits")


if __name__ == "__main__":
    main()
