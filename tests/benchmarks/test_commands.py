"""Most benchmarks are too slow for the tests, and a change to what they share must not break them unnoticed."""

import pkgutil
import runpy
import sys

import pytest

import benchmarks

SHARED = {
    *("contenders", "gguf_sizes", "random_model", "repetitive_loads", "replicated", "servers", "tiny_families"),
    "trials",
}
COMMANDS = sorted({module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - SHARED)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_benchmark_loads_and_gives_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    assert "usage:" in capsys.readouterr().out
