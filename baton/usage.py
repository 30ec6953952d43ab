"""The commands, and what `--help` says of each."""

import re
from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    example: str  # flags that work from any folder


_MODEL = "--model-path HuggingFaceTB/SmolLM2-135M-Instruct"
_ENDPOINT = "ipc://~/.cache/baton-sockets/router"
_SCENARIO = "--model-path Qwen/Qwen3-8B --gpu h100 --requests 100 --rate 20 --ttft-ms 500 --tpot-ms 20"

COMMANDS = {
    "serve": Command(
        "Start the router and its workers on this host.", "--model-path HuggingFaceTB/SmolLM2-360M-Instruct"
    ),
    "router": Command("Start the router alone; workers dial in.", f"{_MODEL} --worker-endpoint {_ENDPOINT}"),
    "worker": Command("Start one worker and join a router.", f"{_MODEL} --router {_ENDPOINT}"),
    "run-batch": Command(
        "Answer a file in OpenAI's batch format, with no server.", f"{_MODEL} -i in.jsonl -o out.jsonl"
    ),
    "health": Command(
        "Exit with 0 if a router or a worker is healthy, and otherwise say why not.", "--url http://127.0.0.1:30000"
    ),
    "status": Command(
        "Show a fleet's routers and workers, with their releases, state and load.", "--url http://127.0.0.1:30000"
    ),
    "bench": Command(
        "Measure any OpenAI-compatible server under a load.",
        "--base-url http://127.0.0.1:30000 --requests 16 --concurrency 8 --input-tokens 64-256",
    ),
    "profile": Command("Measure what a model's steps cost here, or estimate it for a GPU.", f"{_MODEL} --threads 1"),
    "predict": Command("Simulate a fleet under a load.", f"{_SCENARIO} --decode-workers 3"),
    "recommend": Command("Search for the fleet with the best goodput on some hardware.", f"{_SCENARIO} --devices 2"),
    "train-draft": Command("Train a speculative draft head for a model.", f"{_MODEL} --output head --minutes 45"),
}


def description_of(command: str) -> str:
    summary, example = COMMANDS[command]
    return f"{summary}\n\n\b\nexample:\n  baton {command} {example}"  # \b keeps click from wrapping it


def first_word(text: str) -> str:
    """As much of a mistake as a message may quote: the rest could be a key."""
    return re.split(r"[=\s:]", text.strip())[0]


def usage() -> str:
    width = max(map(len, COMMANDS))
    commands = "\n".join(f"  {name:{width}}  {command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: baton COMMAND [flags]\n       baton --version\n\ncommands:\n{commands}\n\n"
        f"example:\n  baton serve {COMMANDS['serve'].example}\n\n"
        "`baton COMMAND --help` lists a command's flags."
    )
