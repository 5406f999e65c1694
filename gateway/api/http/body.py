"""Reading a request's body, and describing it in the OpenAPI document."""

import asyncio
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

import orjson
from fastapi import Request
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from splitserve.errors import InvalidRequestError
from splitserve.gateway.schema.base import invalid

T = TypeVar("T")

_MAX_BODY_BYTES = 32 << 20
_SMALL_BODY_BYTES = 64 << 10
# Parsing holds the GIL, for a time that goes with the number of values and not of bytes.
_MAX_COMMAS, _MAX_BRACKETS = 2_000_000, 250_000
_REFERENCE = "#/components/schemas/{model}"


async def read(request: Request, validate: Callable[[object], T]) -> T:
    too_large = InvalidRequestError(f"the request is larger than {_MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _MAX_BODY_BYTES:
            raise too_large
    if len(body) <= _SMALL_BODY_BYTES:
        return validate(_decode(body))
    return await asyncio.to_thread(lambda: validate(_decode(body)))


def describe(*kinds: type[BaseModel]) -> dict[str, Any]:
    """A route's part of the document. Routes read their own bodies, so FastAPI cannot tell."""
    choices = [{"$ref": _REFERENCE.format(model=kind.__name__)} for kind in kinds]
    content = {"application/json": {"schema": {"anyOf": choices}}}
    return {"requestBody": {"required": True, "content": content}}


def components(*kinds: type[BaseModel]) -> dict[str, Any]:
    _, whole = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_REFERENCE)
    return dict(whole["$defs"])


def _decode(body: bytearray) -> object:
    text = body.removeprefix(b"\xef\xbb\xbf")
    if text.count(b",") > _MAX_COMMAS or text.count(b"[") + text.count(b"{") > _MAX_BRACKETS:
        limits = f"{_MAX_COMMAS} commas, or {_MAX_BRACKETS} opening brackets"
        raise InvalidRequestError(f"the request has more than {limits}")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        # Python's own json module writes NaN, so callers do send it, and want to know where.
        with contextlib.suppress(ValueError, RecursionError):
            _refuse_non_finite(json.loads(text[: 16 * _SMALL_BODY_BYTES]), ())
        raise InvalidRequestError(f"the request is not valid JSON: {error}") from error


def _refuse_non_finite(value: object, path: tuple[object, ...]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        field = ".".join(map(str, path)).encode(errors="replace").decode()
        raise invalid(field, "must be a finite number")
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_non_finite(member, (*path, key))
