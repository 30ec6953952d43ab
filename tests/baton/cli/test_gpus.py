"""The defaults on a host with GPUs."""

import os

import pytest

from baton.cli import serve, worker
from baton.options import gpus
from disagg.workers.topology import workers_on_one_host
from engine.errors import LaunchError


def pretended_count():
    print("a warning")
    return int(os.environ["TEST_GPUS"])


def parsed(monkeypatch, count, flags="", command=serve, **variables):
    """The child that counts GPUs really runs."""
    monkeypatch.setattr(gpus, "_has_driver", lambda: True)
    monkeypatch.setattr(gpus, "_ASK_TORCH", "tests.baton.cli.test_gpus:pretended_count")
    monkeypatch.setenv("TEST_GPUS", str(count))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return command.parse(["--model-path", "m", *flags.split()], variables)


def defaults_of(settings):
    return settings.cache.mem_fraction_static, settings.schedule.chunked_prefill_size


@pytest.mark.parametrize(
    "count, flags, roles",
    [
        (1, "", ["null"]),
        (2, "", ["prefill", "decode"]),
        (2, "--decode-workers 2", ["null", "null"]),
        (2, "--base-gpu-id 1", ["null"]),
        (4, "--dp-size 3", ["prefill", "decode"]),
        (4, "--tp-size 2", ["null"]),
        (3, "--tp-size 2 --prefill-tp-size 2", ["null"]),
        (4, "--tp-size 2 --prefill-tp-size 2", ["prefill", "decode"]),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(monkeypatch, count, flags, roles):
    from engine.device.cuda import choose_gpu  # late, since triton must first hear of its interpreter

    settings = parsed(monkeypatch, count, flags)
    workers = workers_on_one_host(settings)
    assert [each.fleet.disaggregation_mode for each in workers] == roles
    taken = [
        choose_gpu(each.compute, each.parallel, count)[0] + rank
        for each in workers
        for rank in range(each.parallel.ranks)
    ]
    assert len(set(taken)) == len(taken) and max(taken) < count
    assert (settings.compute.device, *defaults_of(settings)) == ("cuda", 0.9, 2048)


def test_what_the_user_sets_stays(monkeypatch):
    settings = parsed(monkeypatch, 1, "--prefill-workers 1 --mem-fraction-static 0.7", BATON_CHUNKED_PREFILL_SIZE="512")
    assert (settings.fleet.prefill_workers, *defaults_of(settings)) == (1, 0.7, 512)


def test_a_null_in_a_file_leaves_a_gpu_its_default(monkeypatch, tmp_path):
    (tmp_path / "c.yaml").write_text("mem_fraction_static:\nchunked_prefill_size: null")
    assert defaults_of(parsed(monkeypatch, 1, f"--config {tmp_path}/c.yaml")) == (0.9, 2048)


def test_a_worker_that_is_started_alone_has_the_same_defaults(monkeypatch):
    settings = parsed(monkeypatch, 1, command=worker)
    assert defaults_of(settings) == (0.9, 2048)


@pytest.mark.parametrize("count, flags", [(0, ""), (1, "--device cpu")])
def test_cpus_keep_their_own_defaults(monkeypatch, count, flags):
    settings = parsed(monkeypatch, count, flags)
    assert (settings.fleet.prefill_workers, *defaults_of(settings)) == (1, 0.7, 512)
    assert settings.compute.device != "cuda"


def test_a_count_that_fails_says_why(monkeypatch):
    with pytest.raises(LaunchError, match=r"cannot count the GPUs: ValueError: .*'many'"):
        parsed(monkeypatch, "many")


def test_torch_is_asked_rightly(monkeypatch):
    monkeypatch.setattr(gpus, "_has_driver", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.count_gpus("auto") == 0
