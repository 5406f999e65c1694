"""Fetches /server_info from the gateway that a command's flags name."""

import argparse
from typing import Any, TypeAlias

from splitserve.cli import settings
from splitserve.client.http import fetch_json, root_url, tls_for
from splitserve.errors import AuthenticationError, StartupError
from splitserve.rpc import network

Json: TypeAlias = dict[str, Any]
_TIMEOUT_SECONDS = 5


def fetch_server_info(args: argparse.Namespace) -> Json:
    """Return the gateway's description of itself and of its workers."""
    scheme = "https" if args.tls else "http"
    server_url = args.url or f"{scheme}://{network.address(args.host, args.port)}"
    if args.tls and not tls_for(server_url, args.tls):
        raise StartupError("--tls needs an https:// URL")
    url = f"{root_url(server_url)}/server_info"
    key = settings.secret(args, "admin_api_key") or settings.secret(args, "api_key")
    try:
        info: Json = fetch_json(url, key, tls=args.tls, seconds=_TIMEOUT_SECONDS)
    except AuthenticationError as error:
        raise StartupError(f"{url} answers 401: give --admin-api-key, or --api-key") from error
    if not isinstance(info, dict) or not isinstance(info.get("workers"), list):
        raise StartupError(f"{url} is not of a splitserve gateway")
    return info
