"""Devices share packed matrices, whatever happens to the processes that pack them."""

import errno
import os
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch

from engine.device.cpu import CpuDevice, arena
from engine.machine.shared_files import SharedFiles
from tests.mappings import mapping_at, open_files

WEIGHT = (torch.arange(1100 * 2048).view(1100, 2048) % 251).bfloat16()  # two huge pages and a bit

# Stops itself when half of the matrix is written, and at the end says which file it maps.
PACKER = """
import os, pathlib, signal, sys
from engine.device.cpu.arena import Arena, reserve
from engine.machine.shared_files import SharedFiles
from tests.mappings import mapping_at

place, half = reserve(int(sys.argv[2])), int(sys.argv[2]) // 2
writers = [
    lambda: (place[:half].fill_(7), os.kill(os.getpid(), signal.SIGSTOP)), lambda: place[half:].fill_(7)
]
Arena(SharedFiles(pathlib.Path(sys.argv[1])), 1).put(place, lambda: "sevens", writers)
print(mapping_at(place).inode, bool((place == 7).all()), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def files(tmp_path):
    return SharedFiles(tmp_path)


@pytest.fixture
def new_device(files, tmp_path):
    with ExitStack() as cleanup:

        def new(**options):
            device = CpuDevice(2, busy_flags=tmp_path / "flags", **{"files": files, **options})
            cleanup.callback(device.close)
            return device

        yield new


def inodes(files):
    return set(open_files(files.folder))


@pytest.mark.parametrize("quantized", [False, True])
def test_devices_map_one_read_only_file_that_outlives_its_packer(new_device, files, quantized):
    first, second = (new_device(quantized=quantized, files=SharedFiles(files.folder.parent)) for _ in range(2))
    ours, theirs = first.pack(WEIGHT).data, second.pack(WEIGHT.float()).data
    private = new_device(quantized=quantized, files=None).pack(WEIGHT).data
    assert {mapping_at(ours).inode} == {mapping_at(theirs).inode} == inodes(files)
    assert mapping_at(ours).access == mapping_at(theirs).access == "r--s" and mapping_at(private).access == "rw-p"
    first.close()
    assert torch.equal(theirs, private) and len(inodes(files)) == 1
    assert mapping_at(new_device(quantized=quantized).pack(WEIGHT).data).inode == mapping_at(theirs).inode


def test_the_last_device_to_close_leaves_nothing(new_device, files):
    devices = new_device(), new_device(), new_device(files=SharedFiles(files.folder.parent))
    assert len({mapping_at(device.pack(WEIGHT).data).inode for device in devices}) == 1
    for device in devices:
        device.close()
    assert not inodes(files) and not list(files.folder.iterdir())


def test_other_bytes_shapes_and_layouts_get_other_files(new_device, files):
    device, changed, (gate, up) = new_device(), WEIGHT.clone(), WEIGHT.chunk(2)
    changed[-1, -1] += 1
    for sources in [(WEIGHT,), (changed,), (WEIGHT.view(2048, 1100),), (gate,), (gate, up), (up, gate)]:
        device.pack(*sources)
    new_device(quantized=True).pack(WEIGHT)
    assert len(inodes(files)) == 7


def test_a_replaced_matrix_keeps_its_addresses_and_leaves_other_devices_alone(new_device, files):
    first, second, private = new_device(), new_device(), new_device(files=None)
    ours, theirs = first.pack(WEIGHT), second.pack(WEIGHT)
    assert first.pack(-WEIGHT, into=ours).data.data_ptr() == ours.data.data_ptr()
    assert torch.equal(ours.data, private.pack(-WEIGHT).data) and torch.equal(theirs.data, private.pack(WEIGHT).data)
    second.pack(-WEIGHT, into=theirs)
    assert {mapping_at(ours.data).inode} == {mapping_at(theirs.data).inode} == inodes(files)


@contextmanager
def frozen_packer(files, size):
    command = [sys.executable, "-c", PACKER, str(files.folder.parent), str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("fate", ["killed", "thawed"])
def test_a_packer_that_stops_half_way_harms_nobody_and_leaves_nothing(files, fate):
    place, ours = arena.reserve(5 << 20), arena.Arena(files, 1)
    with frozen_packer(files, len(place)) as packer:
        if fate == "killed":
            packer.kill()
            packer.wait()
        ours.put(place, lambda: "sevens", [lambda: place.fill_(7)])
        assert (place == 7).all() and inodes(files) == {mapping_at(place).inode}
        if fate == "thawed":
            packer.send_signal(signal.SIGCONT)
            assert select.select([packer.stdout], [], [], 60)[0]
            assert packer.stdout.readline().split() == [str(mapping_at(place).inode), "True"]
        ours.close()
    assert not inodes(files) and not any(path.stat().st_size for path in files.folder.iterdir())
    arena.Arena(files, 1)
    assert not files.has("sevens") and not list(files.folder.iterdir())


@pytest.mark.timeout(120)
def test_a_frozen_holder_is_waited_for_once_and_lends_again_when_it_wakes(files, monkeypatch):
    with frozen_packer(files, 100) as holder:
        holder.send_signal(signal.SIGCONT)
        assert select.select([holder.stdout], [], [], 60)[0]
        holder.send_signal(signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(holder.pid, os.WUNTRACED)[1])
        questions, send = [], socket.send_fds
        monkeypatch.setattr(socket, "send_fds", lambda *arguments: questions.append(send(*arguments)))
        assert [files.has("sevens") for _ in range(5)] == [False] * 5 and len(questions) == 1
        holder.send_signal(signal.SIGCONT)
        while not files.has("sevens"):
            assert holder.poll() is None


def test_more_matrices_than_the_usual_limit_on_open_files_are_shared(files):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    ours = arena.Arena(files, 1)
    try:
        for index in range(1100):
            ours.put(arena.reserve(100), str(index).__str__, [])
        assert len(inodes(files)) == 1100
        with socket.socket() as later:
            assert later.fileno() < 1024  # `select` takes no higher
    finally:
        ours.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_source_that_changes_while_it_is_packed_is_not_shared(files):
    place, digests = arena.reserve(100), iter(["before", "after"])
    arena.Arena(files, 1).put(place, digests.__next__, [lambda: place.fill_(7)])
    assert (place == 7).all() and not inodes(files)


def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("fault", ["small", "filled meanwhile", "missing", "open to others", "a link", "another's"])
def test_without_a_usable_folder_the_copy_is_private(new_device, files, tmp_path, monkeypatch, caplog, fault):
    if fault == "small":
        monkeypatch.setattr(files, "room", lambda: 1 << 20)
    elif fault == "filled meanwhile":
        monkeypatch.setattr(os, "posix_fallocate", no_space)
    elif fault == "missing":
        files.folder = tmp_path / "no" / "such"
    elif fault == "a link":
        (tmp_path / "elsewhere").mkdir(mode=0o700)
        files.folder.symlink_to(tmp_path / "elsewhere")
    elif fault == "open to others":
        files.folder.mkdir()
        files.folder.chmod(0o770)
    else:
        files.folder.mkdir(mode=0o700)
        monkeypatch.setattr(os, "getuid", lambda: files.folder.stat().st_uid + 1)
    device, expected = new_device(), new_device(files=None).pack(WEIGHT).data
    for data in (device.pack(WEIGHT).data, device.pack(WEIGHT, into=device.pack(-WEIGHT)).data):
        assert torch.equal(data, expected) and mapping_at(data).access == "rw-p"
    assert caplog.text.count("keeping a private copy") == 1 and not list(files.folder.glob("*"))


def test_only_this_user_can_read_the_files(new_device, files):
    new_device().pack(WEIGHT)
    statuses = files.folder.stat(), *open_files(files.folder).values()
    assert [stat.S_IMODE(each.st_mode) for each in statuses] == [0o700, 0o400]
