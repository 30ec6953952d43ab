"""A store that version 1 of the page format wrote is still read: its names, keys, files and records."""

import shutil
from pathlib import Path

from disagg.tiers.folder_store import FolderStore
from disagg.tiers.stored_pages import Chain, StoredPages
from engine.cache.pages import chain_next, chain_start
from engine.identity import Identity

WRITTEN = Path(__file__).parent / "kv-store-1"
IDENTITY = Identity(2, "cpu", "bfloat16", 2, "model", "none", "grammars", "weights").digest
KV, SNAPSHOT = bytes(range(32)), b"snapshot"


def pages_in(folder):
    first = chain_next(chain_start(IDENTITY, "salt"), [1, 2])
    pages = StoredPages(FolderStore(folder, 1 << 20), IDENTITY, (16, 8), lambda end: range(end - 1, end))
    return pages, Chain(0, [first, chain_next(first, [3, 70000])])


def test_version_1_is_read(tmp_path):
    pages, chain = pages_in(shutil.copytree(WRITTEN, tmp_path / "store"))
    assert pages.find(chain) == (2, 2)
    assert pages.read(chain, range(2)) == (2, KV + SNAPSHOT, "")
