"""`splitserve chat`: a conversation in the terminal."""

import argparse
import contextlib
import sys

from splitserve.cli import settings
from splitserve.cli.chat_input import read_messages
from splitserve.cli.flags.server import grpc_port
from splitserve.client import Client, Message, image_url
from splitserve.errors import InvalidRequestError, SplitserveError, StartupError, UnavailableError
from splitserve.rpc import network

_HELP = """\
Enter       sends the message. A paste is one message, however many lines it has
Alt-Enter   begins a new line
Up, Ctrl-R  recall and search earlier messages
Ctrl-C      cuts an answer short
/image FILE shows the model a picture, with the next message
/clear      forgets the conversation
/exit       leaves, as Ctrl-D does
/help       shows this"""


def chat(args: argparse.Namespace) -> None:
    """Answer each message on standard input, with the conversation so far as its context."""
    address = args.url or network.address(args.host, grpc_port(args))
    opening = [Message(role="system", content=args.system)] if args.system else []
    with Client(address, api_key=settings.secret(args, "api_key"), tls=args.tls) as client:
        try:
            model = client.model_info().name
        except UnavailableError as error:
            raise StartupError(f"no server is ready at {address}: run splitserve serve") from error
        print(f"{model}. /help lists the keys and commands, and Ctrl-D leaves.", file=sys.stderr)
        history = opening
        images: list[str] = []  # URLs
        for text in read_messages():
            if text == "/exit":
                return
            if text == "/help":
                print(_HELP, file=sys.stderr)
            elif text == "/clear":
                history = opening
                images = []
            elif text.partition(" ")[0] == "/image":
                images += _read_image(text.removeprefix("/image").strip())
            else:
                history = _take_turn(client, history, _user_message(text, images), args)
                images = []


def _read_image(name: str) -> list[str]:
    """Return the URL of a file, or print why there is none."""
    try:
        if not name:
            raise InvalidRequestError("/image needs the name of a file")
        return [image_url(name.strip("'\""))]  # A terminal quotes a file that is dropped on it.
    except SplitserveError as error:
        print(f"error: {error}", file=sys.stderr)
        return []


def _user_message(text: str, image_urls: list[str]) -> Message:
    if not image_urls:
        return Message(role="user", content=text)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    return Message(role="user", content=[*images, {"type": "text", "text": text}])


def _take_turn(
    client: Client, history: list[Message], message: Message, args: argparse.Namespace
) -> list[Message]:
    """Answer a message, and return the conversation with both. One that fails is left out."""
    messages = [*history, message]
    try:
        answer = _print_answer(client, messages, args)
    except SplitserveError as error:
        print(f"error: {error}", file=sys.stderr)
        return history
    return [*messages, Message(role="assistant", content=answer)]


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
