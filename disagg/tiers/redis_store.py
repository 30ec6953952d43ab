"""A store in Valkey or Redis: a string for each record, a sorted set of them by last use, and their total size.

A script changes all three at once, so the size holds however many workers write.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from disagg.tiers.interface import Parts

PREFIX = "baton-kv:"
PAGES, ORDER, USED = f"{PREFIX}page:", f"{PREFIX}1:order", f"{PREFIX}1:used"

# Takes the prefix, the capacity, and each record's key and size. A size of 0 asks whether it is there. Members of the
# set are "key:size", so the total can be rebuilt, and stays right when the server evicts a record by itself.
_USE = """
local order, prefix, capacity, there = KEYS[1], ARGV[1], tonumber(ARGV[2]), {}
local function size_of(member) return tonumber(string.match(member, ':(%d+)$')) or 0 end
local last = redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2]
local used, turn = last and tonumber(redis.call('GET', KEYS[2])), tonumber(last) or 0
if not (used and used >= 0) then
    used = 0
    for _, member in ipairs(redis.call('ZRANGE', order, 0, -1)) do used = used + size_of(member) end
end
for index = 3, #ARGV, 2 do
    local key, size = ARGV[index], tonumber(ARGV[index + 1])
    if size == 0 then size = tonumber(redis.pcall('STRLEN', prefix .. key)) or 0 end
    if size > 0 then
        turn = turn + 1
        used = used + size * redis.call('ZADD', order, string.format('%d', turn), string.format('%s:%d', key, size))
    end
    there[#there + 1] = size > 0 and 1 or 0
end
while used > capacity do
    local member = redis.call('ZPOPMIN', order)[1]
    if not member then used = 0 break end
    redis.call('UNLINK', prefix .. string.match(member, '^%x*'))
    used = used - size_of(member)
end
redis.call('SET', KEYS[2], string.format('%d', used))
return there
"""


class RedisStore:
    """Any thread may call it. It connects when it is first used, and again after each failure."""

    def __init__(self, url: str, capacity: int, timeout: float) -> None:
        self.capacity = capacity
        self._client = redis.Redis.from_url(
            url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=Retry(NoBackoff(), 0), protocol=2
        )

    def has(self, keys: Sequence[str]) -> list[bool]:
        with _as_os_error():
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.exists(PAGES + key)
            return list(map(bool, pipeline.execute()))

    def get(self, keys: Sequence[str], most: int) -> list[bytes | None]:
        with _as_os_error():
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.exists(PAGES + key)
                pipeline.getrange(PAGES + key, 0, most - 1)
            replies = pipeline.execute(raise_on_error=False)
            return [
                _record(reply) if exists else None for exists, reply in zip(replies[::2], replies[1::2], strict=True)
            ]

    def put(self, records: Mapping[str, Parts]) -> None:
        sizes = [each for key, parts in records.items() for each in (key, sum(map(len, parts)))]
        with _as_os_error():
            pipeline = self._client.pipeline(transaction=True)
            for key, parts in records.items():
                pipeline.set(PAGES + key, b"".join(parts))
            pipeline.eval(_USE, 2, ORDER, USED, PAGES, self.capacity, *sizes).execute()

    def touch(self, keys: Sequence[str]) -> list[bool]:
        sizes = [each for key in keys for each in (key, 0)]
        with _as_os_error():
            return list(map(bool, self._client.eval(_USE, 2, ORDER, USED, PAGES, self.capacity, *sizes)))

    def drop(self, keys: Sequence[str]) -> None:
        """They stay in the set, until they are written again or it is their turn to be evicted."""
        with _as_os_error():
            self._client.unlink(*(PAGES + key for key in keys))


def _record(reply: bytes | Exception) -> bytes:
    if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
        raise reply
    return b"" if isinstance(reply, Exception) else reply


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        # A pipeline's error begins by quoting its command, and so a page.
        raise OSError(str(error).rpartition("of pipeline caused error: ")[2][:200]) from None
