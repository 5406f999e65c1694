"""The Rank service: what each rank does for rank 0 besides steps. worker.proto has the calls."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import torch

from splitserve.engine.startup.loading import LoadedModel
from splitserve.errors import InvalidRequestError, StartupError
from splitserve.models.lora.peft import read_adapter
from splitserve.models.page_layout import PoolLayout
from splitserve.pretrained import checkpoint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc.status import abort_on_error
from splitserve.system.host import memory_bytes
from splitserve.transfer.shard_reader import ShardReader, StatePoolMemory
from splitserve.transfer.tiers.host_cache import HostCache
from splitserve.transfer.tiers.record import RecordFormat
from splitserve.transfer.tiers.storage import Store, open_store


def _local_or_remote(method: Callable[[Any, Any], Awaitable[Any]]) -> Any:
    """Let a method be called both over gRPC and directly, as rank 0 calls its own service.

    A direct call passes no gRPC context, and gets an error as an exception and not as a status.
    """

    @functools.wraps(method)
    async def handler(self: Any, request: Any, context: Any = None) -> Any:
        if context is None:
            return await method(self, request)
        async with abort_on_error(context):
            return await method(self, request)

    return handler


class Rank:
    """One rank's transfers, tiers and LoRA slots, behind the Rank service."""

    def __init__(self, model: LoadedModel) -> None:
        config = model.config
        self._index = model.shard.tp_rank
        self._lora_slots = model.runner.slots
        self._reader = ShardReader(
            pool=model.pool,
            host=config.host,
            interface=config.transfer_interface,
            timeout=config.transfer_timeout,
            sections=describe_sections(model.layout.pages),
            state_pool=_state_pool_memory(model),
        )
        self.shard = self._reader.shard
        self.leader_gone = asyncio.Event()  # Set when rank 0 ends its Attend call.
        if config.enable_hierarchical_cache:
            self._storage_bytes = int(config.hicache_storage_size * 1e9)
            store = open_store(config.hicache_storage, self._storage_bytes)
            # By whether they hold state pages.
            self.host_caches = {False: _build_host_cache(model, self.shard, store, states=False)}
            if self.shard.state_sections:
                self.host_caches[True] = _build_host_cache(model, self.shard, store, states=True)

    async def Attend(self, request: object, context: Any) -> AsyncIterator[pb.AttendResponse]:
        try:
            yield pb.AttendResponse(shard=self.shard)
            await asyncio.Future()  # The stream stays open until rank 0 is gone.
        finally:
            self.leader_gone.set()

    @_local_or_remote
    async def Connect(self, request: pb.ConnectRequest) -> pb.ConnectResponse:
        self._reader.connect(request.peer, self._index)
        return pb.ConnectResponse()

    @_local_or_remote
    async def Disconnect(self, request: pb.DisconnectRequest) -> pb.DisconnectResponse:
        self._reader.disconnect(request.boot_id)
        return pb.DisconnectResponse()

    @_local_or_remote
    async def Read(self, request: pb.ReadRequest) -> pb.ReadResponse:
        num_bytes = await self._reader.read(
            request.boot_id,
            remote_pages=request.theirs,
            local_pages=request.ours,
            states=request.states,
        )
        return pb.ReadResponse(bytes=num_bytes)

    @_local_or_remote
    async def Measure(self, request: pb.MeasureRequest) -> pb.MeasureResponse:
        bytes_per_second = await self._reader.measure(request.boot_id)
        is_direct = self._reader.reads_directly(request.boot_id)
        return pb.MeasureResponse(bytes_per_second=bytes_per_second, is_direct=is_direct)

    @_local_or_remote
    async def Load(self, request: pb.LoadRequest) -> pb.LoadResponse:
        loaded = await self.host_caches[request.states].load(
            tier=request.tier,
            namespace=request.namespace,
            page_hashes=request.names,
            pages=request.pages,
            recompute_seconds=request.rival_seconds,
        )
        return pb.LoadResponse(pages=loaded.num_pages, foreign=loaded.is_foreign)

    @_local_or_remote
    async def Find(self, request: pb.FindRequest) -> pb.FindResponse:
        return pb.FindResponse(names=await self.host_caches[True].find(request.names))

    @_local_or_remote
    async def Stage(self, request: pb.StageRequest) -> pb.StageResponse:
        await self.host_caches[request.states].stage(
            page_hashes=request.names, pages=request.pages, foreign_pages=set(request.foreign_pages)
        )
        return pb.StageResponse()

    @_local_or_remote
    async def Keep(self, request: pb.KeepRequest) -> pb.KeepResponse:
        self.host_caches[request.states].keep(request.namespace, page_hashes=list(request.names))
        return pb.KeepResponse()

    @_local_or_remote
    async def Tiers(self, request: pb.TiersRequest) -> pb.TiersResponse:
        is_writing = False
        usage = pb.TierUsage()
        for host_cache in self.host_caches.values():
            if request.clear_host:
                host_cache.clear()
            usage.host_bytes += host_cache.used_bytes
            usage.host_capacity_bytes += host_cache.capacity_bytes
            if host_cache.storage:
                await host_cache.storage.ready()
                usage.storage_bytes = max(usage.storage_bytes, host_cache.storage.used_bytes)
                usage.storage_capacity_bytes = self._storage_bytes
                is_writing |= host_cache.storage.busy
        return pb.TiersResponse(writing=is_writing, usage=usage)

    @_local_or_remote
    async def LoadAdapter(self, request: pb.LoadAdapterRequest) -> pb.LoadAdapterResponse:
        try:
            digest = await asyncio.to_thread(self._load_adapter, request.path)
        except StartupError as error:
            raise InvalidRequestError(f"cannot use the adapter {request.path}: {error}") from error
        return pb.LoadAdapterResponse(digest=digest)

    @_local_or_remote
    async def KeepAdapters(self, request: pb.KeepAdaptersRequest) -> pb.KeepAdaptersResponse:
        if self._lora_slots:
            loaded = self._lora_slots.loaded
            for digest in loaded.keys() - set(request.digests):
                del loaded[digest]
        return pb.KeepAdaptersResponse()

    def _load_adapter(self, path: str) -> str:
        """Fetch and load an adapter, and return the digest of its content."""
        if not self._lora_slots:
            raise StartupError("the worker was started without --enable-lora")
        adapter = read_adapter(checkpoint.fetch_adapter(path))
        self._lora_slots.load(adapter)
        return adapter.digest


def describe_sections(layout: PoolLayout) -> list[pb.Section]:
    """Return a rank's sections of a page, as its peers are told them."""
    return [
        pb.Section(
            first_head=section.heads.start,
            heads=len(section.heads),
            first_layer=section.slots.start,
            layers=len(section.slots),
            unit_bytes=section.slot_bytes,
        )
        for section in layout.sections
    ]


def _state_pool_memory(model: LoadedModel) -> StatePoolMemory | None:
    pools = model.pools
    if not model.layout.states.sections:
        return None
    return StatePoolMemory(
        memory=pools.memory,
        offset=pools.states.data_ptr() - pools.memory.data_ptr(),
        num_pages=len(pools.states),
        sections=describe_sections(model.layout.states),
    )


def _build_host_cache(
    model: LoadedModel, shard: pb.Shard, store: Store | None, *, states: bool
) -> HostCache:
    pool = model.pools.states if states else model.pool
    fingerprint = _stored_fingerprint(model, shard, states=states)
    return HostCache(
        pool=pool,
        max_pages=_num_host_pages(model, pool),
        store=store,
        record_format=RecordFormat(fingerprint, pool[0].nbytes, states=states),
    )


def _num_host_pages(model: LoadedModel, pool: torch.Tensor) -> int:
    """Return the host tier's size for one pool, from --hicache-size or else --hicache-ratio."""
    config = model.config
    pools_bytes = model.pool.nbytes + model.pools.states.nbytes  # of this rank's shards
    if config.hicache_size:
        bytes_per_rank = config.hicache_size * 1e9 / config.num_ranks
        num_pages = int(bytes_per_rank * len(pool) // pools_bytes)
    else:
        num_pages = int(config.hicache_ratio * len(pool))
    bytes_per_node = num_pages / len(pool) * pools_bytes * config.num_ranks / config.nnodes
    if bytes_per_node > memory_bytes():
        raise StartupError(
            f"the host tier would take {bytes_per_node / 1e9:.0f} GB, which is more memory than"
            " there is: see --hicache-size"
        )
    return max(1, num_pages)


def _stored_fingerprint(model: LoadedModel, shard: pb.Shard, *, states: bool) -> dict[str, str]:
    """Return the fingerprint under which this rank's shard of a page is stored."""
    # How workers talk to each other has no bearing on what a page holds.
    fingerprint = {name: value for name, value in model.fingerprint.items() if name != "protocol"}
    sections = shard.state_sections if states else shard.sections
    if states:
        fingerprint["pool"] = "states"
    return fingerprint | {
        "parallel": model.shard.numerics,
        "heads": " ".join(f"{part.first_head}+{part.heads}" for part in sections),
        "layers": " ".join(f"{part.first_layer}+{part.layers}" for part in sections),
    }
