"""`splitserve chat`: a conversation in the terminal."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from splitserve.cli import settings
from splitserve.cli.flags.server import grpc_port
from splitserve.client import Client, Message
from splitserve.errors import SplitserveError, StartupError, UnavailableError
from splitserve.rpc import network


def chat(args: argparse.Namespace) -> None:
    """Answer each line of standard input, with the conversation so far as its context."""
    address = network.address(args.host, grpc_port(args))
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
        for line in _read_lines():
            if line == "/clear":
                history = opening
                continue
            messages = [*history, Message(role="user", content=line)]
            try:
                answer = _print_answer(client, messages, args)
            except SplitserveError as error:  # The line that failed stays out of the history.
                print(f"error: {error}", file=sys.stderr)
            else:
                history = [*messages, Message(role="assistant", content=answer)]


def _read_lines() -> Iterator[str]:
    """Yield the lines of standard input that are not blank. On a terminal, show "> " for each."""
    prompt = ""
    if sys.stdin.isatty():
        prompt = "> "
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            line = input(prompt).strip()
            if line:
                yield line


def _print_answer(client: Client, messages: list[Message], args: argparse.Namespace) -> str:
    """Print the answer as it comes, until its end or Ctrl-C, and return what was printed."""
    text = ""
    chunks = client.stream(messages, temperature=args.temperature, max_tokens=args.max_tokens)
    with contextlib.closing(chunks), contextlib.suppress(KeyboardInterrupt):
        for chunk in chunks:
            text += chunk.text
            print(chunk.text, end="", flush=True)
    print()
    return text
