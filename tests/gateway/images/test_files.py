"""Data URLs, and fetching from a loopback server of the test's own."""

import asyncio
import base64
import urllib.parse

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from splitserve.errors import InvalidRequestError
from splitserve.gateway.budget import Budget
from splitserve.gateway.images import files
from splitserve.gateway.schema.images import ImageSource

DATA = bytes(range(256)) + b"\xff"


async def read(url, hosts=()):
    with Budget(10**9).open_account():
        return await files.read_file(ImageSource(url, "here"), hosts)


@pytest.mark.parametrize(
    "payload",
    [
        base64.b64encode(DATA).decode(),
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        urllib.parse.quote(base64.b64encode(DATA)),
    ],
    ids=["plain", "lines", "url-safe", "quoted"],
)
def test_base64_as_people_write_it(payload):
    assert asyncio.run(read(f"DATA:text/plain;charset=x;base64,{payload}")) == DATA


def test_no_local_path_is_read(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(DATA)
    for url in str(path), path.as_uri(), f"file://localhost{path}":
        with pytest.raises(InvalidRequestError, match="No local path is read"):
            asyncio.run(read(url, ["localhost"]))


def fetch(path, *, is_allowed=True):
    """Fetch from one server, beside another that is not allowed. Return the result and all hits."""
    hits = []

    async def scenario():
        async def handle(request):
            hits.append((request.url.port == first.port, request.path))
            match request.path:
                case "/moved":
                    raise web.HTTPFound("/file")
                case "/away":
                    raise web.HTTPFound(other.make_url("/file"))
                case "/loop":
                    raise web.HTTPFound("/loop")
                case "/file":
                    return web.Response(body=DATA)
                case "/endless" | "/silent":
                    response = web.StreamResponse()
                    await response.prepare(request)
                    while request.path == "/endless":
                        await response.write(bytes(1 << 20))
                    await is_over.wait()
                    return response
            raise web.HTTPNotFound

        is_over = asyncio.Event()
        async with RawTestServer(handle) as first, RawTestServer(handle) as other:
            hosts = [f"127.0.0.1:{first.port}"] if is_allowed else ["127.0.0.1"]
            try:
                return await read(str(first.make_url(path)), hosts)
            except InvalidRequestError as error:
                return str(error)
            finally:
                is_over.set()

    return asyncio.run(scenario()), hits


def test_an_allowed_host_is_fetched_from_and_may_redirect_to_itself():
    assert fetch("/moved") == (DATA, [(True, "/moved"), (True, "/file")])


def test_no_other_host_or_port_is_contacted():
    message, hits = fetch("/file", is_allowed=False)
    assert "is not in --allowed-media-domains" in message and hits == []
    message, hits = fetch("/away")
    assert "is not in --allowed-media-domains" in message and hits == [(True, "/away")]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/missing", "status is 404"),
        ("/loop", "redirected more"),
        ("/endless", "larger than 20 MiB"),
    ],
)
def test_a_failed_fetch_names_its_cause(path, words):
    message, _ = fetch(path)
    assert message.startswith("here: ") and words in message


def test_a_silent_host_meets_the_deadline(monkeypatch):
    monkeypatch.setattr(files, "FETCH_SECONDS", 0.2)
    assert "was not fetched within 0.2 s" in fetch("/silent")[0]
