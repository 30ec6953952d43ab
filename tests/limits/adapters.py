"""The limits on an adapter's files, and on how many adapters a fleet holds."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from engine.lora.file import AdapterError
from engine.lora.peft import CONFIG, WEIGHTS, convert
from engine.machine.memory import available_memory
from tests.adapters import plain_adapter
from tests.limits.bodies import BRIEF, answer
from tests.limits.case import TEXT, WORKS, Case, around, outcome, send
from tests.limits.fleets import begin, paused

_FILE_MEBIBYTES = 9 << 10  # the file is read whole
_TOO_LARGE = "larger than 8192 MiB"


def load(fleet, name, patterns=(), padded=0, **options):
    folder = plain_adapter(fleet.model, fleet.folder / name, **options)
    config = json.loads((path := folder / CONFIG).read_text())
    path.write_text(json.dumps(config | {"alpha_pattern": dict.fromkeys(patterns, 1)}).ljust(padded))
    return outcome(send(fleet, "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}))


def used_and_unloaded(fleet, names):
    (found,) = {outcome(send(fleet, TEXT, BRIEF | {"model": name})) for name in names}
    for name in names:
        send(fleet, "/unload_lora_adapter", {"lora_name": name}).raise_for_status()
    return found


def adapter(options_of):
    def attempt(fleet, size):
        loaded = load(fleet, "one", **options_of(size))
        return used_and_unloaded(fleet, ["one"]) if loaded == WORKS else loaded

    return around(attempt)


def patterns(form):
    return adapter(lambda count: {"patterns": map(form.format, range(count))})


def adapters(fleet, limit):
    names = [f"a{at}" for at in range(limit + 1)]
    *_, past = (load(fleet, name, seed=seed, targets=["q_proj"]) for seed, name in enumerate(names))
    return used_and_unloaded(fleet, names[:-1]), past


def unloaded(fleet, limit):
    """In a pause, each is loaded, asked for and unloaded. Their requests are all still served."""
    loads, clients = [], []
    with ExitStack() as stack:
        with paused(fleet):
            for seed in range(limit + 2):
                loads.append(load(fleet, "held", seed=seed, targets=["q_proj"]))
                if loads[-1] == WORKS:
                    clients.append(stack.enter_context(begin(fleet, TEXT, BRIEF | {"model": "held"})))
                    fleet.wait_until(lambda: fleet.metric("baton_open_requests") == len(clients))
                    send(fleet, "/unload_lora_adapter", {"lora_name": "held"}).raise_for_status()
        (within,) = {*loads[:-1], *map(answer, clients)}
    return within, loads[-1]


def converted(rigs, size):
    """Zeros that take no room on the disk, in factors of 256 MiB. A router converts it so before a worker sees it."""
    folder, each = plain_adapter(rigs.tiny, rigs.folder / "large"), (256 << 20) - 256
    tensors = {
        f"m{at // 2}.lora_{'AB'[at % 2]}.weight": {"dtype": "F32", "shape": [64, each // 256][:: -1 if at % 2 else 1]}
        | {"data_offsets": [at * each, (at + 1) * each]}
        for at in range(size // each)
    }
    header = json.dumps(tensors).encode().ljust(size % each - 8)
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / WEIGHTS, size)
    try:
        return convert(folder, Path(os.devnull)) and WORKS
    except AdapterError as error:
        return str(error)
    finally:
        (folder / WEIGHTS).unlink()


def tensors_file(rigs, limit):
    """The refusal takes no memory, so every host tries it."""
    past = converted(rigs, limit + 1)
    assert _TOO_LARGE in past
    if available_memory() < _FILE_MEBIBYTES << 20:
        pytest.skip("the refusal holds, but there is too little memory free for a file at the limit")
    return converted(rigs, limit), past


CASES = [
    Case(
        "--max-lora-rank", "every matrix", "served", adapter(lambda n: {"rank": n}), "400 .*--max-lora-rank is #", 256
    ),
    Case("--max-loaded-loras", "all different", "served", adapters, "400 .*--max-loaded-loras", 256),
    Case("Keys in an adapter's `rank_pattern` and `alpha_pattern`", "names", "served", patterns("m{}"), "400 .*# pat"),
    Case("Those that repeat or choose", "nested", "served", patterns("(.*)+m{}"), "400 .*of which #", 256),
    Case("--max-loaded-loras", "unloaded, and still in use", "served", unloaded, "400 .*unloaded adapters", 256),
    Case("Characters in one such key", "a name", "served", adapter(lambda n: {"patterns": ["m" * n]}), "400 .*# char"),
    Case("An adapter's config file", "spaces", "served", adapter(lambda n: {"padded": n}), "400 .*larger than 16 MiB"),
    Case("An adapter's file of tensors", "zeros", "own", tensors_file, _TOO_LARGE, _FILE_MEBIBYTES),
]
