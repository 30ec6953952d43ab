import json

import pytest
import torch
from safetensors.torch import save_file

from engine.errors import LaunchError
from engine.weights.checkpoint import Checkpoint


def test_a_tensor_in_two_files_comes_from_the_indexed_one_or_stops_the_launch(tmp_path):
    for number in (1, 2):
        save_file({name: torch.tensor([number]) for name in "ab"}, tmp_path / f"{number}.safetensors")
    with pytest.raises(LaunchError, match=r"is in both .*1\.safetensors and .*2\.safetensors"):
        Checkpoint(tmp_path)
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [Checkpoint(tmp_path).tensor(name, 1).item() for name in "ab"] == [1, 2]
