"""Starts a decode worker."""

from functools import partial

from splitserve import worker
from splitserve.decode.policy import decode_policy
from splitserve.decode.service import DecodeService
from splitserve.engine.loading import LoadedModel
from splitserve.engine.policy import Order
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.transfer.puller import Puller
from splitserve.transfer.transport import Transport


async def run(model: LoadedModel, order: Order) -> None:
    config = model.config
    puller = Puller(Transport(model.pool, config.host), model.fingerprint, config.transfer_timeout)
    engine = puller.engine = model.engine(decode_policy(config, order), puller)
    add_service = partial(rpc.add_DecodeServiceServicer_to_server, DecodeService(engine))
    await worker.serve("decode", model, engine, add_service)
