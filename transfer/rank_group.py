"""Rank 0's calls to the other ranks of its worker, beside the steps."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

import grpc

from splitserve.errors import from_grpc_status
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster


class RankGroup:
    def __init__(self, own: Any, followers: Sequence[str], cluster: Cluster) -> None:
        """`own` is this rank's service, which is called directly."""
        self._own, self._metadata = own, cluster.metadata
        self._stubs = [rpc.RankServiceStub(cluster.channel(address)) for address in followers]
        self._attendances: list[Any] = []

    async def assemble(self) -> list[pb.Shard]:
        """Waits for every rank, and gives its part of the pool."""
        self._attendances = [
            stub.Attend(pb.AttendRequest(), metadata=self._metadata, wait_for_ready=True)
            for stub in self._stubs
        ]
        return [self._own.shard, *[(await call.read()).shard for call in self._attendances]]

    async def until_one_is_lost(self) -> int:
        """Returns its rank."""
        ends = [asyncio.ensure_future(call.code()) for call in self._attendances]
        done, _ = await asyncio.wait([*ends, asyncio.Future()], return_when="FIRST_COMPLETED")
        return 1 + min(map(ends.index, done))

    async def ask(self, method: str, request: object) -> list[Any]:
        """Every rank's response. An error is raised only once all have ended."""
        calls = (getattr(stub, method)(request, metadata=self._metadata) for stub in self._stubs)
        own = getattr(self._own, method)(request)
        responses = await asyncio.gather(own, *map(_response, calls), return_exceptions=True)
        for response in responses:
            if isinstance(response, BaseException):
                raise response
        return responses


async def _response(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise from_grpc_status(error.code().name, error.details() or "a rank failed") from None
