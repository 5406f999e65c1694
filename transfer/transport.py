"""Reading a peer's pages over NIXL.

NIXL has no cancel and no fence: a read that has been posted may write its pages until its handle
reports an end. So `read` returns, or raises, only once that has happened.
"""

import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from splitserve.errors import StartupError, first_line
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer import interface

_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.001, 0.1
_PROBE_BYTES = 32 << 20


class TransferError(Exception):
    """Pages could not be had from a peer."""


@dataclass
class TransferTotals:
    bytes: int = 0
    seconds: float = 0
    failures: int = 0
    bytes_per_second: float = 0  # at the latest pairing


class Transport:
    def __init__(self, pool: torch.Tensor, host: str, asked_interface: str | None = None) -> None:
        os.environ["UCX_NET_DEVICES"] = interface.choose(host, asked_interface)  # It is read once.
        from nixl import _bindings as nixl

        self._nixl, self._pool = nixl, pool
        self._page_bytes, self.totals = pool[0].nbytes, TransferTotals()
        # Between local processes a read is a blocking copy, so it has a thread of its own.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="nixl")
        # Somewhere to read to when measuring a link: no page is at stake if that read stalls.
        self._probe = torch.zeros_like(pool[: max(1, _PROBE_BYTES // self._page_bytes)])
        if pool.is_cuda:  # UCX uses the calling thread's CUDA context.
            torch.cuda.set_device(pool.device)
            self._thread.submit(torch.cuda.set_device, pool.device).result()
            torch.cuda.synchronize()
        # nixl's Python wrapper fixes the delay at 0, and its progress thread then spins a core.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        boot_id = uuid.uuid4().hex
        try:
            self._agent = nixl.nixlAgent(boot_id, config)
            backend = self._agent.createBackend("UCX", {})
            for memory in (pool, self._probe):
                region = memory.data_ptr(), memory.nbytes, memory.device.index or 0, ""
                self._agent.registerMem(
                    nixl.nixlRegDList(self._kind(_describe(memory)), [region]), [backend]
                )
        except Exception as error:  # NIXL's errors share no base class.
            raise StartupError(f"NIXL cannot start: {first_line(error)}") from error
        self.local = _describe(pool, boot_id=boot_id, agent_metadata=self._agent.getLocalMD())

    async def connect(self, peer: pb.Pool) -> None:
        await self._call(self._agent.loadRemoteMD, peer.agent_metadata)

    async def disconnect(self, peer: pb.Pool) -> None:
        with contextlib.suppress(TransferError):  # NIXL drops a dead peer by itself.
            await self._call(self._agent.invalidateRemoteMD, peer.boot_id)

    async def read(self, peer: pb.Pool, theirs: Sequence[int], ours: Sequence[int]) -> None:
        """Copy pages into our pool. Do not cancel this: shield it, and keep the pages held."""
        if len(theirs) != len(ours) or max(theirs) >= peer.pages:
            raise TransferError("the peer announced pages that it cannot have")
        began = time.perf_counter()
        await self._read(peer, theirs, self.local, ours)
        self.totals.bytes += len(ours) * self._page_bytes
        self.totals.seconds += time.perf_counter() - began

    async def measure(self, peer: pb.Pool) -> float:
        """Bytes per second from a peer. The first read sets up the connection."""
        pages = range(min(len(self._probe), peer.pages))
        for _ in range(2):
            began = time.perf_counter()
            await self._read(peer, pages, _describe(self._probe), pages)
        self.totals.bytes_per_second = len(pages) * self._page_bytes / (time.perf_counter() - began)
        return self.totals.bytes_per_second

    async def _read(
        self, peer: pb.Pool, theirs: Sequence[int], target: pb.Pool, ours: Sequence[int]
    ) -> None:
        sides = self._descriptors(target, ours), self._descriptors(peer, theirs)
        handle = await self._call(
            self._agent.createXferReq, self._nixl.NIXL_READ, *sides, peer.boot_id
        )
        try:
            status, pause = await self._call(self._agent.postXferReq, handle), _FIRST_POLL_SECONDS
            while status == self._nixl.NIXL_IN_PROG:
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, _SLOWEST_POLL_SECONDS)
                status = await self._call(self._agent.getXferStatus, handle)
        finally:
            with contextlib.suppress(TransferError):
                await self._call(self._agent.releaseXferReq, handle)
        if status != self._nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL reports {status}")

    def _descriptors(self, pool: pb.Pool, pages: Sequence[int]) -> Any:
        rows = [
            (pool.address + page * self._page_bytes, self._page_bytes, pool.gpu) for page in pages
        ]
        return self._nixl.nixlXferDList(self._kind(pool), np.array(rows, np.uint64))

    def _kind(self, pool: pb.Pool) -> Any:
        return self._nixl.VRAM_SEG if pool.HasField("gpu") else self._nixl.DRAM_SEG

    async def _call(self, function: Callable[..., Any], *args: object) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        except Exception as error:  # NIXL's errors share no base class.
            raise TransferError(f"NIXL reports {first_line(error)}") from error


def _describe(memory: torch.Tensor, **more: Any) -> pb.Pool:
    return pb.Pool(address=memory.data_ptr(), pages=len(memory), gpu=memory.device.index, **more)
