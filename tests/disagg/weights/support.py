"""Tells which weights a fleet serves by what it generates."""

from dataclasses import dataclass
from pathlib import Path

from tests.disagg.weights.trainer import PROMPT, weights_of
from tests.processes import named

LONG = {"max_position_embeddings": 65536}  # room for a request that is still running when a test needs it to be
POOL = ("--max-total-tokens", 66000, "--threads", 1)


def sample(fleet, tokens=12, **fields):
    sampling = {"max_new_tokens": tokens, "sampling_seed": 7, "ignore_eos": True}
    return fleet.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **fields)


def rows(fleet):
    return sample(fleet)["meta_info"]["output_token_logprobs"]


@dataclass
class Weights:
    folder: Path
    rows: list  # from a fresh server on them

    @property
    def names(self):
        return list(weights_of(self.folder))


def ok(fleet, path, body=None):
    response = fleet.post(path, body)
    assert response.status_code == 200 and response.json()["success"], response.text
    return response.json()


def refused(response, reason, version):
    status, reply = response if isinstance(response, list) else (response.status_code, response.json())
    assert (status, reply["success"], reply["weight_version"]) == (400, False, version), reply
    assert reason in reply["message"], reply


def load(fleet, folder, version):
    return ok(fleet, "/update_weights_from_disk", {"model_path": str(folder), "weight_version": version})


def assert_serves(fleet, weights, version):
    info = sample(fleet)["meta_info"]
    assert (info["output_token_logprobs"], info["weight_version"]) == (weights.rows, version), info
    assert {worker["weight_version"] for worker in fleet.workers()} == {version}


def announcement(folder, names, group="trainer"):
    weights = weights_of(folder)
    shapes = [list(weights[name].shape) for name in names]
    return {"names": names, "dtypes": ["bfloat16"] * len(names), "shapes": shapes, "group_name": group}


def receivers(fleet):
    return named("receiver", fleet.processes())


def holds_one_copy(store):
    return [path.suffix for path in sorted(store.iterdir())] == [".kept", ".safetensors"]
