"""Rank 0's gRPC calls to all ranks of its worker: for transfers, tiers and adapters, not steps."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

import grpc

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster
from splitserve.rpc.status import from_rpc_error


class RankGroup:
    """The Rank services of one worker.

    `local_rank` is rank 0's service, which is called directly. `followers` are the addresses of
    the other ranks, in order.
    """

    def __init__(self, local_rank: Any, followers: Sequence[str], cluster: Cluster) -> None:
        self._local_rank = local_rank
        self._metadata = cluster.metadata
        self._stubs = [rpc.RankServiceStub(cluster.channel(address)) for address in followers]
        self._attend_calls: list[Any] = []  # Each stays open for as long as its follower lives.

    async def assemble(self) -> list[pb.Shard]:
        """Wait until every rank answers, and return their shards of the pool, in order of rank."""
        self._attend_calls = [
            stub.Attend(pb.AttendRequest(), metadata=self._metadata, wait_for_ready=True)
            for stub in self._stubs
        ]
        shards = [self._local_rank.shard]
        for call in self._attend_calls:
            response = await call.read()
            shards.append(response.shard)
        return shards

    async def wait_for_lost_rank(self) -> int:
        """Wait until a follower is lost, and return its rank. Without followers, wait forever."""
        endings = [asyncio.ensure_future(call.code()) for call in self._attend_calls]
        never: asyncio.Future[Any] = asyncio.Future()  # `wait` refuses an empty list.
        ended, _ = await asyncio.wait([*endings, never], return_when=asyncio.FIRST_COMPLETED)
        return 1 + min(endings.index(ending) for ending in ended)

    async def call_all(self, method: str, request: object) -> list[Any]:
        """Call a method of the Rank service on every rank, and return the responses in order.

        An error is raised only once all the calls have ended.
        """
        calls = [getattr(self._local_rank, method)(request)]
        for stub in self._stubs:
            remote_call = getattr(stub, method)(request, metadata=self._metadata)
            calls.append(_response_of(remote_call))
        responses = await asyncio.gather(*calls, return_exceptions=True)
        for response in responses:
            if isinstance(response, BaseException):
                raise response
        return responses


async def _response_of(call: Awaitable[Any]) -> Any:
    """Return a follower's response, or raise the error that a direct call would have raised."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise from_rpc_error(error) from None
