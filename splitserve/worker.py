"""The process around an engine, whatever its role."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import asdict

import grpc

from splitserve import network
from splitserve.engine.loading import LoadedModel
from splitserve.engine.loop import Engine
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc

logger = logging.getLogger(__name__)


class WorkerService:
    def __init__(self, role: str, model: LoadedModel, engine: Engine) -> None:
        self._role, self._model, self._engine = role, model, engine

    async def Info(self, request: pb.InfoRequest, context: object) -> pb.InfoResponse:
        return pb.InfoResponse(
            role=self._role,
            pid=os.getpid(),
            fingerprint=self._model.fingerprint,
            max_length_tokens=self._engine.max_length,
            page_size_tokens=self._model.config.page_size,
            pages=pb.PageCounts(**asdict(self._engine.pages)),
        )


async def serve(
    role: str, model: LoadedModel, engine: Engine, add_service: Callable[[grpc.aio.Server], None]
) -> None:
    """Answer calls until cancelled."""
    # The engine's thread needs the GIL back after each kernel call. The default wait is 5 ms.
    sys.setswitchinterval(0.0005)
    host = model.config.host
    server, port = network.grpc_server(host, model.config.port, "--port")
    rpc.add_WorkerServiceServicer_to_server(WorkerService(role, model, engine), server)
    add_service(server)
    await server.start()
    tokens = engine.pages.total * model.config.page_size
    logger.info("ready on %s, with a pool of %d tokens", network.address(host, port), tokens)
    try:
        await engine.run()
    finally:
        await server.stop(grace=None)
