"""The storage tier. Whatever its store does wrong, or slowly, is a miss and a warning."""

import asyncio
import contextlib
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from splitserve.errors import StartupError, first_line
from splitserve.transfer.tiers.folder import FolderStore
from splitserve.transfer.tiers.record import DamagedError, Records

logger = logging.getLogger(__name__)
_LEAST_PATIENCE_SECONDS = 1.0
_PROBE_SECONDS = 5.0  # between two measurements of a store that is not in use
_WARNING_SECONDS = 30.0
_MAX_QUEUED = 4096
_PROBE = bytes(16)


class Store(Protocol):
    """Its methods may block, and raise `OSError`. To make room it deletes the least used."""

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """Up to the first that is missing."""

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Mark each as used, in order, and say whether it is there."""

    def put(self, key: str, record: bytes) -> None: ...

    def drop(self, key: str) -> None: ...


def open_store(place: str | None, most_bytes: int) -> Store | None:
    if place == "none":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        if place and "://" in place:
            from splitserve.transfer.tiers.valkey import ValkeyStore

            return ValkeyStore(place, most_bytes)
        return FolderStore(Path(place or f"{home}/splitserve/pages").expanduser(), most_bytes)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use --hicache-storage: {first_line(error)}") from error


class Storage:
    def __init__(
        self, store: Store, records: Records, content_of: Callable[[bytes], memoryview | None]
    ) -> None:
        """`content_of` gives a page by its name, if host memory still has it."""
        self._store, self._records, self._content_of = store, records, content_of
        self.seconds_per_page = math.inf  # until it has been measured, and after a fault
        self.failures = 0
        self._readers = ThreadPoolExecutor(4, "storage")
        self._probing = self._readers.submit(self._probe)
        self._probed_at, self._warned_at = time.monotonic(), dict[str, float]()
        self._unwritten: queue.Queue[tuple[bytes, Sequence[bytes]]] = queue.Queue(_MAX_QUEUED)
        threading.Thread(target=self._write_forever, name="storage", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._unwritten.unfinished_tasks)

    async def ready(self) -> None:
        await asyncio.wait([asyncio.wrap_future(self._probing)], timeout=_PROBE_SECONDS)

    async def read(
        self, namespace: bytes, names: Sequence[bytes], recompute_seconds: float
    ) -> list[memoryview]:
        """The first pages of a chain. `recompute_seconds` is for one page."""
        if self.seconds_per_page >= recompute_seconds:
            self._probe_if_due()
            return []
        patience = max(_LEAST_PATIENCE_SECONDS, recompute_seconds * len(names))
        try:  # A read that hangs has only its own buffers, so it can be left behind.
            async with asyncio.timeout(patience):
                return await asyncio.wrap_future(self._readers.submit(self._read, namespace, names))
        except OSError as error:
            self.seconds_per_page, self._probed_at = math.inf, time.monotonic()
            self._warn("cannot be read", str(error) or f"it took more than {patience:.1f} s")
            return []

    def write(self, namespace: bytes, names: Sequence[bytes]) -> None:
        with contextlib.suppress(queue.Full):
            self._unwritten.put_nowait((namespace, names))

    def _read(self, namespace: bytes, names: Sequence[bytes]) -> list[memoryview]:
        began, keys, pages = time.perf_counter(), list(map(self._records.key, names)), []
        for name, key, record in zip(names, keys, self._store.get(keys), strict=False):
            try:
                pages.append(self._records.decode(namespace, name, record))
            except DamagedError as error:
                self._warn("has a damaged page", f"{key}: {error}")
                self._store.drop(key)  # So that it is written anew.
                break
        if pages and self.seconds_per_page < math.inf:
            took = (time.perf_counter() - began) / len(pages)
            self.seconds_per_page += (took - self.seconds_per_page) * len(pages) / (len(pages) + 32)
        return pages

    def _probe_if_due(self) -> None:
        if self._probing.done() and time.monotonic() - self._probed_at > _PROBE_SECONDS:
            self._probing, self._probed_at = self._readers.submit(self._probe), time.monotonic()

    def _probe(self) -> None:
        """Times the read of a page of zeros. A full disk can still be read."""
        key = self._records.key(_PROBE)
        with contextlib.suppress(OSError):
            if not self._store.touch([key])[0]:
                zeros = bytes(self._records.page_bytes)
                self._store.put(key, self._records.encode(_PROBE, _PROBE, zeros))
        try:
            self.seconds_per_page = min(map(self._seconds_to_read, [_PROBE] * 3))
        except OSError as error:
            self._warn("cannot be read", str(error))

    def _seconds_to_read(self, name: bytes) -> float:
        began = time.perf_counter()
        self._read(name, [name])
        return time.perf_counter() - began

    def _write_forever(self) -> None:
        while True:
            namespace, names = self._unwritten.get()
            try:
                if self.seconds_per_page < math.inf:
                    self._write(namespace, names[::-1])  # A page must outlast those that follow it.
            except OSError as error:
                self._warn("cannot be written", str(error))
            self._unwritten.task_done()

    def _write(self, namespace: bytes, names: Sequence[bytes]) -> None:
        keys = list(map(self._records.key, names))
        for name, key, present in zip(names, keys, self._store.touch(keys), strict=True):
            if not present and (content := self._content_of(name)):
                self._store.put(key, self._records.encode(namespace, name, content))

    def _warn(self, problem: str, detail: str) -> None:
        self.failures += 1
        if time.monotonic() - self._warned_at.get(problem, -math.inf) > _WARNING_SECONDS:
            self._warned_at[problem] = time.monotonic()
            logger.warning("the page store at %s %s: %s", self._store, problem, detail)
