"""Receives the bytes of gRPC messages, without letting many large ones fill the memory.

Once asked for a message, gRPC takes in all of it, and does not say how much has come. So this
watches the memory of the process instead. A small message comes at once. If memory grows while
others are still arriving, each of those is charged as the largest that there can be.
"""

import asyncio
from typing import Any

from splitserve.gateway import budget
from splitserve.gateway.budget.process_memory import ProcessMemory
from splitserve.rpc.network import MAX_REQUEST_BYTES

_POLL_SECONDS = 0.01
_NUM_FIRST_POLLS = 3  # A small message comes within these, even if the event loop is busy.
_MAX_NEW_READS = 4  # that are within their first polls
_MAX_UNCHARGED_BYTES = 64 << 20
_COPIES = 3  # of a message, at the moment when gRPC hands it to Python


class Receiver:
    """Reads the messages of all of a server's calls."""

    def __init__(self, process_memory: ProcessMemory) -> None:
        self._process_memory = process_memory
        self._new_reads = asyncio.Semaphore(_MAX_NEW_READS)
        self._uncharged_reads: set[object] = set()
        self._bytes_before = 0  # uncharged, when the first of those reads began

    async def receive(self, context: Any) -> bytes | None:
        """Return the bytes of a call's next message, or None if it has no more."""
        reading: asyncio.Future[object] | None = None
        try:
            async with self._new_reads:
                reading = self._start_read(context)
                for _ in range(_NUM_FIRST_POLLS):
                    if not reading.done():
                        await asyncio.wait([reading], timeout=_POLL_SECONDS)
            while not reading.done() and not self._memory_has_grown():
                await asyncio.wait([reading], timeout=_NUM_FIRST_POLLS * _POLL_SECONDS)
            self._uncharged_reads.remove(reading)
            num_bytes = 0 if reading.done() else _COPIES * MAX_REQUEST_BYTES
            with budget.holding(num_bytes, "a message that is still arriving"):
                data = await reading
        finally:
            self._uncharged_reads.discard(reading)
            if reading:
                reading.cancel()
        return data if isinstance(data, bytes) else None

    def _start_read(self, context: Any) -> "asyncio.Future[object]":
        if not self._uncharged_reads:
            self._bytes_before = self._process_memory.uncharged_bytes()
        reading: asyncio.Future[object] = asyncio.ensure_future(context.read())
        self._uncharged_reads.add(reading)
        return reading

    def _memory_has_grown(self) -> bool:
        return self._process_memory.uncharged_bytes() > self._bytes_before + _MAX_UNCHARGED_BYTES
