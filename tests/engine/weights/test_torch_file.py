"""What torch.save writes is read as data, and never unpickled."""

import pickle
import random
import zipfile
from collections import Counter
from fractions import Fraction

import pytest
import torch

from engine.errors import LaunchError
from engine.weights.checkpoint import list_file
from engine.weights.torch_file import read_torch_file


@pytest.fixture(autouse=True)
def no_unpickler(monkeypatch):
    for owner, name in ((torch, "load"), (pickle, "Unpickler"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("a file was unpickled"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pytorch_model.bin"


def read(path):
    return {name: reader() for name, _, reader in list_file(path)}


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_come_back_as_they_were_saved(path, protocol):
    saved, whole = torch.nn.Linear(3, 2).state_dict(), torch.randn(6, 8)
    saved |= {"view": whole[1:4, ::2], "transposed": whole.T, "scalar": whole[2, 3], "empty": torch.empty(0, 3)}
    saved |= {"parameter": torch.nn.Parameter(whole), **{f"many.{n}": whole + n for n in range(300)}}
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool):
        saved[str(dtype)] = whole.abs().to(dtype)
    torch.save(saved, path, pickle_protocol=protocol)
    torch.testing.assert_close(read(path), dict(saved), rtol=0, atol=0)


def test_a_head_that_was_saved_on_a_gpu_loads(path):
    torch.save({"a": torch.arange(4.0)}, path)
    rewrite(path, lambda data: data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"))
    assert b"cuda:0" in path.read_bytes() and read(path)["a"].tolist() == [0, 1, 2, 3]


def test_names_that_share_a_storage_are_one_mapping_of_the_file(path):
    torch.save(dict.fromkeys("ab", torch.ones(1 << 16)), path)
    a, b = read(path).values()
    with open("/proc/self/maps") as maps:
        (span,) = (line.split()[0] for line in maps if str(path) in line)
    start, end = (int(each, 16) for each in span.split("-"))
    assert start <= a.data_ptr() == b.data_ptr() < end


def test_a_training_job_of_the_first_release_is_read(path):
    layer = torch.nn.Linear(3, 2)
    adam = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    adam.step()
    saved = {
        "student": dict(layer.state_dict()),
        "adam": adam.state_dict(),
        "momenta": [torch.ones(2)],
        "steps": 1 << 40,
    }
    torch.save(saved, path)
    loaded = read_torch_file(path)
    assert loaded["adam"].pop("param_groups") == saved["adam"].pop("param_groups")
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": Fraction(1, 2)}, "fractions.Fraction"),
        ({"a": Counter()}, "collections.Counter"),  # which torch's own restricted unpickler would build
        ({"a": torch.ones(1).to_sparse()}, "only plain tensors"),
        ({"a": torch.ones(1)._neg_view()}, "more than plain tensors"),
        ({"model": {"a": torch.ones(1)}, "epoch": 1}, "state_dict"),
        ([torch.ones(1)], "no dict"),
        ({"a": torch.ones(1).expand(1 << 20, 1 << 20)}, "repeats its numbers"),
    ],
)
def test_anything_but_named_tensors_is_refused(path, value, cause):
    torch.save(value, path)
    with pytest.raises(LaunchError, match=cause):
        list_file(path)


def test_a_tensor_cannot_reach_past_its_storage(path):
    torch.save({"a": torch.ones(77), "b": torch.ones(99)}, path)
    rewrite(path, lambda data: data.replace(b"KM", b"KN"))  # 77 becomes 78
    with pytest.raises(LaunchError, match="damaged"):
        list_file(path)


def test_a_damaged_file_is_refused_with_its_name(path):
    torch.save({"a": torch.ones(2, 3), "b": torch.ones(4)}, path)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0

    def damaged(data):
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(1) + data[at + 1 :]

    for trial in range(600):
        path.unlink()  # an earlier trial may still have it mapped
        path.write_bytes([whole, damaged(whole), whole[: rng.randrange(len(whole))]][trial % 3])
        if trial % 3 == 0:
            rewrite(path, damaged)
        try:
            list_file(path)
        except LaunchError as error:
            refused += str(path) in str(error)
    assert refused > 350
