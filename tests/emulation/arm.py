"""`python -m tests.emulation.arm [PYTEST_ARGUMENTS]` checks the digests on Arm, under QEMU.

Python, torch, numpy and the kernels are all Arm's, so this also covers what is computed while a model loads. It needs
micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

from engine.device.cpu import build
from tests.emulation.avx512 import DIGESTS, FOLDER

COMPILER, QEMU, SYSROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
PYTHON = sysconfig.get_python_version()
# Those with machine code, in this environment's versions. The rest are imported from this environment.
PACKAGES = "llguidance", "msgspec", "numpy", "psutil", "pydantic-core", "rpds-py", "safetensors", "tokenizers", "xxhash"
TORCH = "torch==2.9.1"  # our oldest, and a build without CUDA


def installed():
    """A script that runs Arm's Python. It is also `sys.executable` there, since the kernel may not start that."""
    wanted = [TORCH, *(f"{name}=={version(name)}" for name in PACKAGES)]
    prefix = FOLDER / f"arm-python-{hashlib.sha256(repr((PYTHON, wanted)).encode()).hexdigest()[:8]}"
    script, site = prefix / "bin/emulated-python", prefix / f"lib/python{PYTHON}/site-packages"
    if not script.exists():
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--platform", "linux-aarch64"]
        subprocess.run([*create, "--channel", "conda-forge", f"python={PYTHON}"], check=True, timeout=900)
        tags = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 37))]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
        subprocess.run(
            [*pip, "--target", site, *(f"--platform={tag}_aarch64" for tag in tags), *wanted], check=True, timeout=900
        )
        (site / "host.pth").write_text(f"{sysconfig.get_path('purelib')}\n{Path(__file__).parents[2]}\n")
        command = [QEMU, "-cpu", "neoverse-n1", "-L", SYSROOT, "-0", str(script), str(prefix / "bin/python")]
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        script.chmod(0o755)
    return script


def built():
    if not (library := FOLDER / f"arm-{build.fingerprint()}.so").exists():
        os.environ["CXX"] = COMPILER
        build.build(library)
    return library


if __name__ == "__main__":
    if missing := [tool for tool in (COMPILER, QEMU, "micromamba") if not shutil.which(tool)]:
        sys.exit(
            f"{' and '.join(missing)} not found: run `apt install g++-aarch64-linux-gnu qemu-user`, with micromamba"
        )
    session = [installed(), "-m", "tests.emulation.session", built(), "portable"]
    plugins = "--disable-plugin-autoload", "-p", "pytest_timeout"
    sys.exit(subprocess.call([*session, *plugins, *(sys.argv[1:] or DIGESTS)], timeout=1800))
