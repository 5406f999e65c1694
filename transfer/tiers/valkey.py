"""A page store on a Valkey or Redis server, which a whole fleet can share."""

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

_SOCKET_TIMEOUT_SECONDS = 2.0
# Both ends buffer a whole reply, and a large one would hold up the server's other clients.
_PAGES_PER_REPLY = 4
_TOUCH_STEP_SECONDS = 1e-6  # This keeps the keys of one `touch` in their order.
# The braces keep all keys in one slot of a proxy that shards them, as a script needs.
_PREFIX = "{splitserve}:"
_ORDER_KEY = f"{_PREFIX}order"  # a sorted set of the pages' keys, by the time of their last use
_SIZES_KEY = f"{_PREFIX}sizes"  # a hash of each page's bytes, and of their "total"
# Evicts the least recently used pages until a record fits, and stores it. As one script it is
# atomic, so the pages agree with their recorded order and sizes even if a worker dies.
# KEYS: the page's key, _ORDER_KEY, _SIZES_KEY. ARGV: the record, the time, the store's size.
_PUT_SCRIPT = """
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
    """A `Store` with one key for each page. It does its own eviction, in the server."""

    def __init__(self, url: str, max_bytes: int) -> None:
        self._address = urlsplit(url).netloc.rpartition("@")[2]
        self._max_bytes = max_bytes
        if url.startswith("valkey"):  # The client knows only the schemes redis and rediss.
            url = "redis" + url.removeprefix("valkey")
        self._client: Any = redis.Redis.from_url(
            url,
            socket_timeout=_SOCKET_TIMEOUT_SECONDS,
            socket_connect_timeout=_SOCKET_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1),  # Once, for a connection that a restart has closed.
        )
        self._put_script = self._client.register_script(_PUT_SCRIPT)

    def __str__(self) -> str:
        """Return the server's address, without the URL's password."""
        return self._address

    def get(self, keys: Sequence[str]) -> list[bytes]:
        records: list[bytes] = []
        for start in range(0, len(keys), _PAGES_PER_REPLY):
            batch = [_PREFIX + key for key in keys[start : start + _PAGES_PER_REPLY]]
            with _as_os_error():
                records += takewhile(bool, self._client.mget(batch))  # A missing key gives None.
            if len(records) < start + len(batch):
                break
        return records

    def touch(self, keys: Sequence[str]) -> list[bool]:
        now = time.time()
        pipeline = self._client.pipeline(transaction=False)
        last_used = {}
        for index, key in enumerate(keys):
            pipeline.exists(_PREFIX + key)
            last_used[_PREFIX + key] = now + _TOUCH_STEP_SECONDS * index
        pipeline.zadd(_ORDER_KEY, last_used, xx=True)  # With `xx` it adds no key.
        with _as_os_error():
            *exists_replies, _ = pipeline.execute()
        return [bool(reply) for reply in exists_replies]

    def put(self, key: str, record: bytes) -> None:
        if len(record) > self._max_bytes:
            return
        with _as_os_error():
            self._put_script(
                keys=[_PREFIX + key, _ORDER_KEY, _SIZES_KEY],
                args=[record, time.time(), self._max_bytes],
            )

    def drop(self, key: str) -> None:
        with _as_os_error():
            self._client.delete(_PREFIX + key)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise the client's errors as `OSError`, which is what callers of a `Store` expect."""
    try:
        yield
    except redis.RedisError as error:
        raise OSError(first_line(error)) from error
