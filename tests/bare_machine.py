"""Rehearses the GPU run in a stand-in for a bare GPU machine: its packages, the oldest triton, the kit, and no network.

python -m tests.bare_machine

It then compiles the kernels with that triton, as `make test` does with the newest.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib.metadata import distribution
from pathlib import Path

from benchmarks.gpu_run.kit import KIT, MOST_BYTES, ON_THE_MACHINE, ROOT, gather, kit_for, needed_by, unpack

OLDEST_TRITON = "triton==3.6.0"
# In namespaces of its own, where only the loopback interface exists.
OFFLINE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def bare_python(folder):
    """An environment with links to this one's copies of the machine's packages."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in map(distribution, needed_by(ON_THE_MACHINE, stop_at={"triton", "pydantic"})):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, OLDEST_TRITON]
    subprocess.run(install, check=True, timeout=1200)
    return folder / "bin/python"


def bare_checkout(folder):
    """Nothing that git ignores, so nothing that was built here."""
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in os.fsdecode(listed).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def main():
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] += ":/usr/sbin:/sbin"

    def run(*command, **more):
        subprocess.run([*OFFLINE, python, *command], cwd=checkout, env=variables | more, check=True, timeout=3000)

    with tempfile.TemporaryDirectory(prefix="baton-bare-") as name:
        python, checkout = bare_python((folder := Path(name)) / "python"), bare_checkout(folder / "checkout")
        kit = kit_for(kit=checkout / KIT.name)
        assert gather(kit.name.removeprefix("python"), kit) < MOST_BYTES
        run(
            "-c", "from importlib.util import find_spec; assert not any(map(find_spec, ['zmq', 'pydantic', 'msgspec']))"
        )
        run("-m", "benchmarks.gpu_run", "--rehearse", "--out", folder / "out")
        unpack(kit, folder / "site")
        run("-m", "pytest", "-q", "-n2", "tests/engine/device/cuda/test_compile.py", PYTHONPATH=str(folder / "site"))


if __name__ == "__main__":
    main()
