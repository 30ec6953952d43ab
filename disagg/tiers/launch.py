"""From the settings to a rank's tiers."""

import os
import re
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

from disagg.tiers.folder_store import FolderStore
from disagg.tiers.interface import Store, Tier
from disagg.tiers.memory_store import MemoryStore
from disagg.tiers.threads import JobThread
from engine.errors import LaunchError
from engine.limits import GIB
from engine.settings import CacheSettings

# No message quotes the URL, which may hold a password.
_FORMS = (
    "--kv-store must be file:///DIR, with the folder's whole path, or redis://[[USER]:PASSWORD@]HOST[:PORT][/DB],"
    " with any /, ? or # in the password percent-encoded"
)


def open_tiers(settings: CacheSettings, timeout: float, cleanup: ExitStack) -> list[Tier]:
    """Raises LaunchError for a bad setting. It does not reach for the store, which need not be there yet."""
    store = open_store(settings.kv_store, _bytes(settings.kv_store_size), timeout) if settings.kv_store else None

    def thread(name: str) -> JobThread:
        return cleanup.enter_context(closing(JobThread(name)))

    tiers = []
    if settings.kv_host_cache_size:
        tiers.append(Tier("host", MemoryStore(_bytes(settings.kv_host_cache_size)), both := thread("KV host"), both))
    if store:
        tiers.append(Tier("store", store, thread("KV reads"), thread("KV writes")))
    return tiers


def open_store(url: str, capacity: int, timeout: float) -> Store:
    if url.startswith("file://"):
        folder = Path(os.path.expanduser(unquote(url.removeprefix("file://"))))
        if not folder.is_absolute() or "\0" in str(folder):
            raise LaunchError(_FORMS)
        return FolderStore(folder, capacity, timeout / 2)  # so that the write which waits is not late itself
    if not _is_redis(url):
        raise LaunchError(_FORMS)
    try:
        from disagg.tiers.redis_store import RedisStore
    except ImportError:
        raise LaunchError("--kv-store redis:// needs the redis package: pip install 'baton-serve[redis]'") from None
    return RedisStore(url, capacity, timeout)


def _is_redis(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and bool(re.fullmatch(r"rediss?://[^/?#\s]+(/\d*)?", url))


def _bytes(gibibytes: float) -> int:
    return int(min(gibibytes * GIB, 1 << 52))  # what a script in Redis can count
