"""A model with tied embeddings, from its launch checkpoint to the training loop of docs/rl.md."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import tiny_model
from tests.disagg.weights.support import Weights, assert_serves, load, ok, receivers, refused, rows
from tests.disagg.weights.trainer import Remote, weights_of
from tests.fleet import LAUNCH_SECONDS, Command, Fleet

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLAGS = ("--prefill-workers", 0, "--threads", 1, "--max-total-tokens", 4096)


def test_a_partial_update_of_tied_launch_weights(tmp_path, edited):
    launch = tiny_model(tmp_path / "launch", tie_word_embeddings=True)
    weights = {name: value.clone() for name, value in weights_of(launch).items()}
    save_file(weights | {HEAD: weights[EMBEDDING].clone()}, file := launch / "model.safetensors")
    folder = edited(launch, {EMBEDDING: weights[EMBEDDING].flip(0), HEAD: None})
    with Fleet(launch, *FLAGS) as fleet, Remote(fleet.url) as trainer:
        before = rows(fleet)
        trainer.join()

        kept = file.rename(tmp_path / "kept")
        save_file({name: torch.zeros_like(value) for name, value in weights.items()}, file)
        trainer.send(folder, [EMBEDDING])
        refused(fleet.post("/end_weight_update"), "launch checkpoint is not the workers'", "default")
        kept.rename(file)

        assert trainer.send(folder, [EMBEDDING], weight_version="1")[0] == 200
        ok(fleet, "/end_weight_update")
        updated = Weights(folder, rows(fleet))
        assert updated.rows != before
        ok(fleet, "/begin_weight_update"), trainer.send(launch, [HEAD])
        refused(fleet.post("/end_weight_update"), HEAD, "1")
        load(fleet, folder, "2")
        assert_serves(fleet, updated, "2")

        (receiver,) = receivers(fleet)
        fleet.process.kill()
        fleet.wait_until(lambda: not receiver.is_running() or receiver.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_the_documented_loop_learns(impatient, old, tmp_path):
    script, *_ = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/rl.md").read_text(), re.DOTALL)
    (tmp_path / "loop.py").write_text(script)
    command = [sys.executable, tmp_path / "loop.py", impatient.url, old.folder, "1e-3"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert run.returncode == 0, run.stderr
    steps = re.findall(r"version (\w+): reward ([\d.]+), logprobs differ by ([\d.]+)", run.stdout)
    assert [version for version, _, _ in steps] == [str(step) for step in range(8)]
    assert float(steps[-1][1]) > float(steps[0][1])
    assert max(float(gap) for _, _, gap in steps) < 0.05  # the fleet sampled from the trainer's newest weights


def test_a_partial_update_takes_nothing_from_a_routers_checkpoint_that_is_not_its_workers(old, new):
    with tempfile.TemporaryDirectory() as sockets:
        endpoint = f"ipc://{sockets}/router"
        with (
            Command("worker", "--model-path", old.folder, "--router", endpoint, *FLAGS[2:]),
            Fleet(new.folder, "--worker-endpoint", endpoint, command="router") as fleet,
            Remote(fleet.url) as trainer,
        ):
            fleet.wait_until(lambda: fleet.get("/ready").status_code == 200, LAUNCH_SECONDS)
            trainer.join()
            ok(fleet, "/pause_generation"), trainer.send(old.folder, [EMBEDDING])
            refused(fleet.post("/continue_generation"), "launch checkpoint is not the workers'", "default")
            assert_serves(fleet, old, "default")
