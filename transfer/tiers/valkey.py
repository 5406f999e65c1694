"""A page store on a Valkey or Redis server, which a whole fleet can share."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from splitserve.errors import first_line
from splitserve.transfer.tiers.valkey_url import ValkeyUrl

_SOCKET_TIMEOUT_SECONDS = 2.0
# Both ends buffer a whole reply, and a large one would hold up the server's other clients.
_PAGES_PER_REPLY = 4
_TOUCH_STEP_SECONDS = 1e-6  # This keeps the keys of one `touch` in their order.
# The braces keep all keys in one slot of a proxy that shards them, as a script needs.
_PREFIX = "{splitserve}:"
_ORDER_KEY = f"{_PREFIX}order"  # a sorted set of the pages' keys, by the time of their last use
_SIZES_KEY = f"{_PREFIX}sizes"  # a hash of each page's bytes, and of their "total"
# Evicts the least recently used pages until a record fits, and stores it. It returns 0 if the
# server has no room even then. As one script it is atomic, so the pages agree with their recorded
# order and sizes even if a worker dies.
#
# The server checks its maxmemory only at a script's first write, and a page takes up to a quarter
# more than its size. So the script itself keeps a tenth of maxmemory free for other clients, unless
# the server makes room by evicting any key.
#
# KEYS: the page's key, _ORDER_KEY, _SIZES_KEY. ARGV: the record, the time, the store's size.
_PUT_SCRIPT = """
local page, order, sizes = unpack(KEYS)
local function total()
  return tonumber(redis.call('HGET', sizes, 'total')) or 0
end
local function forget(key)
  local size = redis.call('HGET', sizes, key)
  redis.call('HDEL', sizes, key)
  if size then redis.call('HINCRBY', sizes, 'total', '-' .. size) end
  redis.call('ZREM', order, key)
  redis.call('DEL', key)
end
local function spare_bytes()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then  -- It is forbidden, so only a refused write shows a full server.
    local is_refused = type(redis.pcall('HINCRBY', sizes, 'total', 0)) == 'table'
    return is_refused and -0.1 * total() or math.huge
  end
  local function number(name) return tonumber(info:match('\\n' .. name .. ':(%d+)')) or 0 end
  if number('maxmemory') == 0 or info:find('maxmemory_policy:allkeys') then return math.huge end
  return 0.9 * number('maxmemory') - number('used_memory') + number('mem_not_counted_for_evict')
end
local limit = math.min(tonumber(ARGV[3]), spare_bytes() + total())
forget(page)
while total() + #ARGV[1] > limit do
  local oldest = redis.call('ZRANGE', order, 0, 0)[1]
  if not oldest then redis.call('DEL', sizes) break end
  forget(oldest)
end
if #ARGV[1] > limit then return 0 end
redis.call('SET', page, ARGV[1])
redis.call('ZADD', order, ARGV[2], page)
redis.call('HSET', sizes, page, #ARGV[1])
redis.call('HINCRBY', sizes, 'total', #ARGV[1])
return 1
"""


class ValkeyStore:
    """A `Store` with one key for each page. It does its own eviction, in the server."""

    def __init__(self, url: ValkeyUrl, max_bytes: int) -> None:
        self._address = url.address
        self._max_bytes = max_bytes
        try:
            self._client: Any = redis.Redis.from_url(
                url.escaped,
                socket_timeout=_SOCKET_TIMEOUT_SECONDS,
                socket_connect_timeout=_SOCKET_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),  # Once, for a connection that a restart has closed.
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # It checks them, and does not connect.
        except (TypeError, ValueError, redis.RedisError):
            # The client's message would quote the option, which may be the end of a password.
            raise ValueError("the URL has a port or an option that is not valid") from None
        self._put_script = self._client.register_script(_PUT_SCRIPT)

    def __str__(self) -> str:
        return self._address or "the given URL"

    def get(self, keys: Sequence[str], record_bytes: int) -> list[bytes]:
        records: list[bytes] = []
        for start in range(0, len(keys), _PAGES_PER_REPLY):
            batch = [_PREFIX + key for key in keys[start : start + _PAGES_PER_REPLY]]
            with self._as_os_error():
                records += takewhile(lambda record: record is not None, self._client.mget(batch))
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
        with self._as_os_error():
            replies = pipeline.execute(raise_on_error=False)
            for reply in replies:
                # A full server refuses the ZADD. That must not stop the `put` that makes room.
                if isinstance(reply, Exception) and not isinstance(reply, redis.OutOfMemoryError):
                    raise reply
        return [bool(reply) for reply in replies[:-1]]

    def put(self, key: str, record: bytes) -> None:
        if len(record) > self._max_bytes:
            return
        with self._as_os_error():
            is_stored = self._put_script(
                keys=[_PREFIX + key, _ORDER_KEY, _SIZES_KEY],
                args=[record, time.time(), self._max_bytes],
            )
        if not is_stored:
            raise OSError("other data leaves no room within its maxmemory")

    def drop(self, key: str) -> None:
        with self._as_os_error():
            self._client.delete(_PREFIX + key)

    def used_bytes(self) -> int:
        with self._as_os_error():
            total: Any = self._client.hget(_SIZES_KEY, "total")
        return int(total or 0)

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        """Raise the client's errors as `OSError`, with nothing of the password in them."""
        try:
            yield
        except redis.RedisError as error:
            # A server that does not know a command, such as AUTH, repeats its arguments.
            message = first_line(error).partition(", with args")[0]
            # Most messages name the address, so they may be shown only if it may.
            raise OSError(message if self._address else type(error).__name__) from None
