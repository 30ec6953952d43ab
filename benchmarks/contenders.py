"""The servers that compare.py sets side by side, and the command that starts each for a load."""

import argparse
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.servers import baton

Command = tuple[str, ...]

_CONTEXT, _STREAMS, _SMALL_CHUNK = 2048, 16, "64"


@dataclass(frozen=True)
class Contender:
    name: str
    weights: str | None = None  # bf16 or int8, if it is known to be one of them
    command: Command = ()
    flags_by_load: dict[str, list[str]] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    url: str | None = None  # of one that is already running
    is_baton: bool = False

    def command_for(self, load: str) -> Command:
        return (*self.command, *self.flags_by_load.get(load, ()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--variant", **many, type=_named, metavar="NAME=FLAGS", help="one more Baton, with these flags")
    parser.add_argument("--llama-server", type=_program, help="the program, compiled for this CPU")
    parser.add_argument("--gguf", **many, type=_file, help="the same model for llama-server; each is a contender")
    parser.add_argument("--vllm", type=_program, help="the program")
    parser.add_argument("--url", **many, type=_named, metavar="NAME=URL", help="a server that is already running")
    flags: dict[str, Any] = {"type": shlex.split, "default": [], "metavar": "FLAGS"}
    for side in ("llama", "vllm"):
        parser.add_argument(f"--{side}-flags", **flags, help="added for every load")
    for side in ("baton", "llama", "vllm"):
        parser.add_argument(f"--{side}-chat-flags", **flags, help="added for `chat`: its drafter")


def contenders_of(options: argparse.Namespace, baton_flags: list[str], cores: int) -> list[Contender]:
    if bool(options.llama_server) != bool(options.gguf):
        raise SystemExit("--llama-server and --gguf go together")
    found = [
        _baton(name, options, baton_flags + shlex.split(flags)) for name, flags in [("Baton", ""), *options.variant]
    ]
    found += [_llama(gguf, options, cores) for gguf in options.gguf]
    found += [_vllm(options, cores)] if options.vllm else []
    found += [Contender(name, url=url.rstrip("/").removesuffix("/v1")) for name, url in options.url]
    if len({each.name for each in found}) < len(found):
        raise SystemExit(f"two servers have the same name: {', '.join(each.name for each in found)}")
    return found


def _baton(name: str, options: argparse.Namespace, flags: list[str]) -> Contender:
    # The default pool is sized for a machine that Baton has to itself.
    command = baton(options.model_path, "--max-total-tokens", "16384", *flags)
    weights = "int8" if re.search(r"--quantization[ =]int8", " ".join(flags)) else "bf16"
    return Contender(name, weights, tuple(command), {"chat": options.baton_chat_flags}, is_baton=True)


def _llama(gguf: Path, options: argparse.Namespace, cores: int) -> Contender:
    bits = re.search(r"(?<![a-z])i?q(\d)", gguf.stem.lower())
    sizes = ("-t", str(cores), "-np", str(_STREAMS), "-c", str(_STREAMS * _CONTEXT), "--cache-ram", "0")
    libraries = [str(Path(options.llama_server).resolve().parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return Contender(
        f"llama-server {gguf.stem}",
        {"8": "int8"}.get(bits[1]) if bits else "bf16",
        (options.llama_server, "-m", str(gguf), *sizes, *options.llama_flags),
        {"interference": ["-b", _SMALL_CHUNK, "-ub", _SMALL_CHUNK], "chat": options.llama_chat_flags},
        {"LD_LIBRARY_PATH": os.pathsep.join(libraries)},
    )


def _vllm(options: argparse.Namespace, cores: int) -> Contender:
    sizes = ("--max-model-len", str(_CONTEXT), "--max-num-seqs", str(_STREAMS))
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])),
    }
    return Contender(
        "vLLM",
        "bf16",
        (options.vllm, "serve", options.model_path, "--host", "127.0.0.1", *sizes, *options.vllm_flags),
        {"interference": ["--max-num-batched-tokens", _SMALL_CHUNK], "chat": options.vllm_chat_flags},
        {name: os.environ.get(name, value) for name, value in defaults.items()},
    )


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError("needs a name, then = and a value")
    return name, value


def _program(text: str) -> str:
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text)
