"""One rank's tiers, and its copies between them and its pool. No step waits for any of it."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np
import torch

from splitserve.transfer.tiers.record import Records
from splitserve.transfer.tiers.storage import Storage, Store


class HostCache:
    def __init__(
        self, pool: torch.Tensor, host_pages: int, store: Store | None, records: Records
    ) -> None:
        self._pool, self._host_pages = pool.flatten(1).view(torch.uint8), host_pages
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        self.host: OrderedDict[bytes, memoryview] = OrderedDict()  # least recently used first
        self._staged: dict[bytes, memoryview] = {}
        self.storage = Storage(store, records, self.host.get) if store else None
        self._host_seconds = min(self._seconds_to_copy() for _ in range(3))

    async def load(
        self,
        tier: str,
        namespace: bytes,
        names: Sequence[bytes],
        pages: Sequence[int],
        recompute_seconds: float,
    ) -> int:
        """Fill the first pages, and return how many. `recompute_seconds` is for one page."""
        found: list[memoryview] = []
        if tier == "host" and self._host_seconds < recompute_seconds:
            found = [self.host[name] for name in takewhile(self.host.__contains__, names)]
        elif tier == "storage" and self.storage:
            found = await self.storage.read(namespace, names, recompute_seconds)
            self._shelve(dict(zip(names, found, strict=False)))
        if found:
            await asyncio.to_thread(self._copy_in, found, pages)
        return len(found)

    async def stage(self, names: Sequence[bytes], pages: Sequence[int]) -> None:
        """The pages are not held, so their copies count only once rank 0 has vouched for them."""
        wanted = {
            name: page for name, page in zip(names, pages, strict=True) if name not in self.host
        }
        copies = await asyncio.to_thread(self._copy_out, list(wanted.values())) if wanted else []
        self._staged = dict(zip(wanted, copies, strict=True))

    def keep(self, namespace: bytes, names: Sequence[bytes]) -> None:
        staged, self._staged = self._staged, {}
        self._shelve(
            {name: own for name in names if (own := self.host.get(name, staged.get(name)))}
        )
        if self.storage and names:
            self.storage.write(namespace, names)

    def _shelve(self, chain: dict[bytes, memoryview]) -> None:
        for name in reversed(chain):  # A page must outlast those that follow it.
            self.host[name] = chain[name]
            self.host.move_to_end(name)
        while len(self.host) > self._host_pages:
            self.host.popitem(last=False)

    def _copy_out(self, pages: Sequence[int]) -> list[memoryview]:
        with self._beside_the_steps():
            return [self._pool[page].to("cpu", copy=True).numpy().data for page in pages]

    def _copy_in(self, contents: Sequence[memoryview], pages: Sequence[int]) -> None:
        with self._beside_the_steps():
            for content, page in zip(contents, pages, strict=False):
                _copy(self._pool[page], content)

    def _seconds_to_copy(self) -> float:
        page, content = torch.zeros_like(self._pool[0]), self._copy_out([0])[0]
        began = time.perf_counter()
        with self._beside_the_steps():
            _copy(page, content)
        return time.perf_counter() - began

    @contextlib.contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield
        if self._stream:
            self._stream.synchronize()


def _copy(page: torch.Tensor, content: memoryview) -> None:
    values = np.frombuffer(content, np.uint8)
    if page.is_cuda:  # torch takes no buffer that is read-only.
        page.copy_(torch.from_numpy(values if values.flags.writeable else values.copy()))
    else:
        np.copyto(page.numpy(), values)
