"""The servers that compare.py sets side by side, and the command that starts each for a load."""

import argparse
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gguf_sizes import number_bytes
from benchmarks.limits import NumberBytes
from benchmarks.servers import baton

Command = tuple[str, ...]

FORMATS = {"bf16": (15.5, 17), "int8": (8, 9.5), "int4": (4, 5.3)}  # the bits for each weight of a GGUF that matches

_CONTEXT, _STREAMS, _SMALL_CHUNK = 2048, 16, "64"
_TUNED_LOADS = "decode", "prefill", "serve16", "chat"


class Gguf(NamedTuple):
    path: Path
    weights: str
    stored: NumberBytes


@dataclass(frozen=True)
class Contender:
    name: str
    weights: str | None = None  # their format, if it is known
    command: Command = ()
    flags_by_load: dict[str, list[str]] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    url: str | None = None  # of one that is already running
    is_baton: bool = False
    stored: NumberBytes | None = None

    def command_for(self, load: str) -> Command:
        return (*self.command, *self.flags_by_load.get(load, ()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--variant", **many, type=_named, metavar="NAME=FLAGS", help="one more Baton, with these flags")
    parser.add_argument(
        "--formats",
        "--quantization",
        type=_formats,
        help=f"some of {','.join(FORMATS)}; by default those of the GGUF files, or else bf16",
    )
    parser.add_argument("--llama-server", type=_program, help="llama.cpp's program, compiled for this CPU")
    parser.add_argument("--ik-server", type=_program, help="ik_llama.cpp's llama-server, compiled for this CPU")
    files: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "type": _gguf, "metavar": "FILE"}
    parser.add_argument("--gguf", **files, help="the same model for both; each runs in the format of its size")
    parser.add_argument("--ik-gguf", **files, help="for ik_llama.cpp, in place of --gguf's files of the same format")
    parser.add_argument("--vllm", type=_program, help="the program")
    parser.add_argument("--url", **many, type=_named, metavar="NAME=URL", help="a server that is already running")
    flags: dict[str, Any] = {"type": shlex.split, "default": [], "metavar": "FLAGS"}
    for side in ("llama", "ik", "vllm"):
        parser.add_argument(f"--{side}-flags", **flags, help="added for every load")
    group = parser.add_argument_group(
        "flags for one load", "Such as a drafter for `chat`. Write one flag as --name=-flag."
    )
    for side in ("baton", "llama", "ik", "vllm"):
        for load in _TUNED_LOADS:
            group.add_argument(f"--{side}-{load}-flags", **flags)


def contenders_of(options: argparse.Namespace, baton_flags: list[str], cores: int) -> dict[str, list[Contender]]:
    """For each format."""
    files = options.gguf + options.ik_gguf
    if (options.llama_server and not options.gguf) or (options.ik_server and not files):
        raise SystemExit("--llama-server and --ik-server need --gguf")
    if (options.gguf and not (options.llama_server or options.ik_server)) or (
        options.ik_gguf and not options.ik_server
    ):
        raise SystemExit("--gguf needs --llama-server or --ik-server, and --ik-gguf needs --ik-server")
    formats = options.formats or [each for each in FORMATS if any(file.weights == each for file in files)] or ["bf16"]
    if options.vllm and "bf16" not in formats:
        raise SystemExit("--vllm runs in bf16, which is not among --formats")
    return {weights: _in_format(weights, options, baton_flags, cores) for weights in formats}


def _in_format(weights: str, options: argparse.Namespace, baton_flags: list[str], cores: int) -> list[Contender]:
    common = baton_flags if weights == "bf16" else ["--quantization", weights, *baton_flags]
    found = [_baton(name, options, common + shlex.split(flags)) for name, flags in [("Baton", ""), *options.variant]]
    shared, own = ([file for file in files if file.weights == weights] for files in (options.gguf, options.ik_gguf))
    for name, side, files in ("llama-server", "llama", shared), ("ik_llama.cpp", "ik", own or shared):
        if getattr(options, f"{side}_server"):
            if not files:
                raise SystemExit(f"{name} has no GGUF file for {weights}")
            found += [_llama(name, side, file, options, cores) for file in files]
    found += [_vllm(options, cores)] if options.vllm and weights == "bf16" else []
    found += [Contender(name, url=url.rstrip("/").removesuffix("/v1")) for name, url in options.url]
    if len({each.name for each in found}) < len(found):
        raise SystemExit(f"two servers have the same name: {', '.join(each.name for each in found)}")
    return found


def _baton(name: str, options: argparse.Namespace, flags: list[str]) -> Contender:
    # The default pool is sized for a machine that Baton has to itself.
    command = baton(options.model_path, "--max-total-tokens", "16384", *flags)
    weights = ["bf16", *re.findall(r"--quantization[ =](\w+)", " ".join(flags))][-1]
    return Contender(name, weights, tuple(command), _by_load("baton", options, {}), is_baton=True)


def _llama(name: str, side: str, gguf: Gguf, options: argparse.Namespace, cores: int) -> Contender:
    """It gets no more slots than a load needs: their KV is allocated at once, and idle ones can slow attention."""

    def slots(count: int, length: int = _CONTEXT) -> list[str]:
        return ["-np", str(count), "-c", str(count * length)]

    sizes = {load: slots(1) for load in ("decode", "prefill", "chat")}
    sizes |= {"serve16": slots(_STREAMS, 512), "repeat": slots(_STREAMS, 512), "goodput": slots(_STREAMS)}
    sizes["interference"] = [*slots(_STREAMS), "-b", _SMALL_CHUNK, "-ub", _SMALL_CHUNK]
    program = getattr(options, f"{side}_server")
    libraries = [str(Path(program).resolve().parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return Contender(
        f"{name} {gguf.path.stem}",
        gguf.weights,
        (program, "-m", str(gguf.path), "-t", str(cores), "--cache-ram", "0"),
        _by_load(side, options, {load: own + getattr(options, f"{side}_flags") for load, own in sizes.items()}),
        {"LD_LIBRARY_PATH": os.pathsep.join(libraries)},
        stored=gguf.stored,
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
        _by_load("vllm", options, {"interference": ["--max-num-batched-tokens", _SMALL_CHUNK]}),
        {name: os.environ.get(name, value) for name, value in defaults.items()},
    )


def _by_load(side: str, options: argparse.Namespace, usual: dict[str, list[str]]) -> dict[str, list[str]]:
    return usual | {load: usual.get(load, []) + getattr(options, f"{side}_{load}_flags") for load in _TUNED_LOADS}


def _formats(text: str) -> list[str]:
    if not set(formats := list(dict.fromkeys(each.strip() for each in text.split(",")))) <= set(FORMATS):
        raise argparse.ArgumentTypeError(f"takes some of {','.join(FORMATS)}")
    return formats


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError("needs a name, then = and a value")
    return name, value


def _program(text: str) -> str:
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def _gguf(text: str) -> Gguf:
    try:
        stored = number_bytes(Path(text))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    for weights, (least, most) in FORMATS.items():
        if least <= 8 * stored.body <= most:
            return Gguf(Path(text), weights, stored)
    raise argparse.ArgumentTypeError(
        f"{text} has {8 * stored.body:.1f} bits a weight, like none of {','.join(FORMATS)}"
    )
