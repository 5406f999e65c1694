"""Receives the bytes of gRPC messages, without letting many large ones fill the memory.

Once asked for a message, gRPC takes in all of it, and does not say how much has come. So this
watches the memory of the process instead. A small message comes at once. If memory grows much
while others are still arriving, those are refused, except for the oldest.

gRPC copies a message on the event loop. So after a large one, the next is refused for a while.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from splitserve.errors import OverloadedError
from splitserve.gateway.budget.process_memory import ProcessMemory

_CHECK_SECONDS = 0.01
_MAX_CHECKS_IF_SMALL = 3  # A small message comes within these, even if the event loop is busy.
_MAX_GROWTH_BYTES = 96 << 20  # One message of the largest size does not reach this.
_MAX_BYTES_PER_SECOND = 24 << 20  # More than a gateway can tokenize.
_MIN_BYTES_TO_REST = 4 << 20
_REST_SECONDS_PER_BYTE = 1e-8
_BURST_SECONDS = 1.0
_MAX_GROWTH_BYTES_OVER_RATE = 8 << 20


@dataclass
class _Read:
    """A message that has been asked for."""

    result: asyncio.Future[object]
    first_check: int  # the number of checks that had been made by then


class Receiver:
    """Reads the messages of all of a server's calls."""

    def __init__(self, process_memory: ProcessMemory) -> None:
        self._process_memory = process_memory
        self._reads: dict[asyncio.Task[object], _Read] = {}  # the oldest first
        self._num_checks = 0
        self._timer: asyncio.TimerHandle | None = None
        self._lowest_bytes = 0  # of uncharged memory, since the checks began
        self._busy_until = 0.0  # when the messages so far would have come, at the highest rate

    async def receive(self, context: Any) -> bytes | None:
        """Return the bytes of a call's next message, or None if it has no more."""
        loop = asyncio.get_running_loop()
        # gRPC leaks the message of a read that is cancelled. So this task ends only with its call.
        reading = asyncio.create_task(context.read())
        read = _Read(result=loop.create_future(), first_check=self._num_checks)
        self._reads[reading] = read
        reading.add_done_callback(self._finish)
        if not self._timer:
            self._lowest_bytes = self._process_memory.uncharged_bytes()
            self._timer = loop.call_later(_CHECK_SECONDS, self._check)
        data = await read.result
        if not isinstance(data, bytes):
            return None
        started_at = max(self._busy_until, time.monotonic())
        self._busy_until = started_at + len(data) / _MAX_BYTES_PER_SECOND
        if len(data) > _MIN_BYTES_TO_REST:  # Let others catch up before the parsing begins.
            await asyncio.sleep(len(data) * _REST_SECONDS_PER_BYTE)
        return data

    def _finish(self, reading: asyncio.Task[object]) -> None:
        result = self._reads.pop(reading).result
        has_failed = reading.cancelled() or reading.exception()
        if not result.done():
            result.set_result(None if has_failed else reading.result())

    def _check(self) -> None:
        self._timer = None
        if not self._reads:
            return
        self._num_checks += 1
        num_bytes = self._process_memory.uncharged_bytes()
        self._lowest_bytes = min(self._lowest_bytes, num_bytes)
        is_over_rate = self._busy_until > time.monotonic() + _BURST_SECONDS
        max_growth = _MAX_GROWTH_BYTES_OVER_RATE if is_over_rate else _MAX_GROWTH_BYTES
        has_grown = num_bytes > self._lowest_bytes + max_growth
        if has_grown and self._refuse_slow_reads(num_spared=0 if is_over_rate else 1):
            self._lowest_bytes = num_bytes - max_growth // 2
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _refuse_slow_reads(self, num_spared: int) -> bool:
        """Refuse the messages that are slow to arrive, and return whether all were judged."""
        pending = [read for read in self._reads.values() if not read.result.done()]
        slow = [
            read for read in pending if self._num_checks - read.first_check > _MAX_CHECKS_IF_SMALL
        ]
        for read in slow[num_spared:]:
            message = "the server is overloaded: too many large messages are arriving at once"
            read.result.set_exception(OverloadedError(message))
        return len(slow) == len(pending)
