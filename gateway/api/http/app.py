"""Makes the FastAPI app, and its OpenAPI document, from the routes of each dialect."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.errors import error_response, openai_error
from splitserve.gateway.api.http.policy import ErrorWriter, Key, RoutePolicy
from splitserve.gateway.api.http.shapes import ErrorReply
from splitserve.version import VERSION

_SCHEMA_REFERENCE = "#/components/schemas/{model}"


class Routes(NamedTuple):
    """A group of routes. The docstrings of their functions appear in the OpenAPI document."""

    router: APIRouter
    body_classes: Sequence[type[BaseModel]]  # all that the routes give to `describe_body`
    write_error: ErrorWriter = openai_error

    def policies(self) -> dict[str, RoutePolicy]:
        """Return what each route declares, by its path."""
        return {
            route.path.rstrip("/"): RoutePolicy(
                key=next((tag for tag in route.tags if isinstance(tag, Key)), Key.API),
                write_error=self.write_error,
            )
            for route in self.router.routes
            if isinstance(route, APIRoute)
        }


def create_app(*groups: Routes) -> FastAPI:
    """Return the app that serves these routes. Its `state.policies` are for the middleware."""
    # FastAPI's own telemetry is off, because its spans quote errors, which may quote a prompt.
    telemetry: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(
        title="splitserve",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        telemetry=telemetry,
        responses={"default": {"model": ErrorReply, "description": "The request has failed."}},
    )
    for error_class in (SplitserveError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, error_response)
    app.state.policies = {}
    for group in groups:
        app.include_router(group.router)
        app.state.policies |= group.policies()
    _, body_schemas = models_json_schema(
        [(body_class, "validation") for group in groups for body_class in group.body_classes],
        ref_template=_SCHEMA_REFERENCE,
    )
    components = app.openapi().setdefault("components", {})
    reply_schemas = components.get("schemas", {})
    assert reply_schemas.keys().isdisjoint(body_schemas.get("$defs", {}))
    components["schemas"] = reply_schemas | body_schemas.get("$defs", {})
    return app


def describe_body(*body_classes: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route whose body may be of any one of these classes.

    Routes read their own bodies, so FastAPI cannot tell this from their signatures.
    """
    references = [
        {"$ref": _SCHEMA_REFERENCE.format(model=body_class.__name__)} for body_class in body_classes
    ]
    content = {"application/json": {"schema": {"anyOf": references}}}
    return {"requestBody": {"required": True, "content": content}}
