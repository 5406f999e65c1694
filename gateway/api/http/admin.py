"""The HTTP routes for those who run the server."""

from functools import partial

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, generate_latest
from pydantic import Field

from splitserve.errors import UnavailableError
from splitserve.gateway.api.http import body as http_bodies
from splitserve.gateway.api.http.body import describe
from splitserve.gateway.api.openai.logprobs import Json
from splitserve.gateway.cluster.worker_client import WorkerClient
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.schema.base import StrictModel, invalid, parse
from splitserve.observability.metrics import WorkerMetrics
from splitserve.observability.probes import METRICS_TYPE
from splitserve.rpc.wire import fields_of
from splitserve.version import VERSION


class UnloadAdapter(StrictModel):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapter(UnloadAdapter):
    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")

    @classmethod
    def is_inert(cls, name: str, value: object) -> bool:
        return name == "pinned"  # Every adapter stays loaded.


BODIES = LoadAdapter, UnloadAdapter


def create_router(pipeline: Pipeline) -> APIRouter:
    router, fleet, capacity = APIRouter(), pipeline.fleet, pipeline.capacity
    of_workers = CollectorRegistry()
    of_workers.register(WorkerMetrics(fleet.infos))

    @router.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/ready")
    async def ready() -> Json:
        if not pipeline.ready:
            raise UnavailableError("draining" if capacity.draining else "no decode worker is ready")
        return {"status": "ready"}

    @router.post("/flush_cache")
    @router.get("/flush_cache", include_in_schema=False)
    async def flush_cache() -> Json:
        return {"flushed_pages": await fleet.flush()}

    def adapters_after(problems: dict[str, str]) -> Json:
        paths = {name: entry.path for name, entry in fleet.adapters.current().items()}
        return {"success": True, "loaded_adapters": paths, "problems": problems}

    @router.post("/load_lora_adapter", openapi_extra=describe(LoadAdapter))
    async def load_lora_adapter(request: Request) -> Json:
        body = await http_bodies.read(request, partial(parse, LoadAdapter))
        if body.lora_name in ("default", pipeline.model_name):
            raise invalid("lora_name", "this name stands for the model itself")
        return adapters_after(await fleet.adapters.load(body.lora_name, body.lora_path))

    @router.post("/unload_lora_adapter", openapi_extra=describe(UnloadAdapter))
    async def unload_lora_adapter(request: Request) -> Json:
        body = await http_bodies.read(request, partial(parse, UnloadAdapter))
        return adapters_after(await fleet.adapters.unload(body.lora_name))

    @router.get("/server_info")
    @router.get("/get_server_info", include_in_schema=False)
    async def server_info() -> Json:
        await fleet.refresh()
        links = sorted(fleet.links.values(), key=lambda link: (link.role == "decode", link.address))
        return {
            "model": pipeline.model_name,
            "version": VERSION,
            "requests_in_flight": capacity.choices,
            "queued_tokens": capacity.queued_tokens,
            "workers": [_describe(link) for link in links if link.info],
            "unavailable_workers": [_describe(link) for link in links if not link.info],
        }

    @router.get("/metrics")
    async def metrics() -> Response:
        await fleet.refresh()
        text = generate_latest(pipeline.metrics.registry) + generate_latest(of_workers)
        return Response(text, media_type=METRICS_TYPE)

    return router


def _describe(link: WorkerClient) -> Json:
    description: Json = {"role": link.role, "address": link.address}
    if not (info := link.info):
        return description | {"problem": link.problem}
    groups = {
        name: fields_of(getattr(info, name)) for name in ("pages", "load", "totals", "transfers")
    }
    own = {"pid": info.pid, "draining": info.draining, "max_length": info.max_length_tokens}
    adapters = {each.name: each.problem or each.digest for each in info.adapters if each.path}
    return description | {"adapters": adapters} | own | groups
