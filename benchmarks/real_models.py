"""Real checkpoints beside transformers: the error of each logprob against float32, and a greedy chat reply.

python -m benchmarks.real_models [MODEL ...]

It fails if Baton is further from float32, on average, than transformers in bfloat16 is.
"""

import sys
from contextlib import closing
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from engine.assemble import Engine, assemble
from engine.request import Request, RequestOutput, SamplingParams
from engine.settings import Settings
from engine.weights.files import model_folder

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
_QUESTION = "What is the capital of Australia? Answer in one sentence."
_REPLY_TOKENS = 24


def main() -> int:
    parser = parser_for(__doc__, None)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=128, help="of Python's reference manual, to score")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    header("Model", "Mean error", "transformers in bfloat16", "Reply")
    return sum(not _compare(model, options.tokens, options.device) for model in options.models)


def _compare(model: str, tokens: int, device: str) -> bool:
    folder = model_folder(model)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.encode(topics["execmodel"])[:tokens]
    messages, options = [{"role": "user", "content": _QUESTION}], {"add_generation_prompt": True, "return_dict": False}
    chat = tokenizer.apply_chat_template(messages, enable_thinking=False, **options)
    room = tokens + len(chat) + 2 * _REPLY_TOKENS
    with closing(assemble(Settings.of(model_path=str(folder), device=device, max_total_tokens=room))) as engine:
        scored = _run(engine, text, SamplingParams(0, score_from=1))
        stops = engine.config.eos_token_ids
        outputs = _run(engine, chat, SamplingParams(_REPLY_TOKENS, temperature=0, stop_token_ids=stops))
    del engine
    ours = torch.tensor([score.logprob for output in scored for score in output.scores])
    reply = tokenizer.decode([token.id for output in outputs for token in output.tokens], skip_special_tokens=True)
    truth, rounded = (_theirs(str(folder), text, dtype) for dtype in (torch.float32, torch.bfloat16))
    our_error, their_error = ((each - truth).abs().mean().item() for each in (ours, rounded))
    row(model, f"{our_error:.4f}", f"{their_error:.4f}", repr(reply))
    return our_error <= their_error


def _run(engine: Engine, prompt: list[int], params: SamplingParams) -> list[RequestOutput]:
    engine.scheduler.add(Request("only", prompt, len(prompt), params))
    outputs: list[RequestOutput] = []
    while engine.loop.step():
        outputs += engine.scheduler.take_outputs()
    return outputs


class _SumsInFloat32(TorchFunctionMode):
    """What a bfloat16 product is. torch's own is many times slower on a processor without the instructions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            wide: list[Any] = [None if each is None else each.float() for each in args]
            return func(*wide).to(args[0].dtype)
        return func(*args, **kwargs or {})


@torch.no_grad()
def _theirs(folder: str, text: list[int], dtype: torch.dtype) -> Tensor:
    plain: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain)
    with _SumsInFloat32():
        logprobs: Tensor = model(torch.tensor([text]), use_cache=False).logits[0].float().log_softmax(-1)
    return logprobs[range(len(text) - 1), text[1:]]


if __name__ == "__main__":
    sys.exit(main())
