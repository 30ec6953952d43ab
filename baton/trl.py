"""Lets TRL's trainers use a Baton server in place of vLLM's: `from baton.trl import patch_trl`.

Baton serves the routes that TRL generates with. What TRL takes from the vllm package is the transfer of weights, which
needs CUDA and meets through pickles, so the client here posts them instead.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import torch
from packaging.version import Version
from safetensors.torch import save
from torch import Tensor

try:
    from transformers import TrainerCallback
    from trl.generation.vllm_client import VLLMClient
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"baton.trl needs {error.name}: pip install 'baton-serve[trl]'", name=error.name
    ) from None

__all__ = ["RoundedWeights", "patch_trl"]

_PLAYED_VERSION = Version("0.32")  # the last vLLM for which TRL leaves the transfer to its client
_BUCKET_BYTES = 64 << 20
_OPEN_PROMPTS = 64  # as many connections as TRL keeps
_SEEDS = 1 << 53
_NO_LIMIT = 1 << 30  # of tokens: a reply ends with the context
_VERSION_PREFIX = "trl-"


def patch_trl(api_key: str | None = None) -> None:
    """Call it before making a trainer with `use_vllm=True` and `vllm_mode="server"`. The key is the admin's."""
    key = api_key or os.environ.get("BATON_ADMIN_API_KEY") or os.environ.get("BATON_API_KEY")
    for name in ("generation.vllm_client", "generation.vllm_generation", "trainer.grpo_trainer"):
        vars(import_module(f"trl.{name}"))["is_vllm_available"] = _is_available
    generation = vars(import_module("trl.generation.vllm_generation"))
    generation.update(VLLMClient=partial(_Client, key), LLM=_refuse_colocation)


def _is_available(min_version: str | None = None) -> bool:
    return min_version is None or Version(min_version) <= _PLAYED_VERSION


def _refuse_colocation(**options: object) -> NoReturn:
    raise ValueError('Baton is a server: set vllm_mode="server" and vllm_server_base_url')


class _Client(VLLMClient):
    def __init__(self, key: str | None, **options: Any) -> None:
        self._key, self._updates = key, 0
        super().__init__(**options)

    def check_server(self, *arguments: Any, **options: Any) -> None:
        """TRL calls this between making its session and first using it. It would wait for ever on a 404."""
        self.base_url = self.base_url.rstrip("/").removesuffix("/v1")
        if self._key:
            self.session.headers["Authorization"] = f"Bearer {self._key}"
        super().check_server(*arguments, **options)

    def generate(self, prompts: Any, features: Any = None, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """Gives each prompt a seed from torch's generator, which the trainer seeds, and restores from a checkpoint.

        One seed for all would give a repeated prompt the same noise at every step, and none would not repeat a run.
        """
        given, generate = options.pop("generation_kwargs", None) or {}, super().generate
        if given.get("max_tokens", options.get("max_tokens", 0)) is None:  # /v1/completions would take that for 16
            given = given | {"max_tokens": _NO_LIMIT}

        def ask(prompt: Any, drawn: int) -> dict[str, Any]:
            seed = (drawn + (given.get("seed") or 0)) % _SEEDS
            return generate([prompt], generation_kwargs=given | {"seed": seed}, **options)

        with ThreadPoolExecutor(_OPEN_PROMPTS) as pool:
            parts = list(pool.map(ask, prompts, torch.randint(_SEEDS, (len(prompts),), device="cpu").tolist()))
        return {name: rows and [row for part in parts for row in part[name]] for name, rows in parts[0].items()}

    def update_named_params(self, metadata: object, named_params: Iterable[tuple[str, Tensor]]) -> None:
        """If this fails midway, the update is never ended, and so none of it is served."""
        self._updates += 1
        self._post(f"{self.base_url}/begin_weight_update")
        for bucket in _buckets(named_params):
            self._post(
                f"{self.base_url}/update_weights_from_tensor",
                params={"weight_version": f"{_VERSION_PREFIX}{self._updates}"},
                headers={"Content-Type": "application/octet-stream"},
                data=save(bucket),
            )
        self._post(f"{self.base_url}/end_weight_update")

    def load_lora_adapter(self, lora_name: str, lora_path: str) -> None:
        """TRL sends no base weights with an adapter, so it would sample from one model and train another."""
        version = self._get(f"{self.base_url}/get_weight_version")["weight_version"]
        if version.startswith(_VERSION_PREFIX):
            raise RuntimeError(
                f"the server has another run's weights ({version}), not this adapter's base model: restart it with "
                "--fresh, or post the base model and a new weight_version to /update_weights_from_disk"
            )
        super().load_lora_adapter(lora_name, lora_path)

    def image_features(self, images: list[Any], *arguments: Any, **options: Any) -> list[Any]:
        if any(images):
            raise ValueError("Baton takes no images")
        return [None] * len(images)

    def init_communicator(self, device: object = None) -> None:
        """There is no group to join."""

    def reset_prefix_cache(self) -> None:
        """Pages of other weights never match."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""


def _buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket, size = {}, 0
    for name, tensor in tensors:
        if tensor.dtype == torch.float32 and torch.equal(half := tensor.bfloat16(), tensor):
            tensor = half  # the same values in half the bytes
        # A copy, since a sharded trainer frees what it has gathered, and safetensors refuses shared memory.
        bucket[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


class RoundedWeights(TrainerCallback):
    """Makes an fp32 trainer compute with the bf16 values that the server holds, while its optimizer loses no bit.

    What rounding takes off is kept in the optimizer's state, and so in its checkpoints.
    """

    @torch.no_grad()
    def on_pre_optimizer_step(self, *arguments: Any, **parts: Any) -> None:
        for weight, state in parts["optimizer"].state.items():
            if (remainder := state.get("remainder")) is not None:
                weight += remainder

    @torch.no_grad()
    def on_optimizer_step(self, *arguments: Any, **parts: Any) -> None:
        optimizer = parts["optimizer"]
        for weight in (each for group in optimizer.param_groups for each in group["params"]):
            # An optimizer sets up a weight's state only if that is empty.
            if weight.dtype == torch.float32 and (weight.grad is not None or optimizer.state.get(weight)):
                rounded, state = weight.bfloat16(), optimizer.state[weight]
                state["remainder"] = torch.sub(weight, rounded, out=state.get("remainder"))
                weight.copy_(rounded)
