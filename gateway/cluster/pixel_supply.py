"""Sends workers the pixels that they ask for, from the requests that this gateway is serving.

Each tile goes in a call of its own, so it never holds up the stream that requests share.
"""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import grpc

from splitserve.errors import SplitserveError, first_line
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.request import Tile

logger = logging.getLogger(__name__)
_MESSAGE_BYTES = 256 << 10
_SEND_SECONDS = 60.0

ReadTile: TypeAlias = Callable[[], Awaitable[Tile]]


class _Offer(NamedTuple):
    """A request's way to get a tile, and its context, so that it is charged for that."""

    read: ReadTile
    context: contextvars.Context


class PixelSupply:
    """The tiles that the gateway's open requests have, by their keys."""

    def __init__(self) -> None:
        self._offers: dict[bytes, list[_Offer]] = {}

    @contextmanager
    def offering(self, tiles: Mapping[bytes, ReadTile]) -> Iterator[None]:
        """Let workers have these tiles while the block runs."""
        context = contextvars.copy_context()
        offers = {key: _Offer(read, context) for key, read in tiles.items()}
        for key, offer in offers.items():
            self._offers.setdefault(key, []).append(offer)
        try:
            yield
        finally:
            for key, offer in offers.items():
                self._offers[key].remove(offer)
                if not self._offers[key]:
                    del self._offers[key]

    def find(self, key: bytes) -> _Offer | None:
        """Return the oldest offer of a tile, if there is one."""
        return self._offers[key][0] if key in self._offers else None


class TileSender:
    """Answers the requests for pixels of one worker, over one connection."""

    def __init__(
        self, supply: PixelSupply, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]
    ) -> None:
        self._supply = supply
        self._stub = rpc.ImageServiceStub(channel)
        self._metadata = metadata
        self._answers: dict[int, asyncio.Task[None]] = {}  # by the number of the worker's request

    def answer(self, wanted: Iterable[pb.WantedTile]) -> None:
        """Start sending the tiles that a report asks for anew, and stop sending any others."""
        keys = {tile.number: tile.key for tile in wanted}
        for number in self._answers.keys() - keys.keys():
            self._answers.pop(number).cancel()
        for number, key in keys.items():
            if number not in self._answers and (offer := self._supply.find(key)):
                sending = self._send(number, key, offer.read)
                self._answers[number] = asyncio.create_task(sending, context=offer.context.copy())

    async def _send(self, number: int, key: bytes, read: ReadTile) -> None:
        try:
            messages = _messages(key, await read())
            await self._stub.SendTile(messages, timeout=_SEND_SECONDS, metadata=self._metadata)
        except (SplitserveError, grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            logger.info("an image's pixels were not sent: %s", first_line(error))
            self._answers.pop(number, None)  # The worker's next report asks again.


def _messages(key: bytes, tile: Tile) -> Iterator[pb.SendTileRequest]:
    yield pb.SendTileRequest(key=key, scales=tile.scales, offsets=tile.offsets)
    for start in range(0, len(tile.data), _MESSAGE_BYTES):
        yield pb.SendTileRequest(data=bytes(tile.data[start : start + _MESSAGE_BYTES]))
