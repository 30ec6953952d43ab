"""Compiles the native library: running this file does it in place.

setup.py runs this file before any dependency is installed, so it imports only the standard library.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
LIBRARY = Path(__file__).with_name("_native.so")

INSTALL_A_COMPILER = "install a C++ compiler (`apt install g++` or `dnf install gcc-c++`)"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mprfchw", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Slowest first. The linker keeps the first copy of a shared inline function, so no tier gets a later tier's code.
TIERS = {"portable": [], "avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": [*_AVX512, "-mavx512bf16"]}

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",  # a fused multiply-add appears where it is written, and nowhere else
]


class BuildError(Exception):
    pass


class NoCompilerError(BuildError):
    pass


def source_files(folder: Path) -> list[Path]:
    return sorted([*folder.rglob("*.cpp"), *folder.rglob("*.h")])


def fingerprint() -> str:
    """Names the sources and flags that a library was built from."""
    digest = hashlib.sha256(repr((_FLAGS, TIERS)).encode())
    for path in source_files(SOURCES):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def build(
    target: Path = LIBRARY, sources: Path = SOURCES, tiers: Mapping[str, list[str]] = TIERS, options: Sequence[str] = ()
) -> None:
    """Tests pass the other arguments, to build for emulated instructions."""
    compiler = [*_find_compiler(), *options]
    is_x86 = _run([*compiler, "-dumpmachine"]).startswith("x86_64")
    tier_source = sources / "kernels" / "tier.cpp"
    define = f'-DBATON_FINGERPRINT="{fingerprint()}"'
    units = [[define, str(path)] for path in source_files(sources) if path.suffix == ".cpp" and path != tier_source]
    units += [
        [f"-DBATON_TIER={tier}", *flags, str(tier_source)] for tier, flags in tiers.items() if is_x86 or not flags
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        commands = [[*compiler, *_FLAGS, "-c", *unit, "-o", out] for unit, out in zip(units, objects, strict=True)]
        list(pool.map(_run, commands))
        linked = Path(folder, target.name)
        _run([*compiler, "-shared", "-pthread", *objects, "-o", str(linked)])
        install(linked, target)


def install(library: Path, target: Path) -> None:
    """Replace `target` in one step: other processes may be running it, or loading it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_suffix(f".{os.getpid()}.so")
    shutil.copy(library, staged)
    staged.replace(target)


def _find_compiler() -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise NoCompilerError(f"{' or '.join(names)} was not found: {INSTALL_A_COMPILER}, or name one in CXX")


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BuildError(f"{shlex.join(command)}\n{result.stderr}\nGCC 12 and Clang 14 are known to work.")
    sys.stderr.write(result.stderr)
    return result.stdout


if __name__ == "__main__":
    try:
        build()
    except BuildError as error:
        sys.exit(str(error))
