from pathlib import Path

from engine.model.config import ModelConfig
from engine.settings import Settings
from engine.spec.drafter import DrafterSource


def choose_drafter(settings: Settings, target: ModelConfig, target_folder: Path) -> DrafterSource:
    return DrafterSource()
