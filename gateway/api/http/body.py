"""Reads a request's JSON body, within limits on its size, and charges the request for it."""

import codecs
import contextlib
import json
import math
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import orjson
from fastapi import Request

from splitserve.errors import InvalidRequestError
from splitserve.gateway import budget
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.images import text_bytes
from splitserve.gateway.schema.json_values import JsonSize, load_json

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

_MAX_BODY_BYTES = 32 << 20
_INFLATE_BYTES = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_MAX_DIAGNOSED_BYTES = 1 << 20  # of an invalid body, which is parsed again to explain the error
# Parsing holds the GIL, for a time that grows with the number of values and not of bytes.
_MAX_COMMAS = 2_000_000
_MAX_BRACKETS = 250_000


class _UnknownEncodingError(InvalidRequestError):
    http_status = 415


async def read_body(request: Request, validate: Callable[[object], T]) -> T:
    """Read and decode a request's JSON body, and return what `validate` makes of it in a thread."""
    account = budget.current_account()
    _check_size(int(request.headers.get("content-length", 0)))
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise _UnknownEncodingError(
            f"the Content-Encoding {encoding[:50]!r} is not supported: use gzip"
        )
    body = bytearray()
    time_slice = budget.TimeSlice()
    async for data in request.stream():
        _check_size(len(body) + len(data))
        account.charge(len(data), "its body")
        body += data
        await time_slice.yield_if_over()
    if encoding != "identity":
        body = await budget.run_in_thread(partial(_inflate, body))
    account.expect_work_on(text_bytes(body))
    result = await budget.run_in_thread(lambda: validate(_decode(body)), may_hold_gil=True)
    account.refund(len(body))
    return result


def _check_size(num_bytes: int) -> None:
    if num_bytes > _MAX_BODY_BYTES:
        raise InvalidRequestError(f"the request is larger than {_MAX_BODY_BYTES >> 20} MiB")


def _inflate(compressed: bytearray) -> bytearray:
    """Decompress a body a part at a time, so that it stops at the limits."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    body = bytearray()
    remaining = bytes(compressed)
    try:
        while part := inflater.decompress(remaining, _INFLATE_BYTES):
            _check_size(len(body) + len(part))
            budget.charge(len(part), "its body")
            budget.checkpoint()
            body += part
            remaining = inflater.unconsumed_tail
    except zlib.error as error:
        raise InvalidRequestError(f"the request cannot be decompressed: {error}") from error
    if not inflater.eof:
        raise InvalidRequestError("the request cannot be decompressed: it is cut short")
    return body


def _decode(body: bytearray) -> object:
    if body.startswith(codecs.BOM_UTF8):
        body[: len(codecs.BOM_UTF8)] = b" " * len(codecs.BOM_UTF8)
    size = JsonSize.of(body)
    if size.num_commas > _MAX_COMMAS or size.num_brackets > _MAX_BRACKETS:
        limits = f"{_MAX_COMMAS} commas, or {_MAX_BRACKETS} opening brackets"
        raise InvalidRequestError(f"the request has more than {limits}")
    try:
        return load_json(body, size)
    except orjson.JSONDecodeError as error:
        # Python's own json module writes NaN, so callers do send it, and want to know where.
        with contextlib.suppress(ValueError, RecursionError):
            path = _find_non_finite(json.loads(body[:_MAX_DIAGNOSED_BYTES]))
            if path is not None:
                # A key may hold a lone surrogate, which the reply could not encode.
                field = ".".join(path).encode(errors="replace").decode()
                raise invalid(field, "must be a finite number") from error
        raise InvalidRequestError(
            f"the request is not valid JSON: {error}", code="invalid_json"
        ) from error


def _find_non_finite(value: object) -> list[str] | None:
    """Return the keys that lead to the first NaN or infinity within a value, if there is one."""
    budget.checkpoint()
    members: Iterable[tuple[object, object]] = ()
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    elif isinstance(value, float) and not math.isfinite(value):
        return []
    for key, member in members:
        if (path := _find_non_finite(member)) is not None:
            return [str(key), *path]
    return None
