"""The HTTP routes for those who run the server: health, metrics, the cache and LoRA adapters."""

from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, generate_latest
from pydantic import AliasChoices, Field

from splitserve.errors import UnavailableError
from splitserve.gateway.api.http import shapes
from splitserve.gateway.api.http.app import Routes, describe_body
from splitserve.gateway.api.http.body import Json, read_body
from splitserve.gateway.api.http.policy import Key
from splitserve.gateway.api.http.shapes import replies
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.history import History
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.schema.base import StrictModel, invalid, parse
from splitserve.gateway.schema.options import Options
from splitserve.observability.metrics import WorkerMetrics
from splitserve.observability.probes import METRICS_TYPE
from splitserve.rpc.wire import fields_of
from splitserve.version import VERSION

_PROBE_SECONDS = 20.0


class UnloadAdapter(StrictModel):
    """The name of a LoRA adapter to unload."""

    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapter(UnloadAdapter):
    """A LoRA adapter to load: the name that requests will use, and where workers can find it."""

    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")


class SetRole(StrictModel):
    """A worker's address, as /server_info gives it, and the role that it is to take."""

    worker: str = Field(max_length=256)
    role: Literal["prefill", "decode"]


class AbortRequest(StrictModel):
    """The request to end: its `rid`, its X-Request-ID or its reply's id. Or else all of them."""

    rid: str = Field("", validation_alias=AliasChoices("rid", "request_id"))
    abort_all: bool = False


def create_routes(pipeline: Pipeline, history: History) -> Routes:
    """Return the probes, and the routes that take the admin key."""
    router = APIRouter()
    _add_probes(router, pipeline)
    _add_admin_routes(router, pipeline)
    _add_reports(router, pipeline, history)
    return Routes(router, body_classes=[LoadAdapter, UnloadAdapter, SetRole, AbortRequest])


def _add_probes(router: APIRouter, pipeline: Pipeline) -> None:
    @router.get("/health", responses=replies(shapes.Status), tags=[Key.NONE])
    async def health() -> Json:
        """Report that the gateway is alive."""
        return {"status": "ok"}

    @router.get("/ready", responses=replies(shapes.Status), tags=[Key.NONE])
    @router.api_route("/ping", methods=["GET", "POST"], tags=[Key.NONE], include_in_schema=False)
    async def ready() -> Json:
        """Report that the gateway takes requests, or answer 503 if it does not."""
        if not pipeline.ready:
            is_draining = pipeline.capacity.draining
            raise UnavailableError("draining" if is_draining else "no decode worker is ready")
        return {"status": "ready"}

    @router.get("/health_generate", responses=replies(shapes.Status))
    async def health_generate() -> Json:
        """Generate one token, to show that a worker answers."""
        job = GenerationJob(inputs=[PromptInput([0], parse(Options, {"max_tokens": 1}))])
        deadline = Deadline(_PROBE_SECONDS)
        async for _ in pipeline.generate(job, trace_context.get(), deadline):
            pass
        return {"status": "ok"}

    @router.get("/version", responses=replies(shapes.Version))
    async def version() -> Json:
        """Give the version of splitserve."""
        return {"version": VERSION}

    @router.get("/load", responses=replies(shapes.ServerLoad))
    async def load() -> Json:
        """Give the number of choices that this gateway has in flight."""
        return {"server_load": pipeline.capacity.num_choices}


def _add_admin_routes(router: APIRouter, pipeline: Pipeline) -> None:
    get = partial(router.get, tags=[Key.ADMIN])
    post = partial(router.post, tags=[Key.ADMIN])
    fleet = pipeline.fleet

    @post(
        "/abort_request",
        responses=replies(shapes.Aborted),
        openapi_extra=describe_body(AbortRequest),
    )
    async def abort_request(request: Request) -> Json:
        """End requests that this gateway is serving, each with an error."""
        body = await read_body(request, partial(parse, AbortRequest))
        if not (body.rid or body.abort_all):
            raise invalid("rid", "give the id of a request, or abort_all")
        return {"aborted": pipeline.abort(None if body.abort_all else body.rid)}

    @post("/set_role", responses=replies(shapes.RoleTaken), openapi_extra=describe_body(SetRole))
    async def set_role(request: Request) -> Json:
        """Change a worker's role. It keeps its cache, and finishes the requests that it has."""
        body = await read_body(request, partial(parse, SetRole))
        await fleet.roles.change(body.worker, body.role)
        return {"worker": body.worker, "role": body.role}

    @post("/flush_cache", responses=replies(shapes.Flushed))
    @post("/reset_prefix_cache", include_in_schema=False)
    @get("/flush_cache", include_in_schema=False)
    async def flush_cache() -> Json:
        """Drop the cached pages that no request is using, on every worker."""
        return {"flushed_pages": await fleet.flush()}

    def adapter_reply(problems: dict[str, str]) -> Json:
        paths = {name: entry.path for name, entry in fleet.adapters.current().items()}
        return {"success": True, "loaded_adapters": paths, "problems": problems}

    @post(
        "/load_lora_adapter",
        responses=replies(shapes.Adapters),
        openapi_extra=describe_body(LoadAdapter),
    )
    @post("/v1/load_lora_adapter", include_in_schema=False)
    async def load_lora_adapter(request: Request) -> Json:
        """Load a LoRA adapter on every worker."""
        body = await read_body(request, partial(parse, LoadAdapter))
        if body.lora_name in ("default", pipeline.model_name, *pipeline.model_aliases):
            raise invalid("lora_name", "this name stands for the model itself")
        return adapter_reply(await fleet.adapters.load(body.lora_name, body.lora_path))

    @post(
        "/unload_lora_adapter",
        responses=replies(shapes.Adapters),
        openapi_extra=describe_body(UnloadAdapter),
    )
    @post("/v1/unload_lora_adapter", include_in_schema=False)
    async def unload_lora_adapter(request: Request) -> Json:
        """Unload a LoRA adapter from every worker."""
        body = await read_body(request, partial(parse, UnloadAdapter))
        return adapter_reply(await fleet.adapters.unload(body.lora_name))


def _add_reports(router: APIRouter, pipeline: Pipeline, history: History) -> None:
    get = partial(router.get, tags=[Key.ADMIN])
    fleet = pipeline.fleet
    capacity = pipeline.capacity
    worker_registry = CollectorRegistry()
    worker_registry.register(WorkerMetrics(fleet.infos))

    @get("/server_history", responses=replies(shapes.ServerHistory))
    async def server_history() -> Json:
        """Give this gateway's latency and hit rate over the last five minutes."""
        return {"points": [point._asdict() for point in history.points]}

    @get("/server_info", responses=replies(shapes.ServerInfo))
    @get("/get_server_info", include_in_schema=False)
    async def server_info() -> Json:
        """Describe the gateway's load and each of its workers."""
        await fleet.refresh()
        workers = sorted(fleet.workers.values(), key=_prefill_first)
        return {
            "model": pipeline.model_name,
            "version": VERSION,
            "requests_in_flight": capacity.num_choices,
            "queued_tokens": capacity.num_queued_tokens,
            "advice": fleet.roles.advice(),
            "recent": history.recent()._asdict(),
            "workers": [_describe(worker) for worker in workers if worker.info],
            "unavailable_workers": [_describe(worker) for worker in workers if not worker.info],
        }

    @get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Give the Prometheus metrics of the gateway and of all its workers."""
        await fleet.refresh()
        text = generate_latest(pipeline.metrics.registry) + generate_latest(worker_registry)
        return Response(text, media_type=METRICS_TYPE)


def _prefill_first(worker: WorkerClient) -> tuple[bool, str]:
    return worker.role == "decode", worker.address


def _describe(worker: WorkerClient) -> Json:
    """Return a worker's entry in `/server_info`."""
    info = worker.info
    if not info:
        return {"role": worker.role, "address": worker.address, "problem": worker.problem}
    adapters = {entry.name: entry.problem or entry.digest for entry in info.adapters if entry.path}
    return {
        "role": worker.role,
        "address": worker.address,
        "adapters": adapters,
        "pid": info.pid,
        "draining": info.draining,
        "max_length": info.max_length_tokens,
        "pages": fields_of(info.pages),
        "state_pages": fields_of(info.state_pages),
        "load": fields_of(info.load),
        "totals": fields_of(info.totals),
        "transfers": fields_of(info.transfers),
        "timing": fields_of(info.timing),
        "rates": fields_of(info.rates),
        "tiers": fields_of(info.tiers),
        "target_itl_ms": 1e3 * info.target_gap_seconds,
        "max_running_requests": info.max_running_requests,
        "chunked_prefill_size": info.chunk_tokens,
        "page_size": info.page_size_tokens,
        "page_bytes": info.page_bytes,
    }
