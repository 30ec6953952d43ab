"""Most benchmarks are too slow for the tests, and a change to what they share must not break them unnoticed."""

import re
import runpy
import sys
from pathlib import Path

import pytest

_FOLDER = Path(__file__).parents[2] / "benchmarks"
_MAIN = re.compile(r'if __name__ == "__main__":(\n    .*)+\n\Z')  # at the end, and not in a quoted program
COMMANDS = sorted(path.stem for path in _FOLDER.glob("*.py") if _MAIN.search(path.read_text()))
COMMANDS += sorted(path.parent.name for path in _FOLDER.glob("*/__main__.py"))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_benchmark_loads_and_gives_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    assert "usage:" in capsys.readouterr().out
