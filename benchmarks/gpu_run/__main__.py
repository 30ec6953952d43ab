"""Check and measure Baton on a GPU, and write DIR/report.json.

python -m benchmarks.gpu_run --out DIR [--stages A,B] [--rehearse]

Each stage is a process with a time limit, and one that fails stops no other. A report that DIR holds is added to.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_run.kit import ROOT, kit_for, unpack
from benchmarks.gpu_run.report import VERSION, read, summary, write

STAGES = (
    *("kernels", "promise", "server", "speed", "drafters", "parts", "formats", "rollouts", "tiles", "transfer"),
    "fleets",
)
SECONDS, REHEARSAL_SECONDS = 270, 1800  # for each stage; two fit a command of ten minutes
_GRACE_SECONDS = 8


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run", description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the report and each stage's log")
    parser.add_argument("--stages", default=",".join(STAGES), help="in the order to run them (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="at toy size, under Triton's interpreter, with no GPU")
    parser.add_argument("--seconds", type=int, help=f"each stage's time limit (default: {SECONDS}, on a GPU)")
    options = parser.parse_args()
    options.stages = list(dict.fromkeys(options.stages.replace(",", " ").split()))
    if not options.stages or not set(options.stages) <= set(STAGES):
        parser.error(f"--stages takes some of {', '.join(STAGES)}")
    if options.seconds is not None and options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if not (kit_for().is_dir() or find_spec("msgspec")):
        parser.error(
            f"Baton is not installed and {kit_for()} is missing. On a machine with a network, run"
            f" `make gpu-kit GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}`, and bring that folder"
        )
    return options


def environment(work: Path, rehearse: bool) -> dict[str, str]:
    # A setting left in the shell would change what is checked.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("BATON_", "TRITON_INTERP"))}
    path = [str(ROOT), str(work / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    return variables | ({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearse else {})


def run_stage(name: str, work: Path, log: Path, variables: dict[str, str], seconds: int) -> dict[str, Any]:
    result, began = work / f"{name}.json", time.monotonic()
    command = [sys.executable, "-m", "benchmarks.gpu_run.stage", name, str(work), str(result)]
    with log.open("wb") as output:
        process = psutil.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output, start_new_session=True)
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            status = "timed out"
        finally:
            _end(process)
    return read(result) | {"status": status, "seconds": round(time.monotonic() - began, 1), "log": log.name}


def _end(process: psutil.Process) -> None:
    """Its servers too, or they would keep the GPU's memory from the next stage."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, _GRACE_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


def describe_machine(variables: dict[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.gpu_run.machine"]
    try:
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=variables, timeout=SECONDS))
    except subprocess.SubprocessError:
        sys.exit("No stage was run.")


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    path, seconds = options.out / "report.json", options.seconds or (REHEARSAL_SECONDS if options.rehearse else SECONDS)
    with tempfile.TemporaryDirectory(prefix="baton-gpu-") as folder:
        unpack(kit_for(), (work := Path(folder)) / "site")
        variables = environment(work, options.rehearse)
        report = {"version": VERSION, "rehearsal": options.rehearse, "machine": describe_machine(variables)}
        try:
            earlier = read(path)
            options.out.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot use {path}: {error}")
        if earlier and any(earlier.get(key) != value for key, value in report.items()):
            sys.exit(f"{path} is of another machine, or of another kind of run: give another --out")
        stages = report["stages"] = earlier.get("stages", {})
        for name in options.stages:
            print(f"{name}: running, for {seconds} s at most", flush=True)
            stages[name] = run_stage(name, work, options.out / f"{name}.log", variables, seconds)
            write(path, report)
            print(summary(name, stages[name], options.out), flush=True)
    print("\n".join(f"{name}: {stage['status']}" for name, stage in stages.items()), f"Wrote {path}", sep="\n")
    if options.rehearse:
        print("This was a rehearsal: its times say nothing about a GPU.")
    sys.exit(any(stages[name]["status"] != "passed" for name in options.stages))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Stopped. The report has the stages that had ended.", file=sys.stderr)
        sys.exit(130)
