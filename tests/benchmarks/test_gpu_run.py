"""The GPU run's frame. `make gpu-rehearsal` runs its stages."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu_run import __main__ as gpu_run
from benchmarks.gpu_run import fleets, kernels, trainer
from benchmarks.gpu_run.kit import ON_THE_MACHINE, ROOT, needed_by
from benchmarks.gpu_run.report import read
from benchmarks.gpu_run.stage import Stage

# Python imports it in each stage's process, and it puts stand-ins in the stages' places.
STAGES = """
import os, pathlib, subprocess, sys, time, types

def kernels(stage):
    with stage.check("wrong"):
        assert 1 == 2, "one is not two"
    with stage.check("right"):
        stage.add("figures", {"a": 1.5})

def promise(stage):
    os.abort()

def server(stage):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    stage.add("children", {"pid": child.pid})
    time.sleep(600)

def speed(stage):
    with stage.check("the report is rewritten after each stage"):
        assert '"timed out"' in pathlib.Path(os.environ["REPORT"]).read_text()

def parts(stage):
    stage.note("fine", None, 0)

def tiles(stage):
    pass

for run in (kernels, promise, server, speed, parts, tiles):
    sys.modules[f"benchmarks.gpu_run.{run.__name__}"] = types.SimpleNamespace(run=run)
"""


def run(monkeypatch, out, *flags, gpu="some GPU"):
    monkeypatch.setattr(gpu_run, "describe_machine", lambda variables: {"gpu": gpu})
    monkeypatch.setattr(gpu_run.signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(gpu_run, "_GRACE_SECONDS", 1)
    monkeypatch.setattr(sys, "argv", ["gpu_run", "--out", str(out), *flags])
    with pytest.raises(SystemExit) as end:
        gpu_run.main()
    return end.value.code


@pytest.mark.slow
def test_a_stage_that_fails_crashes_or_hangs_stops_no_other(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("REPORT", str(report := tmp_path / "report.json"))
    assert run(monkeypatch, tmp_path, "--seconds", "5", "--stages", "kernels,promise,server,speed,tiles,parts")
    stages = json.loads(report.read_text())["stages"]
    statuses = [each["status"] for each in stages.values()]
    assert statuses == ["failed", "failed", "timed out", "passed", "failed", "passed"]
    assert [bool(each["error"]) for each in stages["kernels"]["checks"]] == [True, False]
    assert stages["kernels"]["tables"] == {"figures": [{"a": 1.5}]}
    child = stages["server"]["tables"]["children"][0]["pid"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    printed = capsys.readouterr().out
    assert "one is not two" in printed and "Fatal Python error: Aborted" in printed

    assert not run(monkeypatch, tmp_path, "--stages", "speed")
    assert json.loads(report.read_text())["stages"]["kernels"] == stages["kernels"]
    assert "another machine" in run(monkeypatch, tmp_path, gpu="another GPU")


@pytest.mark.parametrize(
    "flags, message", [(["--stages", "sped"], "takes some of kernels"), ([], "torch sees no CUDA GPU. --rehearse")]
)
def test_what_cannot_run_says_why(tmp_path, flags, message):
    command = [sys.executable, "-m", "benchmarks.gpu_run", "--out", tmp_path / "out", *flags]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True, timeout=120)
    assert result.returncode and message in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("gpus, rehearses, backend", [(1, False, "gloo"), (2, False, "nccl"), (2, True, "gloo")])
def test_the_report_says_when_nccl_was_not_run(tmp_path, monkeypatch, gpus, rehearses, backend):
    monkeypatch.setattr(trainer.torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(rehearses)))
    stage = Stage(tmp_path, result := tmp_path / "result.json")
    assert trainer.choose_backend(stage) == backend
    left_out = [row["back end"] for row in read(result).get("tables", {}).get("not run", [])]
    assert left_out == ([] if backend == "nccl" else ["nccl"])


@pytest.mark.parametrize("gpus, checks, left_out", [(1, 1, ["ranks"]), (2, 2, [])])
def test_the_report_says_when_ranks_were_not_run(tmp_path, monkeypatch, gpus, checks, left_out):
    monkeypatch.setattr(fleets.torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for name in ("_check_workers", "_check_ranks"):
        monkeypatch.setattr(fleets, name, lambda stage, jobs: None)
    fleets.run(stage := Stage(tmp_path, result := tmp_path / "result.json"))
    assert len(stage.checks) == checks
    assert [row["check"] for row in read(result)["tables"].get("not run", [])] == left_out


def test_the_report_says_which_tests_were_skipped(tmp_path):
    stage, skip = Stage(tmp_path, result := tmp_path / "result.json"), ("test_a.py", 1, "Skipped: it needs three GPUs")
    kernels._Notes(stage).pytest_runtest_logreport(pytest.TestReport("ranks", skip, {}, "skipped", skip, "call"))
    assert read(result) == {"checks": [], "tables": {"not run": [{"test": "ranks", "why": "it needs three GPUs"}]}}


def test_a_trainer_that_fails_fails_its_check(tmp_path):
    with pytest.raises(AssertionError, match=r"the trainer failed: .*missing\.safetensors"):
        trainer.broadcast("", tmp_path / "missing.safetensors", "gloo", None)


def test_the_kit_follows_extras_and_stops_at_what_the_machine_has():
    needed = needed_by(["uvicorn[standard]", "xgrammar"], ON_THE_MACHINE)
    assert {"httptools", "pydantic-core", "apache-tvm-ffi"} <= needed and not needed & {"torch", "sympy", "pyyaml"}
    assert "httptools" not in needed_by(["uvicorn"])
