"""Holds a reply's chunks until its client reads them, and charges the request for them."""

import asyncio
from collections.abc import AsyncGenerator

from splitserve.gateway import budget
from splitserve.reply import Chunk

_BYTES_PER_CHUNK = 300
_BYTES_PER_TOKEN = 200  # The same goes for each of the likeliest tokens that it lists.
# An echo's scores stay in the worker's message until they are read.
_BYTES_PER_ECHOED_TOKEN = 80


class ReplyQueue:
    """The chunks that a job has produced and its reader has not taken, and then the job's end."""

    def __init__(self) -> None:
        self._account = budget.current_account()
        self._items: asyncio.Queue[tuple[Chunk | Exception | None, int]] = asyncio.Queue()

    def put(self, chunk: Chunk) -> None:
        """Add a chunk, or raise if the request cannot have the memory."""
        num_bytes = _size_in_memory(chunk)
        self._account.charge(num_bytes, "the part of its reply that has not been read")
        self._items.put_nowait((chunk, num_bytes))

    def end(self, error: Exception | None = None) -> None:
        """Mark the end of the reply. The reader gets `error` after the chunks before it."""
        self._items.put_nowait((error, 0))

    def clear(self) -> None:
        """Drop everything that has not been read."""
        while not self._items.empty():
            _, num_bytes = self._items.get_nowait()
            self._account.refund(num_bytes)

    async def read(self) -> AsyncGenerator[Chunk]:
        """Yield the chunks as they come."""
        time_slice = budget.TimeSlice()
        while True:
            must_wait = self._items.empty()
            item, num_bytes = await self._items.get()
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            if must_wait:
                time_slice = budget.TimeSlice()
            yield item
            self._account.refund(num_bytes)
            await time_slice.yield_if_over()


def _size_in_memory(chunk: Chunk) -> int:
    num_entries = sum(1 + len(token.top) for token in chunk.tokens)
    num_echoed = len(chunk.echo.tokens) if chunk.echo else 0
    return _BYTES_PER_CHUNK + num_entries * _BYTES_PER_TOKEN + num_echoed * _BYTES_PER_ECHOED_TOKEN
