"""How far a trainer's logprobs lie from the server's, and why, in the training loop of docs/rl.md.

python -m benchmarks.logprob_gap --learning-rate 1e-4 --steps 4

Each step scores the server's samples in fp32 with three sets of weights, and prints the mean difference for a token:
  master    the optimizer's fp32 weights, which it also trains with
  rounded   those rounded to bf16, as the server holds them
  shuffled  the rounded ones plus what rounding took off, with random signs: as far away as master, but aimless
`arrived` is the share of the way from the checkpoint to master that the rounded weights have gone.
"""

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.servers import baton, parser_for, serving


def logprobs(model: Any, weights: Mapping[str, Tensor], prompt: list[int], outputs: Tensor) -> Tensor:
    tokens = torch.cat([torch.tensor(prompt).expand(len(outputs), -1), outputs[:, :-1]], dim=1)
    logits = torch.func.functional_call(model, dict(weights), tokens, {"logits_to_keep": outputs.shape[1]}).logits
    return logits.float().log_softmax(-1).gather(-1, outputs[..., None])[..., 0]


def shuffled(master: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (master - rounded) * (torch.randint(2, master.shape, dtype=torch.int8) * 2 - 1)


def arrived(start: Mapping[str, Tensor], master: Mapping[str, Tensor], rounded: Mapping[str, Tensor]) -> float:
    along = whole = 0.0
    for name, origin in start.items():
        way = master[name] - origin
        along, whole = along + float(((rounded[name] - origin) * way).sum()), whole + float(way.square().sum())
    return along / whole if whole else float("nan")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--autocast", action="store_true", help="also score master under bf16 autocast")
    options, flags = parser.parse_known_args()
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model_path, dtype=torch.float32)
    master = dict(model.named_parameters())
    start = {name: weight.detach().bfloat16() for name, weight in master.items()}
    optimizer = torch.optim.Adam(master.values(), lr=options.learning_rate, fused=True)
    with serving(baton(options.model_path, "--prefill-workers", "0", *flags)) as server:
        prompt = server.call("/tokenize", prompt="Once upon a time").json()["tokens"]
        for step in range(options.steps + 1):
            sampling = {"n": options.samples, "max_new_tokens": 8, "ignore_eos": True, "sampling_seed": step}
            replies = server.call("/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True).json()
            outputs = torch.tensor([reply["output_ids"] for reply in replies])
            served = torch.tensor([[row[0] for row in each["meta_info"]["output_token_logprobs"]] for each in replies])
            scores = {"master": logprobs(model, master, prompt, outputs)}
            with torch.no_grad():
                rounded = {name: weight.bfloat16().float() for name, weight in master.items()}
                if step:  # before it, all three are the checkpoint
                    aimless = {name: shuffled(master[name], rounded[name]) for name in master}
                    scores["rounded"] = logprobs(model, rounded, prompt, outputs)
                    scores["shuffled"] = logprobs(model, aimless, prompt, outputs)
                if options.autocast:
                    with torch.autocast("cpu", torch.bfloat16):
                        scores["autocast"] = logprobs(model, master, prompt, outputs)
                gaps = ", ".join(f"{name} {(each - served).abs().mean():.4f}" for name, each in scores.items())
                print(f"after {step} steps: {gaps}, arrived {arrived(start, master, rounded):.3f}", flush=True)
            if step < options.steps:
                rewards = (outputs % 2 == 0).float()
                optimizer.zero_grad()
                ((rewards.mean() - rewards) * (scores["master"] - served).exp()).mean().backward()
                optimizer.step()
                with tempfile.TemporaryDirectory() as folder:
                    model.save_pretrained(folder)
                    server.call("/update_weights_from_disk", model_path=folder)


if __name__ == "__main__":
    main()
