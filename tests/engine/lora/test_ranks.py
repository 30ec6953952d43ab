"""However a model is divided among ranks, an adapter's bits are those of one rank."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters import opened, plain_adapter, with_adapters
from tests.checkpoints import tiny_family
from tests.engines import generate, mixed_jobs, running
from tests.fleet import Fleet
from tests.served import assert_same_bits, body

JOBS = mixed_jobs(count=12, new_tokens=10)
UNEVEN = {"hidden_size": 51, "intermediate_size": 87}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, flags",
    [
        ("deepseek v3", ("--tp-size", 2)),
        ("granite 4 h", ("--tp-size", 2)),
        ("qwen3 moe", ("--dp-size", 2, "--enable-dp-attention")),
    ],
    ids=str,
)
def test_replies_are_those_of_one_rank(family, flags, tmp_path):
    model = tiny_family(tmp_path / "model", family, **{} if "granite" in family else UNEVEN)
    folders = {f"rank-{rank}": plain_adapter(model, tmp_path / str(rank), rank, rank, [""]) for rank in (2, 5, 17)}
    with running(model) as engine:
        expected = generate(engine, with_adapters(JOBS, [*(opened(engine, each) for each in folders.values()), ""]))
    paths, names = (f"{name}={folder}" for name, folder in folders.items()), [*folders, None] * 3
    # A rank that logs experts has other rows in its last layer than one that does not.
    bodies = [
        body(*job) | {"lora_path": name, "return_routed_experts": job is JOBS[0]}
        for job, name in zip(JOBS, names, strict=True)
    ]
    slots = "--max-loras-per-batch", 1 if "--dp-size" in flags else 2  # too few, so that ranks must agree on evictions
    with Fleet(model, *flags, *slots, "--prefill-workers", 0, "--lora-paths", *paths) as fleet:
        fleet.wait_until(lambda: fleet.get("/ready").status_code == 200)
        with ThreadPoolExecutor(len(bodies)) as pool:
            assert_same_bits(
                [each["meta_info"] for each in pool.map(lambda it: fleet.generate(**it), bodies)], expected
            )
        assert all(each["pages_cached"] for each in fleet.workers()), "a rank had no work"
