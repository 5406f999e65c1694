"""The Rank service: what each rank does beside its steps, when rank 0 asks."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from splitserve.engine.startup.loading import LoadedModel
from splitserve.errors import InvalidRequestError, SplitserveError, StartupError
from splitserve.models.lora.peft import read_adapter
from splitserve.pretrained import checkpoint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.system.host import memory_bytes
from splitserve.transfer.nixl_agent import NixlAgent
from splitserve.transfer.tiers.host_cache import HostCache
from splitserve.transfer.tiers.record import Records
from splitserve.transfer.tiers.storage import open_store

logger = logging.getLogger(__name__)


def _call(method: Callable[[Any, Any], Awaitable[Any]]) -> Any:
    """Rank 0 calls its own service with no context, and gets the error itself."""

    @functools.wraps(method)
    async def answer(self: Any, request: Any, context: Any = None) -> Any:
        try:
            return await method(self, request)
        except SplitserveError as error:
            if context is None:
                raise
            await context.abort(grpc.StatusCode[error.grpc_status], str(error))

    return answer


class Rank:
    def __init__(self, model: LoadedModel) -> None:
        config, shard, spec = model.config, model.shard, model.spec
        self._slots, starts = model.runner.slots, (shard.kv_heads(spec)[0], shard.layers(spec)[0])
        self._transport = NixlAgent(model.pool, config.host, config.transfer_interface, starts)
        self.shard, self._turn = self._transport.shard, shard.index
        self.leader_gone = asyncio.Event()
        if config.enable_hierarchical_cache:
            self.host_cache = _host_cache(model, self.shard)

    async def Attend(self, request: object, context: Any) -> AsyncIterator[pb.AttendResponse]:
        try:
            yield pb.AttendResponse(shard=self.shard)
            await asyncio.Future()
        finally:
            self.leader_gone.set()

    @_call
    async def Connect(self, request: pb.ConnectRequest) -> pb.ConnectResponse:
        await self._transport.connect(request.peer, self._turn)
        return pb.ConnectResponse()

    @_call
    async def Disconnect(self, request: pb.DisconnectRequest) -> pb.DisconnectResponse:
        await self._transport.disconnect(request.boot_id)
        return pb.DisconnectResponse()

    @_call
    async def Read(self, request: pb.ReadRequest) -> pb.ReadResponse:
        size = await self._transport.read(request.boot_id, request.theirs, request.ours)
        return pb.ReadResponse(bytes=size)

    @_call
    async def Measure(self, request: pb.MeasureRequest) -> pb.MeasureResponse:
        return pb.MeasureResponse(bytes_per_second=await self._transport.measure(request.boot_id))

    @_call
    async def Load(self, request: pb.LoadRequest) -> pb.LoadResponse:
        wanted = request.namespace, request.names, request.pages
        return pb.LoadResponse(
            pages=await self.host_cache.load(request.tier, *wanted, request.rival_seconds)
        )

    @_call
    async def Stage(self, request: pb.StageRequest) -> pb.StageResponse:
        await self.host_cache.stage(request.names, request.pages)
        return pb.StageResponse()

    @_call
    async def Keep(self, request: pb.KeepRequest) -> pb.KeepResponse:
        self.host_cache.keep(request.namespace, list(request.names))
        return pb.KeepResponse()

    @_call
    async def Tiers(self, request: pb.TiersRequest) -> pb.TiersResponse:
        if request.clear_host:
            self.host_cache.host.clear()
        if storage := self.host_cache.storage:
            await storage.ready()
        return pb.TiersResponse(writing=bool(storage and storage.busy))

    @_call
    async def LoadAdapter(self, request: pb.LoadAdapterRequest) -> pb.LoadAdapterResponse:
        try:
            return pb.LoadAdapterResponse(digest=await asyncio.to_thread(self._load, request.path))
        except StartupError as error:
            raise InvalidRequestError(f"cannot use the adapter {request.path}: {error}") from error

    @_call
    async def KeepAdapters(self, request: pb.KeepAdaptersRequest) -> pb.KeepAdaptersResponse:
        loaded = self._slots.loaded if self._slots else {}
        for digest in loaded.keys() - set(request.digests):
            del loaded[digest]
        return pb.KeepAdaptersResponse()

    def _load(self, path: str) -> str:
        if not self._slots:
            raise StartupError("the worker was started without --enable-lora")
        self._slots.load(adapter := read_adapter(checkpoint.fetch_adapter(path)))
        return adapter.digest


def _host_cache(model: LoadedModel, shard: pb.Shard) -> HostCache:
    config, pool, page_bytes = model.config, model.pool, model.pool[0].nbytes
    own_bytes = (config.hicache_size or 0) * 1e9 / config.ranks
    host_pages = int(own_bytes // page_bytes if own_bytes else config.hicache_ratio * len(pool))
    if (needed := host_pages * page_bytes * config.ranks / config.nnodes) > memory_bytes():
        raise StartupError(
            f"the host tier would take {needed / 1e9:.0f} GB, which is more memory than there is:"
            " see --hicache-size"
        )
    # How workers talk to each other has no bearing on what a page holds.
    fingerprint = {name: own for name, own in model.fingerprint.items() if name != "protocol"} | {
        "parallel": model.shard.numerics,
        "heads": f"{shard.first_head}+{shard.heads}",
        "layers": f"{shard.first_layer}+{shard.layers}",
    }
    store = open_store(config.hicache_storage, int(config.hicache_storage_size * 1e9))
    return HostCache(pool, max(1, host_pages), store, Records(fingerprint, page_bytes))
