"""Choosing a device and a tier, and what users are told when they cannot have it."""

from contextlib import closing

import pytest

from engine.device import open_device
from engine.device.cpu import build
from engine.device.cpu.library import available_tiers, load_library
from engine.errors import LaunchError
from engine.settings import ComputeSettings


def name_of(**settings):
    with closing(open_device(ComputeSettings(**settings))) as device:
        return device.description


def test_the_fastest_tier_is_the_default_and_a_variable_overrides_it(monkeypatch):
    monkeypatch.delenv("BATON_CPU_TIER", raising=False)
    assert name_of() == f"cpu/{available_tiers()[0]}"
    assert name_of(device="reference").startswith("reference/")
    monkeypatch.setenv("BATON_CPU_TIER", "portable")
    assert name_of(device="cpu") == "cpu/portable"
    monkeypatch.setenv("BATON_CPU_TIER", "amx")
    with pytest.raises(LaunchError, match=r"'amx'.*portable"):
        name_of()


def test_another_dtype_needs_the_reference_device(caplog):
    with pytest.raises(LaunchError, match="float32"):
        name_of(device="cpu", dtype="float32")
    assert name_of(dtype="float32").startswith("reference/") and "float32" in caplog.text


@pytest.mark.parametrize("problem", ["are not built", "cannot be loaded", "built from other sources"])
def test_an_unusable_library_says_how_to_rebuild(problem, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(build, "SOURCES" if "sources" in problem else "LIBRARY", tmp_path / "other")
    if problem == "cannot be loaded":
        build.LIBRARY.write_text("not a library")
    load_library.cache_clear()
    with pytest.raises(LaunchError, match=rf"{problem}.*build\.py"):
        name_of(device="cpu")
    assert name_of().startswith("reference/") and problem in caplog.text


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    with pytest.raises(build.NoCompilerError, match=r"apt install g\+\+"):
        build.build(tmp_path / "library.so")
