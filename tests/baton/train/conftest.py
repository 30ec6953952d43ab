import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Its attention is weakened: a wholly random model is too chaotic to be learnt in a few steps."""
    folder = tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=4, max_position_embeddings=96)
    weights = load_file(folder / "model.safetensors")
    weights = {name: each / 16 if "o_proj" in name else each.clone() for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(autouse=True)
def restore_torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
