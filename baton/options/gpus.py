"""The defaults that differ on GPUs. The router imports no torch, so it asks a child how many there are."""

import ctypes
import os
from importlib import import_module

from baton.options import Given
from engine.errors import LaunchError
from engine.limits import GPU_DEFAULTS
from engine.process.child import Child
from engine.settings import Settings

_ASK_TORCH = f"{__name__}:_ask_torch"
_SECONDS = 300


def settings_for_this_host(given: Given) -> Settings:
    settings = given.settings()
    if not (gpus := count_gpus(settings.compute.device)):
        return settings
    # A model that its decode ranks divide may not fit a prefill worker of one rank.
    fits = settings.parallel.group_size == 1 or "prefill_tp_size" in given.values
    spare = gpus - settings.compute.base_gpu_id - settings.fleet.decode_workers * settings.parallel.ranks
    defaults = GPU_DEFAULTS | {"prefill_workers": int(fits and spare >= settings.fleet.prefill_tp_size)}
    return given.with_defaults(defaults).settings().replace(device="cuda")


def count_gpus(device: str) -> int:
    """Those that workers with this --device will use. Triton's interpreter stands for one."""
    if device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return 1
    if device not in ("auto", "cuda") or not _has_driver():
        return 0
    child = Child("GPU count", _ASK_TORCH, preload=["torch"])
    if not child.has_ended(within=_SECONDS) or "result" not in child.news:
        problem = child.cause if child.has_ended() else f"no answer in {_SECONDS} s"
        raise LaunchError(f"cannot count the GPUs: {problem}. See nvidia-smi, or use --device cpu")
    return child.news["result"]


def _ask_torch() -> int:
    cuda = import_module("torch").cuda
    return cuda.device_count() if cuda.is_available() else 0


def _has_driver() -> bool:
    """Without one, the seconds that torch takes to import are spared."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
