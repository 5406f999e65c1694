"""One rank's host tier, and the copying of pages between its tiers and its pool.

No step waits for these copies.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from splitserve.transfer.tiers.record import RecordFormat
from splitserve.transfer.tiers.storage import Storage, Store


class HostCache:
    """A least-recently-used cache of pages in host memory, in front of the storage tier.

    Saving takes two calls. `stage` copies pages out of the pool without holding them, so the engine
    may reuse one during its copy. Rank 0 then calls `keep` with the pages that were not reused.
    """

    def __init__(
        self, pool: torch.Tensor, max_pages: int, store: Store | None, record_format: RecordFormat
    ) -> None:
        self._pool = pool.flatten(1).view(torch.uint8)  # one row of bytes for each page
        self._max_pages = max_pages
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        # The contents of pages by their hashes, least recently used first.
        self._contents: OrderedDict[bytes, memoryview] = OrderedDict()
        self._staged: dict[bytes, memoryview] = {}
        self.storage = Storage(store, record_format, self._contents.get) if store else None
        self._seconds_per_page = min(self._time_one_copy() for _ in range(3))

    async def load(
        self,
        tier: str,
        namespace: bytes,
        page_hashes: Sequence[bytes],
        pages: Sequence[int],
        recompute_seconds: float,
    ) -> int:
        """Copy pages from a tier into the pool, up to the first that it lacks. Return how many.

        `recompute_seconds` is the time to compute one page. If the tier is no faster than that,
        nothing is loaded.
        """
        contents: list[memoryview] = []
        if tier == "host" and self._seconds_per_page < recompute_seconds:
            contents = self._cached_prefix(page_hashes)
        elif tier == "storage" and self.storage:
            contents = await self.storage.read(namespace, page_hashes, recompute_seconds)
            self._insert(dict(zip(page_hashes, contents, strict=False)))
        if contents:
            await asyncio.to_thread(self._copy_into_pool, contents, pages)
        return len(contents)

    async def stage(self, page_hashes: Sequence[bytes], pages: Sequence[int]) -> None:
        """Copy out of the pool the pages that host memory lacks, and set them aside for `keep`."""
        missing = {
            page_hash: page
            for page_hash, page in zip(page_hashes, pages, strict=True)
            if page_hash not in self._contents
        }
        copies: list[memoryview] = []
        if missing:
            copies = await asyncio.to_thread(self._copy_from_pool, list(missing.values()))
        self._staged = dict(zip(missing, copies, strict=True))

    def keep(self, namespace: bytes, page_hashes: Sequence[bytes]) -> None:
        """Add the staged copies of these pages to the host tier, and queue them for storage.

        A page that the tier already has is marked as used. All other staged copies are discarded.
        """
        chain = {}
        for page_hash in page_hashes:
            if content := self._contents.get(page_hash, self._staged.get(page_hash)):
                chain[page_hash] = content
        self._staged = {}
        self._insert(chain)
        if self.storage and page_hashes:
            self.storage.write(namespace, page_hashes)

    def clear(self) -> None:
        """Empty the host tier. Storage keeps its pages."""
        self._contents.clear()

    def _cached_prefix(self, page_hashes: Sequence[bytes]) -> list[memoryview]:
        contents = []
        for page_hash in page_hashes:
            if page_hash not in self._contents:
                break
            contents.append(self._contents[page_hash])
        return contents

    def _insert(self, chain: dict[bytes, memoryview]) -> None:
        """Add consecutive pages of a sequence as the most recently used, and evict the excess."""
        # A page is useless without those before it, so the last must be evicted first.
        for page_hash in reversed(chain):
            self._contents[page_hash] = chain[page_hash]
            self._contents.move_to_end(page_hash)
        while len(self._contents) > self._max_pages:
            self._contents.popitem(last=False)

    def _copy_from_pool(self, pages: Sequence[int]) -> list[memoryview]:
        with self._on_copy_stream():
            return [self._pool[page].to("cpu", copy=True).numpy().data for page in pages]

    def _copy_into_pool(self, contents: Sequence[memoryview], pages: Sequence[int]) -> None:
        with self._on_copy_stream():
            for content, page in zip(contents, pages, strict=False):
                _write_page(self._pool[page], content)

    def _time_one_copy(self) -> float:
        """Return the seconds that it takes to load one page from host memory."""
        scratch_page = torch.zeros_like(self._pool[0])
        (content,) = self._copy_from_pool([0])
        started = time.perf_counter()
        with self._on_copy_stream():
            _write_page(scratch_page, content)
        return time.perf_counter() - started

    @contextlib.contextmanager
    def _on_copy_stream(self) -> Iterator[None]:
        """On a GPU, run the block's copies on a separate CUDA stream, and wait for them at its end.

        Steps can run in the meantime.
        """
        if not self._stream:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()


def _write_page(page: torch.Tensor, content: memoryview) -> None:
    values = np.frombuffer(content, np.uint8)
    if not page.is_cuda:
        np.copyto(page.numpy(), values)
        return
    if not values.flags.writeable:  # torch takes no buffer that is read-only.
        values = values.copy()
    page.copy_(torch.from_numpy(values))
