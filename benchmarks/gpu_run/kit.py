"""Gather, as wheels, what a machine with only torch, triton and the usual scientific packages lacks.

python -m benchmarks.gpu_run.kit
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Collection, Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
KIT = ROOT / ".gpu-kit"
MOST_BYTES = 40 << 20
# What the machine must have, with whatever they depend on. Baton or its tests use each.
ON_THE_MACHINE = (
    *("torch", "triton", "numpy", "scipy", "matplotlib", "transformers", "tokenizers", "safetensors"),
    *("huggingface-hub", "aiohttp", "httpx", "jinja2", "packaging", "prometheus-client", "psutil", "pyyaml", "rich"),
    *("xxhash", "pytest", "pytest-timeout", "pytest-xdist"),
)
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(5, 32)] + ["manylinux2014_x86_64", "manylinux1_x86_64"]


def kit_for(python: str = f"{sys.version_info.major}.{sys.version_info.minor}", kit: Path = KIT) -> Path:
    return kit / f"python{python}"


def needed_by(requirements: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
    """The installed distributions that these need, themselves included."""
    seen: set[tuple[str, str]] = set()
    waiting = [(Requirement(each), "") for each in requirements]
    while waiting:
        requirement, asked_by = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name in stop_at or (requirement.marker and not requirement.marker.evaluate({"extra": asked_by})):
            continue
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(Requirement(each), extra) for each in distribution(name).requires or ()]
    return {name for name, _ in seen}


def gather(python: str, folder: Path) -> int:
    """The versions are those that are installed here, which the tests have run on. Gives the kit's bytes."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [f"{name}=={distribution(name).version}" for name in needed_by(project["dependencies"], ON_THE_MACHINE)]
    with tempfile.TemporaryDirectory() as wheels:
        target = ["--python-version", python, *(f"--platform={each}" for each in _PLATFORMS), "--only-binary=:all:"]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", wheels]
        subprocess.run([*pip, *target, *sorted(pins)], check=True, timeout=1200)
        # Baton runs from the checkout, but reads its release from the metadata of an installed package.
        name = f"{project['name'].replace('-', '_')}-{project['version']}"
        with zipfile.ZipFile(Path(wheels, f"{name}.zip"), "w") as own:
            metadata = f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
            own.writestr(f"{name}.dist-info/METADATA", metadata)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for wheel in Path(wheels).iterdir():
            shutil.copyfile(wheel, folder / wheel.name)
    return sum(each.stat().st_size for each in folder.iterdir())


def unpack(folder: Path, site: Path) -> None:
    for archive in folder.glob("*"):
        shutil.unpack_archive(archive, site, "zip")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    python = parser.parse_args().python
    try:
        size = gather(python, folder := kit_for(python))
    except subprocess.SubprocessError:
        sys.exit(f"pip could not get the wheels for Python {python}")
    print(f"{folder.relative_to(ROOT)} has {len(list(folder.iterdir()))} files, {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"that is over {MOST_BYTES >> 20} MiB, which leaves a 64 MiB upload too little room for the checkout")


if __name__ == "__main__":
    main()
