"""Starts a decode worker."""

import asyncio
from collections.abc import Coroutine
from functools import partial

from splitserve import checkpoint, worker
from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.decode.service import DecodeService
from splitserve.engine.loading import LoadedModel, load_model
from splitserve.engine.policy import Order
from splitserve.grammar.compiler import GrammarCompiler, backends
from splitserve.models.spec import load_spec
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.tokenizer import Tokenizer
from splitserve.transfer.puller import Puller
from splitserve.transfer.transport import Transport


def load(config: WorkerConfig, order: Order) -> Coroutine[None, None, None]:
    folder = checkpoint.fetch(config.model, weights=False)
    if not checkpoint.vocabulary_files(folder):
        return _run(load_model(config), order, None)
    tokenizer = Tokenizer(folder)
    grammars = GrammarCompiler(backends(tokenizer, load_spec(folder).vocabulary))
    return _run(load_model(config, tokenizer.size), order, grammars)


async def _run(model: LoadedModel, order: Order, grammars: GrammarCompiler | None) -> None:
    config = model.config
    puller = Puller(Transport(model.pool, config.host), model.fingerprint, config.transfer_timeout)
    engine = puller.engine = model.engine(decode_policy(config, order), puller)
    service = DecodeService(engine, grammars)
    async with asyncio.TaskGroup() as tasks:
        if grammars:
            tasks.create_task(grammars.sandbox.watch())
        add_service = partial(rpc.add_DecodeServiceServicer_to_server, service)
        await worker.serve("decode", model, engine, add_service)
