"""A gateway from start to drained."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from splitserve.config import GatewayConfig
from splitserve.errors import StartupError
from splitserve.gateway.api.grpc import service as grpc_api
from splitserve.gateway.api.http.app import create_app
from splitserve.gateway.api.http.middleware import Guard
from splitserve.gateway.api.http.server import HttpServer
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.pipeline import UNREAD_SECONDS, Pipeline
from splitserve.gateway.preprocess.defaults import Defaults
from splitserve.gateway.preprocess.preprocessor import Preprocessor
from splitserve.models.spec import load_spec
from splitserve.observability import probes
from splitserve.pretrained import checkpoint, fingerprint
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.rpc import network
from splitserve.rpc.security import RequireKey, front_credentials

logger = logging.getLogger(__name__)


def load(config: GatewayConfig) -> Callable[[asyncio.Event], Awaitable[None]]:
    folder = checkpoint.fetch(config.model, weights=False)
    spec, has_tokenizer = load_spec(folder), bool(checkpoint.vocabulary_files(folder))
    if not has_tokenizer and config.load_format != "dummy":
        raise StartupError(f"the model in {folder} has no tokenizer.json")
    tokenizer = Tokenizer(folder) if has_tokenizer else IdsOnly()
    defaults = Defaults(folder, tokenizer.end_token, spec.vocabulary)
    for name in defaults.unapplied:
        logger.warning("generation_config.json sets %s, which is not implemented", name)
    template = ChatTemplate(tokenizer.pretrained, config.chat_template)
    preprocessor = Preprocessor(
        spec.vocabulary, tokenizer, template, defaults, config.grammar_backend
    )
    fleet = Fleet(config, fingerprint.of_model(folder, spec.digest()))
    capacity, name = Capacity(fleet, config), config.served_model_name or config.model
    metrics = Metrics(fleet, capacity)
    return partial(
        _run, config, Pipeline(name, preprocessor, fleet, capacity, metrics, config.request_timeout)
    )


async def _run(config: GatewayConfig, pipeline: Pipeline, drain: asyncio.Event) -> None:
    grpc_port: asyncio.Future[int] = asyncio.Future()  # known before HTTP is served
    http = HttpServer(Guard(create_app(pipeline, grpc_port.result), config), config)
    checks = lambda: True, lambda: http.started and pipeline.ready
    async with (
        probes.serving(config, *checks, pipeline.metrics.registry),
        asyncio.TaskGroup() as tasks,
    ):
        watching = tasks.create_task(pipeline.fleet.watch())
        opening = tasks.create_task(_open_doors(config, pipeline, http, grpc_port))
        await drain.wait()
        pipeline.capacity.draining = True
        http.end_keep_alive()
        logger.info("draining %d requests", len(pipeline.open_replies))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(config.drain_timeout):
                while pipeline.open_replies or http.busy:
                    await asyncio.sleep(0.05)
        watching.cancel()
        opening.cancel()


async def _open_doors(
    config: GatewayConfig, pipeline: Pipeline, http: HttpServer, bound: asyncio.Future[int]
) -> None:
    tls = front_credentials(config.ssl_certfile, config.ssl_keyfile)
    await pipeline.fleet.settle(wait_for_all=config.wait_for_workers)
    guard = RequireKey(config.api_key, "the API key is missing or wrong")
    grpc_server, grpc_port = network.grpc_server(
        config.host, config.grpc_port, "--grpc-port", guard, tls
    )
    bound.set_result(grpc_port)
    listener = network.bind(config.host, config.port, "--port")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(grpc_api.serve(grpc_server, pipeline, config.drain_timeout))
        tasks.create_task(http.serve_until_cancelled(listener, UNREAD_SECONDS))
        while not http.started:
            await asyncio.sleep(0.01)
        ports = listener.getsockname()[1], grpc_port
        logger.info("HTTP on %s, gRPC on %s", *(network.address(config.host, p) for p in ports))
