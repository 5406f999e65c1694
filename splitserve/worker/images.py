"""The Image service, through which gateways send the pixels that a worker has asked for."""

from collections.abc import AsyncIterator

from splitserve.engine.core import EngineCore
from splitserve.engine.images.queue import ImageQueue
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Tile


class ImageService:
    """Hands each tile to the engine, once it is whole."""

    def __init__(self, engine: EngineCore, queue: ImageQueue) -> None:
        self._engine = engine
        self._queue = queue

    async def SendTile(
        self, requests: AsyncIterator[pb.SendTileRequest], context: object
    ) -> pb.SendTileResponse:
        first = await anext(requests, pb.SendTileRequest())
        if want := self._queue.wants.get(first.key):
            data = bytearray(first.data)
            while len(data) < want.num_bytes and (request := await anext(requests, None)):
                data += request.data
            tile = Tile(data, scales=list(first.scales), offsets=list(first.offsets))
            self._engine.post(self._queue.supply, first.key, tile)
        return pb.SendTileResponse()
