"""Each of import-linter's contracts fails when its rule is broken."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
RULES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
PLANTED = {
    "server/limits.py": "baton.usage, fastapi",
    "engine/device/cpu/build.py": "engine.device.cpu.library",  # a cycle, four levels down
    "baton/launch/network.py": "baton.bench.plot",
    "baton/library/wire.py": "engine.errors",
    "engine/loop.py": "torch, time, xgrammar, zmq",
    "engine/layers/rope.py": "engine.schedule.plan",
}


def test_every_contract_can_fail(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for package in RULES["root_packages"]:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for path, modules in PLANTED.items():
        (tmp_path / path).write_text(f"{(tmp_path / path).read_text()}import {modules}\n")
    command = [sys.executable, "-c", "from importlinter.cli import lint_imports; lint_imports(no_cache=True)"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout
    assert re.search(rf"Contracts: 0 kept, {len(RULES['contracts'])} broken", report), report
    assert "No cycles are allowed in engine.device.cpu." in report
