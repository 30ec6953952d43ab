"""From the speculation settings to a drafter that fits the target."""

from pathlib import Path

from engine.budget import suffix_bytes
from engine.errors import LaunchError
from engine.parts.cache_layout import cache_layout
from engine.parts.spec import ModelSpec
from engine.settings import SpeculationSettings
from engine.spec.dflash import DFlashSource
from engine.spec.drafter import DrafterSource
from engine.spec.eagle import EagleSource
from engine.spec.head_layout import own_head, read_head
from engine.spec.standalone import StandaloneSource
from engine.spec.suffix import SuffixSource
from engine.weights.checkpoint import Checkpoint, OnRead
from engine.weights.drafter_tensors import COPIES
from engine.weights.files import draft_folder


def choose_drafter(
    settings: SpeculationSettings, target: ModelSpec, target_folder: Path, on_read: OnRead = lambda numbers: None
) -> DrafterSource:
    algorithm, steps = settings.speculative_algorithm, settings.draft_steps
    if algorithm is None:
        return DrafterSource()
    if settings.drafts_from_text:
        return SuffixSource(steps, suffix_bytes(settings), bool(cache_layout(target).state))
    path = settings.speculative_draft_model_path
    folder = draft_folder(path) if path else target_folder
    if algorithm == "STANDALONE":
        return StandaloneSource(steps, folder, target, target_folder, on_read)
    checkpoint = Checkpoint(folder, on_read)
    if settings.drafts_from_target:
        layers = tuple(target.prediction_layers)
        checkpoint.drop(lambda name: not target.naming.ours(name).startswith(layers) or name.endswith(COPIES))
        if not checkpoint.shapes:
            raise LaunchError(f"{folder} has no multi-token prediction layers that NEXTN can draft with")
        return EagleSource(steps, own_head(target), checkpoint, "layers")
    layout = read_head(folder, checkpoint.shapes, target)
    if layout.kind != ("multi-layer EAGLE" if settings.enable_multi_layer_eagle else algorithm):
        flags = "EAGLE --enable-multi-layer-eagle" if layout.kind == "multi-layer EAGLE" else f"{layout.kind} alone"
        raise LaunchError(f"{folder} holds a head of the kind {layout.kind}: use --speculative-algorithm {flags}")
    if layout.mask_block:
        return DFlashSource(steps, layout, checkpoint)
    return EagleSource(steps, layout, checkpoint, "head")
