"""Starts a prefill worker."""

from collections.abc import Coroutine
from functools import partial

from splitserve import worker
from splitserve.config import WorkerConfig
from splitserve.engine.loading import LoadedModel, load_model
from splitserve.engine.policy import Order
from splitserve.prefill.policy import prefill_policy
from splitserve.prefill.service import PrefillService
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.transfer.transport import Transport


def load(config: WorkerConfig, order: Order) -> Coroutine[None, None, None]:
    return _run(load_model(config), order)


async def _run(model: LoadedModel, order: Order) -> None:
    config = model.config
    engine = model.engine(prefill_policy(config, order))
    transport = Transport(model.pool, config.host)
    # Between two messages a reader may wait for its own step, and then for a whole read.
    lease_seconds = 3 * config.transfer_timeout
    service = PrefillService(engine, transport.local, model.fingerprint, lease_seconds)
    add_service = partial(rpc.add_PrefillServiceServicer_to_server, service)
    await worker.serve("prefill", model, engine, add_service)
