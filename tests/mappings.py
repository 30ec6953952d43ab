"""What a process has mapped."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from engine.machine.shared_files import SharedFiles


class Mapping(NamedTuple):
    addresses: range
    access: str
    inode: int
    path: str


def mappings(pid="self"):
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        addresses, access, _, _, inode, *path = line.split(maxsplit=5)
        yield Mapping(range(*(int(each, 16) for each in addresses.split("-"))), access, int(inode), "".join(path))


def mapping_at(tensor):
    return next(each for each in mappings() if tensor.data_ptr() in each.addresses)


def packed_files(pid):
    """The inode of each shared matrix."""
    return {each.inode for each in mappings(pid) if Path(each.path).parent == SharedFiles().folder}


def open_files(folder, pid="self"):
    """The status of each file in the folder that the process has open, by inode. They need no name."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().parent == folder:
                found[link.stat().st_ino] = link.stat()
    return found
