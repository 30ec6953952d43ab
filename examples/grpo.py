"""Teaches a model to swap two words with TRL's GRPO, with Baton as the rollout server: python examples/grpo.py

It needs the extra `trl`, starts its own server, and leaves its figures and a plot in --out. See docs/trl.md.
"""

import argparse
import hashlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path

import requests
from datasets import Dataset
from matplotlib.figure import Figure
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from baton.trl import RoundedWeights, patch_trl

WORDS = """cat dog sun hat pen cup box key map egg fox bus car bed toy leg arm ice tea sky sea gold tree fish bird milk
rain star moon book door road ship king salt wind fire snow rock sand cake rice wolf bear ring bell wall farm"""
UNSEEN_WORDS = "horse apple river chair bread stone cloud house train glass paper mouse"
GAP = "sampling/sampling_logp_difference/mean"


def problems(words, count):
    pairs = random.Random(0).sample(list(permutations(words.split(), 2)), count)
    return Dataset.from_list([{"prompt": f"Swap: {a}, {b} ->", "answer": [b, a]} for a, b in pairs])


def words_in_place(completions, answer, **columns):
    """The reward: a half for each of the two words that is in its place."""
    written = [re.findall(r"\w+", text) for text in completions]
    return [sum(map(str.__eq__, words, right)) / 2 for words, right in zip(written, answer, strict=True)]


def evaluate(trainer):
    """The share of greedy replies with both words in place, on words that training never shows."""
    held_out, generation = problems(UNSEEN_WORDS, 64), trainer.vllm_generation
    generation.sync_weights()
    replies = generation.vllm_client.generate(list(held_out["prompt"]), temperature=0, max_tokens=3)
    texts = trainer.processing_class.batch_decode(replies["completion_ids"])
    return words_in_place(texts, held_out["answer"]).count(1) / len(texts)


def digest_rollouts(trainer):
    """Gives a hash that takes in every token and logprob that the trainer gets."""
    digest, generate = hashlib.sha256(), trainer.vllm_generation.generate

    def noting(**request):
        digest.update(json.dumps(rollouts := generate(**request)).encode())
        return rollouts

    trainer.vllm_generation.generate = noting
    return digest


@contextmanager
def serving(model, folder, log_path):
    """Two workers, and a state of their own so that no run starts from another's weights."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --prefill-workers 0 --decode-workers 2 --max-total-tokens 8192".split()
    command = [sys.executable, "-m", "baton", "serve", "--model-path", model, "--state-store", folder.as_uri(), *flags]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while "Ready at" not in log_path.read_text():
                if server.poll() is not None:
                    sys.exit(log_path.read_text())
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def counter(url, name):
    page = requests.get(f"{url}/metrics", timeout=60).text
    return int(sum(map(float, re.findall(rf"^baton_{name}_total\S* (\S+)", page, re.MULTILINE))))


def kill_a_busy_worker(url, session):
    """Waits until replies have begun, and kills a worker that is making some of them."""
    before = counter(url, "generated_tokens")
    while True:
        workers = session.get(f"{url}/server_info", timeout=60).json()["workers"]
        busy = [each for each in workers if each["running"]]
        if busy and (tokens := counter(url, "generated_tokens") - before):
            os.kill(busy[0]["pid"], signal.SIGKILL)
            print(f"killed {busy[0]['id']}, which ran {busy[0]['running']} requests, after {tokens} tokens", flush=True)
            return
        time.sleep(0.01)


class Progress(TrainerCallback):
    def __init__(self, kill_at, killer):
        self.kill_at, self.killer, self.steps = kill_at, killer, []

    def on_step_begin(self, args, state, control, **parts):
        if state.global_step + 1 == self.kill_at:
            self.killer.start()

    def on_log(self, args, state, control, logs, **parts):
        if "reward" in logs:
            self.steps.append({"step": state.global_step, "reward": logs["reward"], "gap": logs[GAP]})
            print("step {step}: reward {reward:.2f}, logprobs differ by {gap:.4f}".format(**self.steps[-1]), flush=True)


def plot(steps, path):
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    titles = {"reward": "Mean reward", "gap": "Logprob gap, trainer to Baton"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot([each["step"] for each in steps], [each[name] for each in steps], marker=".")
        axes.set(title=title, xlabel="Step", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, dpi=100)


def train(options, url, folder):
    patch_trl()
    config = GRPOConfig(
        output_dir=str(folder),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=3,
        # For a CPU, where bf16 can be slow, memory is cheap, and TRL's padding to 128 tokens would be most of the work.
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(options.model, words_in_place, config, problems(WORDS, 2048))
    session = trainer.vllm_generation.vllm_client.session
    progress = Progress(options.kill_at, threading.Thread(target=kill_a_busy_worker, args=(url, session), daemon=True))
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(progress)
    if not options.master_weights:
        trainer.add_callback(RoundedWeights())

    digest, before = digest_rollouts(trainer), evaluate(trainer)
    trainer.train()
    results = {"held_out_before": before, "held_out_after": evaluate(trainer), "failovers": counter(url, "failovers")}
    return results | {"rollouts": digest.hexdigest()[:16]}, progress.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill a worker while it makes this step's rollouts")
    parser.add_argument("--master-weights", action="store_true", help="compute with unrounded weights, to see the gap")
    parser.add_argument("--out", type=Path, default=Path("grpo-run"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with serving(options.model, folder / "state", options.out / "server.log") as url:
            results, steps = train(options, url, folder / "trainer")
    (options.out / "results.json").write_text(json.dumps(results | {"steps": steps}, indent=1))
    plot(steps, options.out / "reward.png")
    print(*(f"{name}: {value}" for name, value in results.items()), sep="\n")


if __name__ == "__main__":
    main()
