"""Keeps the memory that the process really takes close to what its requests are charged for."""

import asyncio
import ctypes
import gc
import itertools

import psutil

from splitserve.gateway.budget.memory import MemoryBudget

_M_MMAP_THRESHOLD = -3  # an option of glibc's `mallopt`
_MMAP_BYTES = 1 << 20  # A block of this size goes back to the system as soon as it is freed.
_CHECK_SECONDS = 0.1
_CHECKS_PER_COLLECTION = 200  # while requests hold little
_MAX_SLACK_BYTES = 48 << 20
_MAX_BUSY_GARBAGE_BYTES = 192 << 20  # A collection is slow while requests hold much.
_NEVER = 2**31 - 1


class ProcessMemory:
    """The resident memory of the process, beyond what it had at the start."""

    def __init__(self, memory: MemoryBudget) -> None:
        self._memory = memory
        self._process = psutil.Process()
        self._idle_bytes: int = self._process.memory_info().rss

    def uncharged_bytes(self) -> int:
        """Return how much the process has grown beyond what requests are charged for."""
        resident_bytes: int = self._process.memory_info().rss
        return max(0, resident_bytes - self._idle_bytes - self._memory.used_bytes)

    async def trim_forever(self) -> None:
        """Give memory back to the system whenever much has gathered that no request is charged for.

        Full garbage collections are made only here. Python would make them while a request builds
        many objects, which is when they take longest and find least.
        """
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
        gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
        kept_bytes = 0  # what could not be given back, such as the router's index
        for tick in itertools.count():
            await asyncio.sleep(_CHECK_SECONDS)
            is_quiet = self._memory.used_bytes < _MAX_SLACK_BYTES
            is_due = is_quiet and tick % _CHECKS_PER_COLLECTION == 0
            if self.uncharged_bytes() > kept_bytes + _MAX_SLACK_BYTES:
                await asyncio.to_thread(libc.malloc_trim, 0)
            max_garbage_bytes = _MAX_SLACK_BYTES if is_quiet else _MAX_BUSY_GARBAGE_BYTES
            if is_due or self.uncharged_bytes() > kept_bytes + max_garbage_bytes:
                gc.collect()
                await asyncio.to_thread(libc.malloc_trim, 0)
                kept_bytes = self.uncharged_bytes()
            kept_bytes = min(kept_bytes, self.uncharged_bytes())
