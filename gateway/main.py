"""Starts a gateway, serves its APIs, and drains it."""

import asyncio
import contextlib
import logging
import resource
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from splitserve.config import GatewayConfig
from splitserve.errors import StartupError
from splitserve.gateway.api.anthropic import routes as anthropic_routes
from splitserve.gateway.api.console import routes as console_routes
from splitserve.gateway.api.grpc import service as grpc_service
from splitserve.gateway.api.grpc.guard import Guard
from splitserve.gateway.api.http import admin
from splitserve.gateway.api.http.app import create_app
from splitserve.gateway.api.http.connection import ConnectionLimits
from splitserve.gateway.api.http.middleware import RequestMiddleware
from splitserve.gateway.api.http.server import HttpServer
from splitserve.gateway.api.openai import routes as openai_routes
from splitserve.gateway.api.pooling import routes as pooling_routes
from splitserve.gateway.api.responses import routes as responses_routes
from splitserve.gateway.api.sglang import routes as sglang_routes
from splitserve.gateway.budget import Budget
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.chat.template import ChatTemplate
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.embedding.embedder import Embedder
from splitserve.gateway.history import History
from splitserve.gateway.images.loader import create_loader
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.pipeline import UNREAD_SECONDS, Pipeline
from splitserve.gateway.preprocess.defaults import SamplingDefaults
from splitserve.gateway.preprocess.preprocessor import Preprocessor
from splitserve.gateway.tenants import ApiKeys
from splitserve.grammar.outlines_backend import check_installed
from splitserve.models.config import load_spec
from splitserve.models.fetch import fetch_served_model, fetch_tokenizer
from splitserve.observability import probes
from splitserve.pretrained import checkpoint, fingerprint
from splitserve.pretrained.overrides import read_config
from splitserve.pretrained.pooling import read_pooling_config
from splitserve.pretrained.tokenizer import IdsOnly, Tokenizer
from splitserve.rpc import network
from splitserve.rpc.security import gateway_credentials

logger = logging.getLogger(__name__)
_START_POLL_SECONDS = 0.01
_DRAIN_POLL_SECONDS = 0.05
# The event loop waits this long for the GIL after each system call, while a thread computes.
_GIL_SWITCH_SECONDS = 0.0005


def load(config: GatewayConfig) -> Callable[[asyncio.Event], Awaitable[None]]:
    """Load the model's tokenizer and settings, and return the function that runs the gateway.

    That function takes an event. It serves until the event is set, and then drains.
    """
    check_installed(config.grammar_backend)
    folder = fetch_served_model(config, weights=False)
    spec = load_spec(folder, config.hf_overrides)
    tokenizer_folder = fetch_tokenizer(config, folder)
    has_tokenizer = bool(checkpoint.vocabulary_files(tokenizer_folder))
    if not has_tokenizer and config.load_format != "dummy":
        raise StartupError(f"the model in {folder} has no {checkpoint.TOKENIZER_FILES}")
    tokenizer = Tokenizer(tokenizer_folder) if has_tokenizer else IdsOnly()
    defaults = SamplingDefaults(folder, tokenizer.end_token, spec.vocab_size, config.hf_overrides)
    for name in defaults.unsupported_settings:
        logger.warning("generation_config.json sets %s, which is not implemented", name)
    template = _load_template(config, tokenizer, folder)
    if template.warning:
        logger.warning("%s", template.warning)
    preprocessor = Preprocessor(
        vocab_size=spec.vocab_size,
        tokenizer=tokenizer,
        template=template,
        defaults=defaults,
        grammar_backend=config.grammar_backend,
    )
    images = create_loader(config, folder, tokenizer.pretrained)
    vision = images.processor.spec.digest() if images.processor else ""
    fleet = Fleet(config, fingerprint.of_model(tokenizer_folder, spec.digest()), vision)
    capacity = Capacity(fleet, config)
    budget = Budget(int(config.request_memory * 1e9), queued_tokens=config.max_queued_tokens or 0)
    pipeline = Pipeline(
        model_name=config.served_model_name or config.model,
        model_aliases=config.model_aliases,
        preprocessor=preprocessor,
        images=images,
        fleet=fleet,
        capacity=capacity,
        metrics=Metrics(fleet, capacity, budget),
        request_timeout=config.request_timeout,
        low_priority_first=config.schedule_low_priority_values_first,
    )
    images.on_decode = pipeline.metrics.decoded_images.inc
    return partial(_run, config, pipeline, Embedder.load(pipeline, config, folder, spec), budget)


def _load_template(
    config: GatewayConfig, tokenizer: Tokenizer | IdsOnly, folder: Path
) -> ChatTemplate:
    """Load the template for chats. A reranker's --chat-template may be for its own roles only."""
    load_file = partial(
        ChatTemplate,
        tokenizer.pretrained,
        escape_special_tokens=config.escape_special_tokens,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
    )
    try:
        return load_file(config.chat_template)
    except StartupError:
        declared = read_pooling_config(folder, read_config(folder, config.hf_overrides))
        if not declared or declared.task != "rerank":
            raise
    return load_file(None)


async def _run(
    config: GatewayConfig,
    pipeline: Pipeline,
    embedder: Embedder,
    budget: Budget,
    drain: asyncio.Event,
) -> None:
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_max_files(), _max_files()))  # for connections
    grpc_port: asyncio.Future[int] = asyncio.Future()  # It is set before HTTP is served.
    history = History(pipeline.metrics)
    app = create_app(
        sglang_routes.create_routes(pipeline, get_grpc_port=grpc_port.result),
        openai_routes.create_routes(pipeline),
        responses_routes.create_routes(pipeline),
        anthropic_routes.create_routes(pipeline),
        pooling_routes.create_routes(pipeline, embedder=embedder),
        admin.create_routes(pipeline, history),
        console_routes.create_routes(),
    )
    metrics = pipeline.metrics
    http_server = HttpServer(
        RequestMiddleware(app, config, budget=budget, metrics=metrics),
        config,
        ConnectionLimits(budget, on_refusal=metrics.record_refusal),
    )
    guard = Guard(ApiKeys(config), budget=budget, metrics=metrics)
    probe_server = probes.serving(
        config,
        live=lambda: True,
        ready=lambda: http_server.started and pipeline.ready,
        registry=metrics.registry,
    )
    async with probe_server, asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(pipeline.fleet.watch())
        trimming = tasks.create_task(budget.process_memory.trim_forever())
        sampling = tasks.create_task(history.sample_forever())
        serving = tasks.create_task(
            _serve(
                config,
                pipeline,
                embedder,
                http_server=http_server,
                guard=guard,
                grpc_port=grpc_port,
            )
        )
        await drain.wait()
        await _drain(pipeline, http_server, config.drain_timeout)
        for task in (watching, trimming, sampling, serving):
            task.cancel()


async def _serve(
    config: GatewayConfig,
    pipeline: Pipeline,
    embedder: Embedder,
    *,
    http_server: HttpServer,
    guard: Guard,
    grpc_port: asyncio.Future[int],
) -> None:
    """Wait for the workers, and then serve gRPC and HTTP until cancelled."""
    credentials = gateway_credentials(config.ssl_certfile, config.ssl_keyfile)
    await pipeline.fleet.wait_for_workers(require_all=config.wait_for_workers)
    logger.info("chat format: %s", pipeline.preprocessor.template.description)
    grpc_server, port = network.grpc_server(
        config.host,
        config.grpc_port,
        flag="--grpc-port",
        guard=guard,
        tls=credentials,
        more_options=[
            *grpc_service.SERVER_OPTIONS,
            ("grpc.max_allowed_incoming_connections", _max_files() // 8),
        ],
    )
    grpc_port.set_result(port)
    listener = network.bind(config.host, config.port, "--port")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(grpc_service.serve(grpc_server, pipeline, embedder, config.drain_timeout))
        tasks.create_task(http_server.serve_until_cancelled(listener, UNREAD_SECONDS))
        while not http_server.started:
            await asyncio.sleep(_START_POLL_SECONDS)
        http_address = network.address(config.host, listener.getsockname()[1])
        grpc_address = network.address(config.host, port)
        logger.info("HTTP on %s, gRPC on %s", http_address, grpc_address)


def _max_files() -> int:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    return hard_limit


async def _drain(pipeline: Pipeline, http_server: HttpServer, timeout: float) -> None:
    """Refuse new requests, and wait up to `timeout` seconds for the open replies to be sent."""
    pipeline.capacity.draining = True
    http_server.end_keep_alive()
    logger.info("draining %d requests", len(pipeline.open_replies))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while pipeline.open_replies or pipeline.capacity.num_choices or http_server.busy:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
