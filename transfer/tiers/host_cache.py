"""One rank's host tier, and the copying of pages between its tiers and its pool.

No step waits for these copies.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from splitserve.transfer.tiers.page_copier import page_copier
from splitserve.transfer.tiers.record import RecordFormat
from splitserve.transfer.tiers.storage import Storage, Store

_NUM_TIMED_PAGES = 32  # A load of many pages waits for a GPU only once.
_MAX_TIMED_BYTES = 256 << 20


class Loaded(NamedTuple):
    """The pages that one load has put in the pool."""

    num_pages: int
    is_foreign: bool


class _Copy(NamedTuple):
    """A page in host memory."""

    content: memoryview
    is_foreign: bool


class HostCache:
    """A least-recently-used cache of pages in host memory, in front of the storage tier.

    Saving takes two calls. `stage` copies pages out of the pool without holding them, so the engine
    may reuse one during its copy. Rank 0 then calls `keep` with the pages that were not reused.

    A foreign page may depend on other parallel sizes than those that storage would file it under.
    So it is kept in host memory alone, and is still foreign when it is loaded.
    """

    def __init__(
        self, pool: torch.Tensor, max_pages: int, store: Store | None, record_format: RecordFormat
    ) -> None:
        self._copier = page_copier(pool)
        self._max_pages = max_pages
        self._page_bytes = record_format.page_bytes
        # By page hash, least recently used first.
        self._copies: OrderedDict[bytes, _Copy] = OrderedDict()
        self._staged: dict[bytes, _Copy] = {}
        self.storage = Storage(store, record_format, self._storable_content) if store else None
        self._seconds_per_page = min(self._time_copies() for _ in range(3))

    @property
    def used_bytes(self) -> int:
        """The size of the pages in host memory."""
        return len(self._copies) * self._page_bytes

    @property
    def capacity_bytes(self) -> int:
        """The most that `used_bytes` can be."""
        return self._max_pages * self._page_bytes

    async def load(
        self,
        tier: str,
        namespace: bytes,
        page_hashes: Sequence[bytes],
        pages: Sequence[int],
        recompute_seconds: float,
    ) -> Loaded:
        """Copy pages from a tier into the pool, up to the first that it lacks.

        `recompute_seconds` is the time to compute one page. If the tier is no faster than that,
        nothing is loaded.
        """
        copies: list[_Copy] = []
        if tier == "host" and self._seconds_per_page < recompute_seconds:
            copies = self._cached_prefix(page_hashes)
        elif tier == "storage" and self.storage:
            contents = await self.storage.read(namespace, page_hashes, recompute_seconds)
            copies = [_Copy(content, is_foreign=False) for content in contents]
            self._insert(dict(zip(page_hashes, copies, strict=False)))
        if copies:
            contents = [copy.content for copy in copies]
            await asyncio.to_thread(self._copier.write, pages[: len(copies)], contents)
        return Loaded(len(copies), is_foreign=any(copy.is_foreign for copy in copies))

    async def find(self, page_hashes: Sequence[bytes]) -> list[bytes]:
        """Return those of these pages that either tier has."""
        stored = await self.storage.find(page_hashes) if self.storage else []
        return stored + [page_hash for page_hash in page_hashes if page_hash in self._copies]

    async def stage(
        self, page_hashes: Sequence[bytes], pages: Sequence[int], foreign_pages: Container[int] = ()
    ) -> None:
        """Copy out of the pool the pages that host memory lacks, and set them aside for `keep`.

        A page that is not foreign also takes the place of a copy that is.
        """
        missing = {}
        for page_hash, page in zip(page_hashes, pages, strict=True):
            copy = self._copies.get(page_hash)
            if not copy or (copy.is_foreign and page not in foreign_pages):
                missing[page_hash] = page
        contents: list[memoryview] = []
        if missing:
            contents = await asyncio.to_thread(self._copier.read, list(missing.values()))
        self._staged = {
            page_hash: _Copy(content, is_foreign=page in foreign_pages)
            for (page_hash, page), content in zip(missing.items(), contents, strict=True)
        }

    def keep(self, namespace: bytes, page_hashes: Sequence[bytes]) -> None:
        """Add the staged copies of these pages to the host tier, and queue them for storage.

        A page that the tier already has is marked as used. All other staged copies are discarded.
        """
        chain = {}
        for page_hash in page_hashes:
            if copy := self._staged.get(page_hash, self._copies.get(page_hash)):
                chain[page_hash] = copy
        self._staged = {}
        self._insert(chain)
        if self.storage and page_hashes:
            self.storage.write(namespace, page_hashes)

    def clear(self) -> None:
        """Empty the host tier. Storage keeps its pages."""
        self._copies.clear()

    def _storable_content(self, page_hash: bytes) -> memoryview | None:
        copy = self._copies.get(page_hash)
        return copy.content if copy and not copy.is_foreign else None

    def _cached_prefix(self, page_hashes: Sequence[bytes]) -> list[_Copy]:
        """Return the copies of the first pages, for as long as all are foreign or none is."""
        copies: list[_Copy] = []
        for page_hash in page_hashes:
            copy = self._copies.get(page_hash)
            if not copy or (copies and copy.is_foreign != copies[0].is_foreign):
                break
            copies.append(copy)
        return copies

    def _insert(self, chain: dict[bytes, _Copy]) -> None:
        """Add consecutive pages of a sequence as the most recently used, and evict the excess."""
        # A page is useless without those before it, so the last must be evicted first.
        for page_hash in reversed(chain):
            self._copies[page_hash] = chain[page_hash]
            self._copies.move_to_end(page_hash)
        while len(self._copies) > self._max_pages:
            self._copies.popitem(last=False)

    def _time_copies(self) -> float:
        """Return the seconds that a load takes for each page. Page 0 gets its own bytes back."""
        contents = self._copier.read([0])
        num_pages = min(_NUM_TIMED_PAGES, 1 + _MAX_TIMED_BYTES // len(contents[0]))
        started = time.perf_counter()
        self._copier.write([0] * num_pages, contents * num_pages)
        return (time.perf_counter() - started) / num_pages
