import pytest

from baton.train.folder import Folder, State
from engine.errors import LaunchError


def test_a_head_whose_job_was_killed_as_it_cleaned_up_is_not_trained_over(tmp_path):
    folder = Folder(tmp_path)
    with folder.claimed():
        pass  # killed before its first save
    with folder.claimed():
        folder.save(State(kind="EAGLE3", prompts=""))
        (tmp_path / "model.safetensors").write_text("the head")
    with folder.claimed():
        (tmp_path / "baton-training/state.json").unlink()  # the first step of `finish`
    with pytest.raises(LaunchError, match="holds no unfinished job"), folder.claimed():
        pass
