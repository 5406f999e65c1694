"""Reads a request's JSON body, within limits on its size and on the time that parsing takes."""

import asyncio
import contextlib
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import orjson
from fastapi import Request

from splitserve.errors import InvalidRequestError
from splitserve.gateway.schema.base import invalid

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

_MAX_BODY_BYTES = 32 << 20
_MAX_INLINE_BYTES = 64 << 10  # A larger body is parsed in a thread.
_MAX_DIAGNOSED_BYTES = 1 << 20  # of an invalid body, which is parsed again to explain the error
# Parsing holds the GIL, for a time that grows with the number of values and not of bytes.
_MAX_COMMAS = 2_000_000
_MAX_BRACKETS = 250_000
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


async def read_body(request: Request, validate: Callable[[object], T]) -> T:
    """Read and decode a request's JSON body, and return what `validate` makes of it."""
    too_large = InvalidRequestError(f"the request is larger than {_MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for data in request.stream():
        body += data
        if len(body) > _MAX_BODY_BYTES:
            raise too_large
    if len(body) <= _MAX_INLINE_BYTES:
        return validate(_decode(body))
    return await asyncio.to_thread(lambda: validate(_decode(body)))


def _decode(body: bytearray) -> object:
    text = body.removeprefix(_BYTE_ORDER_MARK)
    if text.count(b",") > _MAX_COMMAS or text.count(b"[") + text.count(b"{") > _MAX_BRACKETS:
        limits = f"{_MAX_COMMAS} commas, or {_MAX_BRACKETS} opening brackets"
        raise InvalidRequestError(f"the request has more than {limits}")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        # Python's own json module writes NaN, so callers do send it, and want to know where.
        with contextlib.suppress(ValueError, RecursionError):
            _refuse_non_finite(json.loads(text[:_MAX_DIAGNOSED_BYTES]), path=())
        raise InvalidRequestError(f"the request is not valid JSON: {error}") from error


def _refuse_non_finite(value: object, path: tuple[object, ...]) -> None:
    """Raise an error that names the first NaN or infinity within a value, if there is one."""
    members: Iterable[tuple[object, object]] = ()
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    elif isinstance(value, float) and not math.isfinite(value):
        # A key may hold a lone surrogate, which the reply could not encode.
        field = ".".join(map(str, path)).encode(errors="replace").decode()
        raise invalid(field, "must be a finite number")
    for key, member in members:
        _refuse_non_finite(member, (*path, key))
