"""Each kernel against the reference device, and tiny engines with every kind of drafter: the cuda device's tests."""

import subprocess
import sys
from xml.etree import ElementTree

from benchmarks.gpu_run.stage import Stage
from engine.machine.cores import usable_cores

_FOLDER = "tests/engine/device/cuda"
_NEED_NO_GPU = "test_compile.py", "test_real_shapes.py"
_MOST_PROCESSES = 8  # most of their time goes to compiling


def run(stage: Stage) -> None:
    results = stage.work / "kernels.xml"
    command = [sys.executable, "-m", "pytest", _FOLDER, *(f"--ignore={_FOLDER}/{name}" for name in _NEED_NO_GPU)]
    command += ["-v", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={stage.work}/tests", f"--junitxml={results}"]
    command += [f"--numprocesses={min(usable_cores(), _MOST_PROCESSES)}"]
    if stage.rehearses:
        command += ["-k", "bfloat16 or not (float16 or float32)"]
    status = subprocess.call(command)
    for case in ElementTree.parse(results).iter("testcase"):
        if case.find("skipped") is None:
            errors = "\n".join(each.text or "failed" for each in case if each.tag in ("failure", "error"))
            name = f"{case.attrib['classname'].partition('.cuda.')[2]}: {case.attrib['name']}"
            stage.note(name, errors or None, float(case.attrib["time"]))
    assert status == 0, f"pytest ended with {status}"
