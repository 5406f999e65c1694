"""`splitserve chat`: a conversation in the terminal."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from splitserve.cli import settings
from splitserve.client import Client, Message
from splitserve.errors import SplitserveError, StartupError, UnavailableError
from splitserve.rpc import network


def chat(args: argparse.Namespace) -> None:
    address = network.address(args.host, settings.grpc_port(args))
    opening = [Message(role="system", content=args.system)] if args.system else []
    with Client(address, api_key=settings.secret(args, "api_key"), tls=args.tls) as client:
        try:
            model = client.model_info().name
        except UnavailableError as error:
            raise StartupError(f"no server is ready at {address}: run splitserve serve") from error
        print(
            f"{model}. Ctrl-C cuts an answer short, /clear forgets, Ctrl-D leaves.", file=sys.stderr
        )
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, Message(role="user", content=line)]
            try:
                history = [*asked, Message(role="assistant", content=_answer(client, asked, args))]
            except SplitserveError as error:
                print(f"error: {error}", file=sys.stderr)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _answer(client: Client, messages: list[Message], args: argparse.Namespace) -> str:
    text = ""
    chunks = client.stream(messages, temperature=args.temperature, max_tokens=args.max_tokens)
    with contextlib.closing(chunks), contextlib.suppress(KeyboardInterrupt):
        for chunk in chunks:
            text += chunk.text
            print(chunk.text, end="", flush=True)
    print()
    return text
