"""A rank other than the first. It lives exactly as long as that one."""

import asyncio
import threading

from prometheus_client import CollectorRegistry

from splitserve.engine.parallel.steps import follow
from splitserve.engine.startup.loading import LoadedModel
from splitserve.observability import probes
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster
from splitserve.worker.rank import Rank


async def serve_follower(model: LoadedModel, drain: asyncio.Event) -> None:
    """Draining is up to rank 0, which needs this one until it has finished."""
    config, process_group, rank = model.config, model.process_group, Rank(model)
    assert process_group and process_group.reservation
    threading.Thread(
        target=follow, args=(model.runner, process_group), name="engine", daemon=True
    ).start()
    server, _ = Cluster(config).server(config.host, process_group.reservation.getsockname()[1])
    rpc.add_RankServiceServicer_to_server(rank, server)
    await server.start()
    async with probes.serving(config, lambda: True, lambda: True, CollectorRegistry()):
        await rank.leader_gone.wait()
    process_group.leave("rank 0 has hung up")
