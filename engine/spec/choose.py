"""From the speculation settings to a drafter that fits the target."""

from pathlib import Path

from engine.errors import LaunchError
from engine.parts.spec import ModelSpec
from engine.settings import SpeculationSettings
from engine.spec.drafter import DrafterSource
from engine.spec.head_layout import read_head, read_own_head
from engine.spec.heads import HeadSource
from engine.spec.ngram import NgramSource
from engine.spec.standalone import StandaloneSource
from engine.weights.checkpoint import OnRead
from engine.weights.files import draft_folder


def choose_drafter(
    settings: SpeculationSettings, target: ModelSpec, target_folder: Path, on_read: OnRead = lambda numbers: None
) -> DrafterSource:
    algorithm, steps = settings.speculative_algorithm, settings.draft_steps
    if algorithm is None:
        return DrafterSource()
    if algorithm == "NGRAM":
        return NgramSource(steps)
    path = settings.speculative_draft_model_path
    folder = draft_folder(path) if path else target_folder
    if settings.drafts_from_target:
        return HeadSource(steps, read_own_head(folder, target, on_read))
    if algorithm == "STANDALONE":
        return StandaloneSource(steps, folder, target, target_folder, on_read)
    layout = read_head(folder, target, on_read)
    if layout.kind != ("multi-layer EAGLE" if settings.enable_multi_layer_eagle else algorithm):
        flags = "EAGLE --enable-multi-layer-eagle" if layout.kind == "multi-layer EAGLE" else f"{layout.kind} alone"
        raise LaunchError(f"{folder} holds a head of the kind {layout.kind}: use --speculative-algorithm {flags}")
    return HeadSource(steps, layout)
