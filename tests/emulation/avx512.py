"""`python -m tests.emulation.avx512 [PYTEST_ARGUMENTS]` tests the AVX-512 tiers on a processor that has only AVX2.

Their source is compiled against avx512.h. So this checks what they compute, and not the code that a compiler makes
for the real instructions.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from engine.device.cpu import build

HEADER = Path(__file__).with_suffix(".h")
FOLDER = Path(__file__).parents[2] / "build/emulation"
SKYLAKE = "intel avx512f avx512bw avx512dq avx512vl"
ZEN_5 = "amd avx512f avx512bw avx512dq avx512vl avx512vnni avx512bf16"
DIGESTS = ["tests/compat/test_digests.py", "tests/compat/test_kernel_digests.py"]

# Either `sum = instruction(sum, a, b)`, or an empty statement that only hides a register from the optimizer.
ASSEMBLY = re.compile(r'asm\("(?:(\w+) %2, %1, %0)?" : "\+[vx]"\((.+?)\)(?: : "vm?"\((.+?)\), "vm?"\((.+?)\))?\);')


def emulated_assembly(statement):
    call = "EMULATED_ASM({}, {}, {}, {});".format(*statement.groups()) if statement[1] else ""
    return f"\n#if defined(__AVX512F__)\n{call}\n#else\n{statement[0]}\n#endif\n"


def emulated_flags(flags):
    """At -O2, vectors that fit no register take minutes to compile."""
    replaced = [re.sub("-m(avx512.*)", r"-DEMULATED_\1", flag) for flag in flags]
    return replaced if replaced == flags else [*replaced, "-O1"]


def built():
    ours = hashlib.sha256(HEADER.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:8]
    if not (library := FOLDER / f"avx512-{build.fingerprint()}-{ours}.so").exists():
        with tempfile.TemporaryDirectory() as folder:
            sources = shutil.copytree(build.SOURCES, Path(folder, "native"))
            for path in sources.glob("kernels/*.h"):
                path.write_text(ASSEMBLY.sub(emulated_assembly, path.read_text()))
            tiers = {tier: emulated_flags(flags) for tier, flags in build.TIERS.items()}
            build.build(library, sources, tiers, ["-include", str(HEADER), "-Wno-psabi"])
    return library


def run(processor, fastest, *arguments):
    command = [sys.executable, "-m", "tests.emulation.session", built(), fastest, *arguments]
    return subprocess.call(command, env=os.environ | {"EMULATED_CPU": f" {processor} "}, timeout=1800)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(run(ZEN_5, "avx512_bf16", *sys.argv[1:]))
    device_tests = "tests/engine/device", "--ignore=tests/engine/device/cuda"
    # Without VNNI, and on Intel's cores, other loops do the same sums.
    sys.exit(run(ZEN_5, "avx512_bf16", *DIGESTS, *device_tests, "-k", "avx512") or run(SKYLAKE, "avx512", DIGESTS[1]))
