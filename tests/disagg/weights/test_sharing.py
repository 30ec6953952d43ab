"""The workers of a host hold one copy of the weights: at launch, after an update and after a restart."""

import os
import secrets
import signal

from engine.machine.shared_files import SharedFiles
from tests.checkpoints import tiny_model
from tests.engines import mixed_jobs, replies_of
from tests.fleet import LAUNCH_SECONDS, Fleet
from tests.mappings import open_files, packed_files
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, served

JOBS = mixed_jobs(count=4, new_tokens=8)
FOLDER = SharedFiles().folder
MATRICES = 2 + 2 * 4  # in a tiny model


def unique_model(folder):
    """No other process on this host holds its matrices."""
    return tiny_model(folder, seed=secrets.randbits(62))


def pids(fleet):
    return {worker["pid"] for worker in fleet.workers() if worker["state"] == "ready"}


def the_one_copy(fleet):
    first, second = map(packed_files, pids(fleet))
    assert first == second
    assert all(open_files(FOLDER, pid).keys() == first for pid in pids(fleet))  # so no earlier file is held
    return first


def test_workers_share_the_target_and_the_drafter_for_as_long_as_they_live(tmp_path):
    old, new, draft = (unique_model(tmp_path / name) for name in ("old", "new", "draft"))
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}
    before, after = (replies_of(model, JOBS, disable_weight_sharing=True) for model in (old, new))
    with Fleet(old, *ALL_REMOTE, *as_flags(drafter)) as fleet:
        launched = the_one_copy(fleet)
        assert len(launched) == 2 * MATRICES
        assert_same_bits(served(fleet, JOBS), before)

        assert fleet.post("/update_weights_from_disk", {"model_path": str(new)}).status_code == 200
        updated = the_one_copy(fleet)
        assert len(updated - launched) == len(launched - updated) == MATRICES
        assert_same_bits(served(fleet, JOBS), after)

        os.kill(victim := min(pids(fleet)), signal.SIGKILL)
        fleet.wait_until(lambda: len(pids(fleet) - {victim}) == 2, LAUNCH_SECONDS)
        assert the_one_copy(fleet) == updated
        assert_same_bits(served(fleet, JOBS), after)

        family = fleet.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none cleans up after another
            for process in family:
                process.send_signal(number)
        assert not updated & {entry.inode() for entry in os.scandir(FOLDER)}
