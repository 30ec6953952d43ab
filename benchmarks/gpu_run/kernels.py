"""Each kernel against the reference device, and tiny engines with every kind of drafter: the cuda device's tests."""

import pytest

from benchmarks.gpu_run.stage import Stage
from engine.device.cpu.build import build
from engine.device.cpu.library import NotBuiltError, load_library
from engine.machine.cores import usable_cores

_FOLDER = "tests/engine/device/cuda"
_NEED_NO_GPU = "test_compile.py", "test_real_shapes.py"
_MOST_PROCESSES = 12  # most of their time goes to compiling


class _Notes:
    """A pytest plugin that saves each result as it comes."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid.removeprefix(f"{_FOLDER}/")
        if report.skipped and isinstance(report.longrepr, tuple):
            self._stage.add("not run", {"test": name, "why": report.longrepr[2].removeprefix("Skipped: ")})
        elif report.failed or (report.passed and report.when == "call"):
            self._stage.note(name, report.longreprtext if report.failed else None, report.duration)


def run(stage: Stage) -> None:
    try:
        load_library()
    except NotBuiltError:  # the tests also compare with the cpu device, which a bare checkout lacks
        build()
    flags = [_FOLDER, *(f"--ignore={_FOLDER}/{name}" for name in _NEED_NO_GPU), "-v", "--tb=short"]
    flags += ["-p", "no:cacheprovider", f"--basetemp={stage.work}/tests", f"-n{min(usable_cores(), _MOST_PROCESSES)}"]
    if stage.rehearses:
        flags += ["-k", "bfloat16 or not (float16 or float32)"]
    status = pytest.main(flags, plugins=[_Notes(stage)])
    assert status == pytest.ExitCode.OK, f"pytest ended with {status!r}"
