"""The storage tier. A store that fails or is slow causes only cache misses and a warning."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Protocol

from splitserve.config import default_storage_folder
from splitserve.errors import StartupError, first_line
from splitserve.transfer.tiers.fault_log import FaultLog
from splitserve.transfer.tiers.folder import FolderStore
from splitserve.transfer.tiers.record import DamagedError, RecordFormat
from splitserve.transfer.tiers.valkey_url import is_url, parse_url

_NUM_READ_THREADS = 4
_MIN_READ_TIMEOUT_SECONDS = 1.0
_AVERAGED_PAGES = 32  # In the mean time per page, all earlier reads weigh as much as this many.
_PROBE_SECONDS = 5.0  # between two measurements of a store that is not in use
_PROBE_HASH = bytes(16)  # both the namespace and the hash of the page that is read to measure
_MAX_QUEUED_CHAINS = 4096  # Beyond this, pages go unwritten.


class PageChain(NamedTuple):
    """Consecutive pages of one sequence."""

    namespace: bytes
    page_hashes: Sequence[bytes]


class Store(Protocol):
    """Holds records by key, and deletes the least recently used to stay within its size.

    Its methods may block, and may raise `OSError`.
    """

    def get(self, keys: Sequence[str], record_bytes: int) -> list[bytes]:
        """Return the records of these keys, up to the first that is missing.

        One that is longer than `record_bytes` is damaged, so its end may be left unread.
        """

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Mark the keys as used, in order, and return whether each is present."""

    def put(self, key: str, record: bytes) -> None:
        """Store a record, unless it is larger than the whole store."""

    def drop(self, key: str) -> None:
        """Delete a record, if it is present."""

    def used_bytes(self) -> int:
        """Return the size of all the records, including those that others have written."""


def open_store(location: str | None, max_bytes: int) -> Store | None:
    """Open the store that --hicache-storage names: a folder, a Valkey or Redis URL, or "none".

    The default is a folder in the user's cache directory.
    """
    if location == "none":
        return None
    try:
        if location and is_url(location):
            from splitserve.transfer.tiers.valkey import ValkeyStore

            return ValkeyStore(parse_url(location), max_bytes)
        folder = Path(location).expanduser() if location else default_storage_folder()
        return FolderStore(folder, max_bytes)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use --hicache-storage: {first_line(error)}") from None


class Storage:
    """Reads and writes one rank's pages in a store, on background threads.

    It keeps timing the store, and reads only while that is faster than computing the pages. A write
    takes its bytes from `content_of`, which returns a page by its hash, or None to skip it.
    """

    def __init__(
        self,
        store: Store,
        record_format: RecordFormat,
        content_of: Callable[[bytes], memoryview | None],
    ) -> None:
        self._store = store
        self._format = record_format
        self._content_of = content_of
        self.seconds_per_page = math.inf  # until the store has been measured, and after a fault
        self.used_bytes = 0  # as of this worker's last write or test
        self._faults = FaultLog(f"the page store at {store}")
        self._readers = ThreadPoolExecutor(_NUM_READ_THREADS, thread_name_prefix="storage")
        self._probing = self._readers.submit(self._probe)
        self._probed_at = time.monotonic()
        self._unwritten: queue.Queue[PageChain] = queue.Queue(_MAX_QUEUED_CHAINS)
        threading.Thread(target=self._write_forever, name="storage", daemon=True).start()

    @property
    def busy(self) -> bool:
        """True while pages are queued or being written."""
        return bool(self._unwritten.unfinished_tasks)

    async def ready(self) -> None:
        """Wait, for a few seconds at most, until the latest test of the store's speed has ended."""
        await asyncio.wait([asyncio.wrap_future(self._probing)], timeout=_PROBE_SECONDS)

    async def read(
        self, namespace: bytes, page_hashes: Sequence[bytes], recompute_seconds: float
    ) -> list[memoryview]:
        """Return the contents of these pages, up to the first that is missing or damaged.

        `recompute_seconds` is the time to compute one page. If the store is no faster than that,
        nothing is read.
        """
        if self.seconds_per_page >= recompute_seconds:
            self._probe_if_due()
            return []
        timeout = max(_MIN_READ_TIMEOUT_SECONDS, recompute_seconds * len(page_hashes))
        try:
            # A read that hangs writes only its own buffers, so it can be left behind.
            async with asyncio.timeout(timeout):
                reading = self._readers.submit(self._read, namespace, page_hashes)
                return await asyncio.wrap_future(reading)
        except TimeoutError:
            self._faults.warn("cannot be read", f"it took more than {timeout:.1f} s")
        except Exception as error:
            self._faults.warn("cannot be read", error)
        self.seconds_per_page = math.inf
        self._probed_at = time.monotonic()
        return []

    async def find(self, page_hashes: Sequence[bytes]) -> list[bytes]:
        """Return those of these pages that the store has, if it says so in good time."""
        if self.seconds_per_page == math.inf:
            self._probe_if_due()
            return []
        keys = [self._format.key(page_hash) for page_hash in page_hashes]
        try:
            async with asyncio.timeout(_MIN_READ_TIMEOUT_SECONDS):
                present = await asyncio.wrap_future(self._readers.submit(self._store.touch, keys))
        except Exception as error:
            self._faults.warn("cannot be searched", error)
            return []
        return list(compress(page_hashes, present))

    def write(self, namespace: bytes, page_hashes: Sequence[bytes]) -> None:
        """Queue pages to be written, or to be marked as used if the store has them."""
        with contextlib.suppress(queue.Full):
            self._unwritten.put_nowait(PageChain(namespace, page_hashes))

    def _read(self, namespace: bytes, page_hashes: Sequence[bytes]) -> list[memoryview]:
        """Read and check pages, and update the moving average in `seconds_per_page`."""
        started = time.perf_counter()
        keys = [self._format.key(page_hash) for page_hash in page_hashes]
        records = self._store.get(keys, self._format.record_bytes)
        contents = []
        for page_hash, key, record in zip(page_hashes, keys, records, strict=False):
            try:
                contents.append(self._format.decode(namespace, page_hash, record))
            except DamagedError as error:
                self._faults.warn("has a damaged page", f"{key}: {error}")
                with contextlib.suppress(OSError):  # The store may be read-only.
                    self._store.drop(key)  # Only a page that is absent gets written again.
                break
        if contents and self.seconds_per_page < math.inf:
            seconds_per_page = (time.perf_counter() - started) / len(contents)
            weight = len(contents) / (len(contents) + _AVERAGED_PAGES)
            self.seconds_per_page += weight * (seconds_per_page - self.seconds_per_page)
        return contents

    def _probe_if_due(self) -> None:
        if self._probing.done() and time.monotonic() - self._probed_at > _PROBE_SECONDS:
            self._probing = self._readers.submit(self._probe)
            self._probed_at = time.monotonic()

    def _probe(self) -> None:
        """Measure `seconds_per_page` afresh, by reading a page of zeros."""
        try:
            if not self._read(_PROBE_HASH, [_PROBE_HASH]):  # It is missing, or was damaged.
                record = self._format.encode(
                    _PROBE_HASH, _PROBE_HASH, bytes(self._format.page_bytes)
                )
                with contextlib.suppress(OSError):  # A full disk can still be read.
                    self._store.put(self._format.key(_PROBE_HASH), record)
            self.seconds_per_page = min(self._time_probe_read() for _ in range(3))
            self._count_used_bytes()
        except Exception as error:
            self._faults.warn("cannot be read", error)

    def _count_used_bytes(self) -> None:
        with contextlib.suppress(OSError):  # A store that can only be read is still of use.
            self.used_bytes = self._store.used_bytes()

    def _time_probe_read(self) -> float:
        started = time.perf_counter()
        self._read(_PROBE_HASH, [_PROBE_HASH])
        return time.perf_counter() - started

    def _write_forever(self) -> None:
        while True:
            namespace, page_hashes = self._unwritten.get()
            try:
                if self.seconds_per_page < math.inf:
                    # A page is useless without those before it, so the last must be evicted first.
                    self._write(namespace, page_hashes[::-1])
                    self._count_used_bytes()
            except Exception as error:
                self._faults.warn("cannot be written", error)
            self._unwritten.task_done()

    def _write(self, namespace: bytes, page_hashes: Sequence[bytes]) -> None:
        keys = [self._format.key(page_hash) for page_hash in page_hashes]
        present = self._store.touch(keys)
        for page_hash, key, is_present in zip(page_hashes, keys, present, strict=True):
            if is_present:
                continue
            if content := self._content_of(page_hash):
                self._store.put(key, self._format.encode(namespace, page_hash, content))
