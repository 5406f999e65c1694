"""`splitserve batch`: a file of requests to a file of results."""

import argparse
import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
import orjson

from splitserve.cli import settings
from splitserve.cli.batch_files import Item, Results, open_results, read_items
from splitserve.client import http as http_client
from splitserve.client.local_server import LocalServer
from splitserve.errors import StartupError, first_line
from splitserve.observability import progress
from splitserve.rpc.security import bearer

_PATIENCE_SECONDS = 60.0  # with a server that answers no request at all
_RETRY_SECONDS = 0.5
_PASSING = 429, 502, 503


def batch(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.url and (args.serve_flags or args.model):
        raise StartupError(f"--url cannot be combined with {[*args.serve_flags, '--model'][0]}")
    items = read_items(args.input)
    with open_results(args.output, args.input, items) as results:
        for item in items:
            if item.problem:
                error = {"code": "invalid_request", "message": item.problem}
                results.errors[item.id] = item.line(None, error)
        due = [item for item in items if not item.problem and item.id not in results.answers]
        if due:
            with (
                _server(args, items) as (url, key),
                progress.counting("requests", len(items), len(items) - len(due)) as advance,
            ):
                asyncio.run(_Sender(url, results, advance).send_all(due, key, args))
        results.finish()
    counts = f"{len(results.answers)} answered, {len(results.errors)} failed"
    print(f"{counts}: see {args.output}", file=sys.stderr)


@contextlib.contextmanager
def _server(args: argparse.Namespace, items: list[Item]) -> Iterator[tuple[str, str | None]]:
    if args.url:
        yield args.url.rstrip("/").removesuffix("/v1"), settings.secret(args, "api_key")
        return
    named = (item.body["model"] for item in items if item.body.get("model"))
    if not (model := args.model or next(named, None)):
        raise StartupError("no request names a model: give --model or --url")
    server = LocalServer([f"--model={model}", *args.serve_flags])
    try:
        yield server.url, server.api_key
    finally:
        server.stop()


class _Sender:
    def __init__(self, url: str, results: Results, advance: Callable[[], None]) -> None:
        self._url, self._results, self._advance = url, results, advance
        self._heard_at = time.monotonic()

    async def send_all(self, items: list[Item], key: str | None, args: argparse.Namespace) -> None:
        due = iter(sorted(items, key=_prompt))  # Those with a prefix in common run together.

        async def work(session: aiohttp.ClientSession) -> None:
            for item in due:
                self._record(item, *await self._send(session, item))

        async with aiohttp.ClientSession(
            headers={**dict(bearer(key)), "content-type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, ssl=http_client.trusting(args.tls)),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        ) as session:
            await asyncio.gather(*(work(session) for _ in range(args.concurrency)))

    async def _send(self, session: aiohttp.ClientSession, item: Item) -> tuple[int, Any, str]:
        """A fault of the server is no result of a request, so it is never written as one."""
        began = time.monotonic()
        while True:
            try:
                async with session.post(
                    self._url + item.url, data=orjson.dumps(item.body)
                ) as reply:
                    status, text = reply.status, await reply.read()
                cause = f"status {status}: {text.decode(errors='replace'):.300}"
                if status in (401, 403):
                    raise StartupError(f"{self._url} refuses the key: {cause}")
                if status == 429 or status not in _PASSING:
                    self._heard_at = time.monotonic()
                if status not in _PASSING:
                    return status, orjson.loads(text), reply.headers.get("x-request-id", "")
            except aiohttp.InvalidURL:
                raise StartupError("--url must be like http://127.0.0.1:30000") from None
            except orjson.JSONDecodeError:
                raise StartupError(f"{self._url} does not answer in JSON: {cause}") from None
            except (aiohttp.ClientError, OSError) as error:
                cause = first_line(error)
            if time.monotonic() - max(began, self._heard_at) > _PATIENCE_SECONDS:
                raise StartupError(f"{self._url} is unavailable ({cause}): run again to resume")
            await asyncio.sleep(_RETRY_SECONDS)

    def _record(self, item: Item, status: int, body: Any, request_id: str) -> None:
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status == 200:
            self._results.add_answer(item, item.line(response, None))
        else:
            match body:
                case {"error": {"message": str(message)}}:
                    pass
                case _:
                    message = f"the server answered with status {status}"
            code = "invalid_request" if status < 500 else "server_error"
            self._results.errors[item.id] = item.line(response, {"code": code, "message": message})
        self._advance()


def _prompt(item: Item) -> bytes:
    return orjson.dumps([item.body.get(name) for name in ("tools", "messages", "prompt")])
