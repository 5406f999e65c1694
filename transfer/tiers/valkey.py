"""A store on a Valkey or Redis server, which a fleet shares."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from splitserve.errors import first_line

_SECONDS = 2.0
# Both ends buffer a whole reply, and a large one would hold up the server's other clients.
_PAGES_A_REPLY = 4
# The braces keep all keys in one slot of a proxy that shards them, as a script needs.
_PREFIX = "{splitserve}:"
_ORDER, _SIZES = f"{_PREFIX}order", f"{_PREFIX}sizes"
# One script, so that pages and their accounts agree whichever worker dies when.
_PUT = """
local page, order, sizes = unpack(KEYS)
local function forget(key)
  local size = redis.call('HGET', sizes, key)
  if size then redis.call('HINCRBY', sizes, 'total', '-' .. size) end
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', order, key)
  redis.call('DEL', key)
end
forget(page)
while (tonumber(redis.call('HGET', sizes, 'total')) or 0) + #ARGV[1] > tonumber(ARGV[3]) do
  local oldest = redis.call('ZRANGE', order, 0, 0)[1]
  if not oldest then redis.call('DEL', sizes) break end
  forget(oldest)
end
redis.call('SET', page, ARGV[1])
redis.call('ZADD', order, ARGV[2], page)
redis.call('HSET', sizes, page, #ARGV[1])
redis.call('HINCRBY', sizes, 'total', #ARGV[1])
"""


class ValkeyStore:
    def __init__(self, url: str, most_bytes: int) -> None:
        self._name, self._most_bytes = urlsplit(url).netloc.rpartition("@")[2], most_bytes
        self._client: Any = redis.Redis.from_url(
            url.replace("valkey", "redis", url.startswith("valkey")),
            socket_timeout=_SECONDS,
            socket_connect_timeout=_SECONDS,
            retry=Retry(NoBackoff(), 1),  # Once, for a connection that a restart has closed.
        )
        self._put = self._client.register_script(_PUT)

    def __str__(self) -> str:
        """Without its password."""
        return self._name

    def get(self, keys: Sequence[str]) -> list[bytes]:
        records: list[bytes] = []
        for first in range(0, len(keys), _PAGES_A_REPLY):
            wanted = [_PREFIX + key for key in keys[first : first + _PAGES_A_REPLY]]
            with _as_os_error():
                records += takewhile(bool, self._client.mget(wanted))
            if len(records) < first + len(wanted):
                break
        return records

    def touch(self, keys: Sequence[str]) -> list[bool]:
        now, calls = time.time(), self._client.pipeline(transaction=False)
        for key in keys:
            calls.exists(_PREFIX + key)
        calls.zadd(_ORDER, {_PREFIX + key: now + 1e-6 * at for at, key in enumerate(keys)}, xx=True)
        with _as_os_error():
            return list(map(bool, calls.execute()[:-1]))

    def put(self, key: str, record: bytes) -> None:
        if len(record) <= self._most_bytes:
            with _as_os_error():
                self._put([_PREFIX + key, _ORDER, _SIZES], [record, time.time(), self._most_bytes])

    def drop(self, key: str) -> None:
        with _as_os_error():
            self._client.delete(_PREFIX + key)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise OSError(first_line(error)) from error
