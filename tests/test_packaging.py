"""The sdist, and the wheel that it gives on a machine with no compiler. `make test-install` tries real installs."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.deployment import ROOT
from tests.fleet import Fleet
from tests.smoke import users_folder

PACKAGES = ("engine", "disagg", "server", "baton")


def build(kind, source, output, **variables):
    script = f"from setuptools import build_meta; build_meta.build_{kind}({str(output)!r})"
    env = {**os.environ, **variables}
    done = subprocess.run([sys.executable, "-c", script], cwd=source, env=env, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    (built,) = output.iterdir()
    return built, done.stderr.decode()


@pytest.fixture(scope="module")
def unbuilt(tmp_path_factory):
    """The wheel, and what building it printed."""
    scratch = tmp_path_factory.mktemp("packaging")
    shutil.copytree(ROOT, scratch / "tree", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    sdist, _ = build("sdist", scratch / "tree", scratch / "sdist")
    shutil.unpack_archive(sdist, scratch / "unpacked")
    (source,) = (scratch / "unpacked").iterdir()
    return build("wheel", source, scratch / "wheel", CXX="no-such-compiler")


def test_the_wheel_has_every_source_file_and_nothing_else(unbuilt):
    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file()]
    sources = {str(path.relative_to(ROOT)) for path in files if path.suffix not in (".pyc", ".so")}
    assert {name for name in zipfile.ZipFile(unbuilt[0]).namelist() if ".dist-info/" not in name} == sources


def test_the_images_install_every_extra_that_they_can_use():
    """pip only warns of an extra that does not exist."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(project["optional-dependencies"]) - {"dev", "trl"}  # the latter is for a trainer
    found = re.findall(r"FROM base AS (\w+).*?\.whl\)\[(.*?)\]", (ROOT / "docker/Dockerfile").read_text(), re.DOTALL)
    installed = {image: set(names.split(",")) for image, names in found}
    assert installed == {"cuda": extras, "cpu": extras - {"cuda", "nixl"}}


@pytest.mark.parametrize("way", [("-c", "import baton"), ("-m", "baton", "serve", "--help")], ids=str)
def test_it_starts_in_a_folder_with_a_server_of_its_own(way, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *way], cwd=users_folder(tmp_path / "project"), env=env, check=True, timeout=60)


def test_with_no_compiler_it_serves_from_a_users_folder_and_says_what_to_install(unbuilt, tiny, tmp_path, monkeypatch):
    wheel, printed = unbuilt
    assert "apt install g++" in printed
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    monkeypatch.chdir(users_folder(tmp_path / "project"))
    with Fleet(tiny, "--prefill-workers", 0, env={"PYTHONPATH": str(site)}) as fleet:
        assert len(fleet.generate(input_ids=[1, 2], sampling_params={"regex": "ab"})["output_ids"]) > 0
        assert "apt install g++" in fleet.log() and str(site / "engine/device/cpu/build.py") in fleet.log()
