"""Starts a gateway."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn

from splitserve import checkpoint, fingerprint, network
from splitserve.config import GatewayConfig
from splitserve.errors import StartupError
from splitserve.gateway import grpc_api
from splitserve.gateway.defaults import Defaults
from splitserve.gateway.dispatch import Dispatcher
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.http_api import create_app
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.planner import Planner
from splitserve.gateway.template import ChatTemplate
from splitserve.models.spec import load_spec
from splitserve.tokenizer import IdsOnly, Tokenizer

logger = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command line handles signals, the same way for every role.

    async def serve_until_cancelled(self, listener: socket.socket) -> None:
        serving = asyncio.create_task(self.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            self.should_exit = True  # Open streams get a moment to send their error event.
            await serving


async def run(config: GatewayConfig) -> None:
    pipeline = _load(config)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(pipeline.fleet.watch())
        await (pipeline.fleet.wait_for_all() if config.wait_for_workers else pipeline.fleet.probe())
        grpc_server, grpc_port = network.grpc_server(config.host, config.grpc_port, "--grpc-port")
        listener = network.bind(config.host, config.port, "--port")
        # Longer than clients keep a connection, so that none is closed just as it is reused.
        settings = uvicorn.Config(
            create_app(pipeline),
            log_config=None,
            lifespan="off",
            timeout_keep_alive=120,
            timeout_graceful_shutdown=1,
        )
        tasks.create_task(grpc_api.serve(grpc_server, pipeline))
        tasks.create_task(_HttpServer(settings).serve_until_cancelled(listener))
        ports = listener.getsockname()[1], grpc_port
        logger.info("HTTP on %s, gRPC on %s", *(network.address(config.host, p) for p in ports))


def _load(config: GatewayConfig) -> Pipeline:
    folder = checkpoint.fetch(config.model, weights=False)
    spec, has_tokenizer = load_spec(folder), bool(checkpoint.vocabulary_files(folder))
    if not has_tokenizer and config.load_format != "dummy":
        raise StartupError(f"the model in {folder} has no tokenizer.json")
    tokenizer = Tokenizer(folder) if has_tokenizer else IdsOnly()
    defaults = Defaults(folder, tokenizer.end_token, spec.vocabulary)
    for name in defaults.unapplied:
        logger.warning("generation_config.json sets %s, which is not implemented", name)
    identity = fingerprint.of_model(folder, spec.digest())
    name, fleet = config.served_model_name or config.model, Fleet(config, identity)
    template = ChatTemplate(tokenizer.pretrained, config.chat_template)
    planner = Planner(spec.vocabulary, tokenizer, template, defaults, config.grammar_backend)
    return Pipeline(name, planner, fleet, Dispatcher(fleet))
