"""The flags for a server's keys and certificates, and for where its workers are exposed."""

import argparse
import json
import re
from typing import Any

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import ServerCommand
from splitserve.config import GatewayConfig
from splitserve.errors import StartupError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_TENANT = re.compile(r"[\w.-]{1,64}=\S+", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class _AddOrigins(argparse.Action):
    """Adds the origins in each of the flag's values to one flat list."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        added = [origin for origins in values for origin in origins]
        namespace.allowed_origins = [*(namespace.allowed_origins or ()), *added]


def add_flags(parser: argparse.ArgumentParser, command: ServerCommand) -> None:
    """Add the group "Security"."""
    group = parser.add_argument_group(
        "Security",
        "Other users of a machine can read its command lines, so prefer the environment variable"
        " for a key or a token.",
    )
    if command.runs_gateway:
        _add_gateway_flags(group)
    group.add_argument(
        "--cluster-token",
        metavar="TOKEN",
        help=explain(
            "Make workers require this token of the gateways and workers that call them. Every"
            " process of a deployment needs the same one.",
            default="the variable SPLITSERVE_CLUSTER_TOKEN, or else no token",
        ),
    )
    group.add_argument(
        "--cluster-tls",
        metavar="FOLDER",
        help=explain(
            "Use mutual TLS for the calls between gateways and workers, with tls.crt, tls.key and"
            " ca.crt from this folder. The certificate needs the DNS name splitserve. KV cache"
            " transfers are not covered.",
            default="no TLS",
        ),
    )
    if command.runs_workers:
        _add_worker_flags(group)


def _add_gateway_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--api-key",
        metavar="KEY",
        help=explain(
            'Require clients to send this key, as "Authorization: Bearer KEY", for everything but'
            " health and readiness checks. If you give several, each is a tenant.",
            default="the variable SPLITSERVE_API_KEY, or else no key",
        ),
    )
    group.add_argument(
        "--tenants",
        nargs="+",
        action="extend",
        metavar="NAME=KEY",
        help=explain(
            "Take these keys too. Under overload, each tenant gets an equal share of the tokens."
            " Metrics show the names.",
            default="the variable SPLITSERVE_TENANTS, with spaces between the pairs, or else none",
        ),
    )
    group.add_argument(
        "--isolate-tenants",
        action="store_true",
        help=explain(
            "Give each tenant a prefix cache of its own, so that the speed of a reply cannot show"
            " what another has sent.",
            default="off",
        ),
    )
    group.add_argument(
        "--schedule-low-priority-values-first",
        action="store_true",
        help=explain(
            "Run the requests with the lowest priority field first, as vLLM does.",
            default="off, so the highest go first, as in SGLang",
        ),
    )
    group.add_argument(
        "--admin-api-key",
        metavar="KEY",
        help=explain(
            "Require this key instead of the API key for /server_info, /metrics, /flush_cache,"
            " /set_role, and loading or unloading adapters.",
            default="the variable SPLITSERVE_ADMIN_API_KEY, or else the first API key",
        ),
    )
    group.add_argument(
        "--ssl-certfile",
        metavar="FILE",
        help=explain(
            "Serve HTTP and gRPC over TLS, with the certificate chain in this PEM file. It needs"
            " --ssl-keyfile.",
            default="no TLS",
        ),
    )
    group.add_argument(
        "--ssl-keyfile",
        metavar="FILE",
        help=explain(
            "Read the unencrypted private key for --ssl-certfile from this PEM file.",
            default="none",
        ),
    )
    group.add_argument(
        "--allowed-origins",
        nargs="+",
        action=_AddOrigins,
        type=_origins,
        metavar="ORIGIN",
        help=explain(
            "Let web pages from these origins, such as https://app.example.com, call the HTTP API"
            " from a browser (CORS). Give '*' for every origin. A JSON list works too.",
            default="none",
        ),
    )
    group.add_argument(
        "--escape-special-tokens",
        action="store_true",
        help=explain(
            "Keep what clients send in messages and tools as text, even where it spells a token"
            " such as <|im_start|>, so that it cannot forge a turn. Prompts that are plain text or"
            " token ids keep their tokens.",
            default="off",
        ),
    )


def check_tenants(config: GatewayConfig) -> None:
    """Refuse tenants that cannot be told apart. No error quotes a key."""
    pairs = (config.tenants or "").split()
    if not all(map(_TENANT.fullmatch, pairs)):
        raise StartupError(
            "--tenants takes NAME=KEY, where a name is up to 64 letters, digits, dots and dashes"
        )
    keys = config.tenant_keys
    if len(set(keys.values())) != len(pairs) + bool(config.api_key):
        raise StartupError(
            "--tenants: each needs a name and a key of its own, and --api-key is named default"
        )
    if pairs and not (config.api_key or config.admin_api_key):
        raise StartupError("--tenants needs --admin-api-key, or --api-key, for the admin routes")
    if config.isolate_tenants and not pairs:
        raise StartupError("--isolate-tenants needs --tenants, or several keys in --api-key")


def _add_worker_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help=explain(
            "Let a worker with no cluster token listen beyond loopback, where anyone who reaches"
            " it can use it.",
            default="off",
        ),
    )
    group.add_argument(
        "--transfer-interface",
        metavar="NAMES",
        help=explain(
            "Move the KV cache between workers over these network devices, with commas between"
            " them, such as eth1 or mlx5_0:1. This traffic has no authentication or encryption, so"
            " keep that network private.",
            default="the variable UCX_NET_DEVICES, or else the device that has the worker's"
            " address",
        ),
    )


def _origins(text: str) -> list[str]:
    """Return the origins in a JSON list, or in text that has commas between them."""
    if not text.lstrip().startswith("["):
        return [_origin(item) for item in text.split(",")]
    try:
        return [_origin(str(item)) for item in json.loads(text)]
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(
            "it is not a JSON list, such as '[\"https://app.example.com\"]'"
        ) from None


def _origin(text: str) -> str:
    """Return an origin as a browser would send it, since the two are compared as text."""
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not '*' or an origin, which is SCHEME://HOST[:PORT] with no path"
        )
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))
