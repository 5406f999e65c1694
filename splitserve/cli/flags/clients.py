"""The flags of the commands that call a splitserve server: `chat`, `top` and `batch`."""

import argparse
import re
from pathlib import Path

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import SERVE
from splitserve.cli.flags.values import COUNT, PORT, number
from splitserve.config import RoleConfig

_DEFAULT_INTERVAL_SECONDS = 1.0
_DEFAULT_CONCURRENCY = 256


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `splitserve chat`."""
    group = parser.add_argument_group("Conversation")
    group.add_argument(
        "--system",
        metavar="TEXT",
        help=explain("Begin the conversation with this system message.", default="none"),
    )
    group.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help=explain(
            "Sample at this temperature. With 0, the likeliest token is always taken.",
            default="the model's own, from its generation_config.json, or else 1",
        ),
    )
    group.add_argument(
        "--max-tokens",
        type=COUNT,
        metavar="TOKENS",
        help=explain(
            "End each answer after at most this many tokens.",
            default="as many as fit in the context",
        ),
    )

    group = parser.add_argument_group("Server")
    _add_address_flags(group)
    group.add_argument(
        "--grpc-port",
        type=PORT,
        metavar="PORT",
        help=explain(
            "Connect to this gRPC port, if the server was given one.", default="--port plus 1"
        ),
    )
    _add_credential_flags(group)


def add_top_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `splitserve top`."""
    parser.add_argument(
        "--interval",
        type=number(float, 0.1, 3600),
        default=_DEFAULT_INTERVAL_SECONDS,
        metavar="SECONDS",
        help=explain(
            "Wait this many seconds between updates. Rates are averages over that time.",
            default=_DEFAULT_INTERVAL_SECONDS,
        ),
    )
    add_admin_flags(parser)


def add_admin_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "Server" of a command that reads a gateway's /server_info."""
    group = parser.add_argument_group("Server")
    _add_address_flags(group)
    group.add_argument(
        "--admin-api-key",
        metavar="KEY",
        help=explain(
            "Send this key, if the server has a separate one for administration.",
            default="the variable SPLITSERVE_ADMIN_API_KEY, or else the API key",
        ),
    )
    _add_credential_flags(group)


def add_batch_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and flags of `splitserve batch`."""
    parser.add_argument(
        "input",
        type=Path,
        help="Read the requests from this file, which has one JSON object on each line, or one JSON"
        " array of them. It is required.",
    )
    parser.add_argument(
        "output",
        type=Path,
        help="Write one result for each request to this file. If the file exists, the answers in it"
        " are kept and the batch resumes. It is required.",
    )
    parser.add_argument(
        "--model",
        "--model-path",
        metavar="NAME_OR_FOLDER",
        help=explain(
            "Start a private server with this model: a Hugging Face name or a folder.",
            default="the first model that a request names",
        ),
    )
    parser.add_argument(
        "--concurrency",
        type=COUNT,
        default=_DEFAULT_CONCURRENCY,
        metavar="N",
        help=explain("Keep this many requests in flight at once.", default=_DEFAULT_CONCURRENCY),
    )
    parser.add_argument(
        "--fail-on-error",
        action="store_true",
        help=explain(
            "Exit with status 1 if any request has failed. The others are still answered.",
            default="off",
        ),
    )

    group = parser.add_argument_group("Using a running server")
    group.add_argument(
        "--url",
        help=explain(
            "Send the requests to the server at this URL, such as http://127.0.0.1:30000.",
            default="none, so a private server is started",
        ),
    )
    _add_credential_flags(group, tls_default="the system's authorities, for an https:// URL")


def _add_address_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--url",
        type=_url,
        help=explain(
            "Connect to the server at this URL, with or without /v1, instead of --host and --port.",
            default="none",
        ),
    )
    group.add_argument(
        "--host",
        default=RoleConfig.host,
        help=explain("Connect to the server at this name or address.", default=RoleConfig.host),
    )
    group.add_argument(
        "--port",
        type=PORT,
        default=SERVE.default_port,
        help=explain(
            "Find the server by this HTTP port, the --port that it was started with.",
            default=SERVE.default_port,
        ),
    )


def _add_credential_flags(group: argparse._ArgumentGroup, tls_default: str = "no TLS") -> None:
    group.add_argument(
        "--api-key",
        metavar="KEY",
        help=explain(
            "Send this API key to the server.",
            default="the variable SPLITSERVE_API_KEY, or else no key",
        ),
    )
    group.add_argument(
        "--tls",
        nargs="?",
        const=True,
        default=False,
        metavar="CA_FILE",
        help=explain(
            "Connect over TLS, and trust the certificate authority in this PEM file. With no file,"
            " the system's authorities are trusted.",
            default=tls_default,
        ),
    )


def _url(text: str) -> str:
    if not re.match(r"(?i)https?://[^/]", text):
        raise argparse.ArgumentTypeError("it must be a URL, such as http://127.0.0.1:30000")
    return text
