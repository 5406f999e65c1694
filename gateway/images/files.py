"""Gets the bytes of an image's file. Nothing here opens a local path."""

import asyncio
import base64
import urllib.parse
from collections.abc import Collection
from functools import partial

import aiohttp
from yarl import URL

from splitserve.errors import InvalidRequestError, first_line
from splitserve.gateway import budget
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.images import ImageSource

MAX_FILE_BYTES = 20 << 20
FETCH_SECONDS = 15.0  # for one file, with its redirects
_MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192
_REDIRECT_STATUSES = 301, 302, 303, 307, 308
_HEADERS = {"User-Agent": "splitserve", "Accept-Encoding": "identity"}


async def read_file(source: ImageSource, allowed_hosts: Collection[str]) -> bytes:
    """Return an image's bytes, and charge for them. Each allowed host is HOST or HOST:PORT."""
    if source.url[:5].lower() == "data:":
        return await budget.run_in_thread(partial(_read_data_url, source))
    try:
        return await _fetch(source, allowed_hosts)
    except TimeoutError as error:
        raise invalid(source.path, f"was not fetched within {FETCH_SECONDS:g} s") from error
    except InvalidRequestError:
        raise
    except (aiohttp.ClientError, ValueError) as error:
        raise invalid(source.path, f"cannot be fetched: {first_line(error):.200}") from error


def _read_data_url(source: ImageSource) -> bytes:
    """Return the file in a data: URL. Its type is told by its content, whatever the URL says."""
    _check_size(source, len(source.url) // 2)  # Spare the work for one that is far too large.
    with budget.holding(3 * len(source.url), "its images"):
        header, _, payload = source.url.partition(",")
        if not header.lower().endswith(";base64"):
            raise invalid(source.path, "must be like data:image/png;base64,DATA")
        try:
            # This takes both of base64's alphabets. Some clients leave the padding out.
            data = base64.urlsafe_b64decode(urllib.parse.unquote(payload) + "==")
        except ValueError as error:
            raise invalid(source.path, "is not valid base64") from error
    _check_size(source, len(data))
    budget.charge(len(data), "its images")
    return data


async def _fetch(source: ImageSource, allowed_hosts: Collection[str]) -> bytes:
    if len(source.url) > _MAX_URL_CHARACTERS:
        raise invalid(source.path, "must be a URL, such as data:image/png;base64,DATA")
    url = URL(source.url)
    _check_allowed(source, url, allowed_hosts)
    async with (
        asyncio.timeout(FETCH_SECONDS),
        aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
    ):
        for _ in range(1 + _MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECT_STATUSES:
                    return await _read_response(source, response)
                url = url.join(URL(response.headers.get("Location", "")))
            _check_allowed(source, url, allowed_hosts)
    raise invalid(source.path, f"is redirected more than {_MAX_REDIRECTS} times")


def _check_allowed(source: ImageSource, url: URL, allowed_hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https") or not url.host:
        raise invalid(source.path, "must be a data:, http: or https: URL. No local path is read")
    host = url.host_subcomponent or ""
    names = [f"{host}:{url.port}", *([host] if url.is_default_port() else [])]
    if not any(name in allowed_hosts for name in names):
        reason = f"{names[-1]:.200} is not in --allowed-media-domains, so send a data: URL"
        raise invalid(source.path, reason)


async def _read_response(source: ImageSource, response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise invalid(source.path, f"cannot be fetched: the status is {response.status}")
    _check_size(source, response.content_length or 0)
    data = bytearray()
    async for part in response.content.iter_any():
        _check_size(source, len(data) + len(part))
        budget.charge(len(part), "its images")
        data += part
    return bytes(data)


def _check_size(source: ImageSource, num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise invalid(source.path, f"is larger than {MAX_FILE_BYTES >> 20} MiB")
