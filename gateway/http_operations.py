"""The HTTP routes for those who run the server."""

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, generate_latest

from splitserve.errors import UnavailableError
from splitserve.gateway.link import WorkerLink
from splitserve.gateway.openai_logprobs import Json
from splitserve.gateway.pipeline import Pipeline
from splitserve.probes import METRICS_TYPE
from splitserve.version import VERSION
from splitserve.wire import fields_of
from splitserve.worker_metrics import WorkerMetrics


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


def _describe(link: WorkerLink) -> Json:
    description: Json = {"role": link.role, "address": link.address}
    if not (info := link.info):
        return description | {"problem": link.problem}
    groups = {
        name: fields_of(getattr(info, name)) for name in ("pages", "load", "totals", "transfers")
    }
    own = {"pid": info.pid, "draining": info.draining, "max_length": info.max_length_tokens}
    return description | own | groups
