"""Serves the files in `static`. They hold no data, so only the calls that they make take a key."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from splitserve.gateway.api.http.app import Routes
from splitserve.gateway.api.http.policy import Key

_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # A browser then runs and loads nothing but these files, whatever a model writes.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
    "vary": "accept",
}


def create_routes() -> Routes:
    """Return the routes of the two pages, and one for each file that they load."""
    router = APIRouter(tags=[Key.NONE], include_in_schema=False)
    senders = {
        file.name: _sender(file.name, file.read_bytes())
        for file in (files(__package__) / "static").iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }

    @router.api_route("/", methods=["GET", "HEAD"])
    async def console(request: Request) -> Response:
        """Give a browser the console. For a load balancer, this is a health check."""
        if "text/html" in request.headers.get("accept", ""):
            return await senders["console.html"]()
        return JSONResponse({"status": "ok"}, headers={"vary": "accept"})

    router.add_api_route("/docs", senders["docs.html"])
    for name, sender in senders.items():
        if not name.endswith(".html"):
            router.add_api_route(f"/static/{name}", sender)
    return Routes(router, body_classes=[])


def _sender(name: str, content: bytes) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)

    return send
