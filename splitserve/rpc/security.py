"""Keys and certificates: for callers of a gateway, and between the roles."""

import contextlib
import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from splitserve.config import RoleConfig
from splitserve.errors import StartupError, first_line
from splitserve.rpc import network

# Workers are reached by addresses that change, so their certificates all have this one name.
_CLUSTER_NAME = "splitserve"
# Pings end the streams of a peer that is frozen or cut off, and so free what it holds.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def is_authorized(authorization: str, key: str | None) -> bool:
    """Hashed first, so that the time taken tells nothing of the key, not even its length."""
    if key is None:
        return True
    scheme, _, offered = authorization.partition(" ")
    digests = (hashlib.sha256(each.encode()).digest() for each in (offered.strip(), key))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"


class RequireKey(grpc.aio.ServerInterceptor):
    """On every call but the standard health checks."""

    def __init__(self, key: str | None, refusal: str) -> None:
        self._key, self._refusal = key, refusal

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        offered = dict(details.invocation_metadata or ()).get("authorization", "")
        if details.method.startswith("/grpc.health.") or is_authorized(offered, self._key):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: Any) -> Any:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._refusal)


class Cluster:
    """How the roles reach and recognise one another."""

    def __init__(self, config: RoleConfig) -> None:
        self._token, self.metadata = config.cluster_token, bearer(config.cluster_token)
        self._as_client: grpc.ChannelCredentials | None = None
        self._as_server: grpc.ServerCredentials | None = None
        if config.cluster_tls:
            files = [Path(config.cluster_tls, name) for name in ("tls.crt", "tls.key", "ca.crt")]
            chain, key, authority = _read_certificates("--cluster-tls", *files)
            _check_membership(*files)
            self._as_client = grpc.ssl_channel_credentials(authority, key, chain)
            self._as_server = grpc.ssl_server_credentials([(key, chain)], authority, True)

    def channel(self, address: str) -> grpc.aio.Channel:
        # With a connection of its own, a new channel is a new attempt after a partition.
        options = [*network.CHANNEL_OPTIONS, *_KEEPALIVE, ("grpc.use_local_subchannel_pool", 1)]
        if not self._as_client:
            return grpc.aio.insecure_channel(address, options)
        named = [*options, ("grpc.ssl_target_name_override", _CLUSTER_NAME)]
        return grpc.aio.secure_channel(address, self._as_client, named)

    def server(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        guard = RequireKey(self._token, "the cluster token is missing or wrong")
        return network.grpc_server(host, port, "--port", guard, self._as_server, _KEEPALIVE)


def front_credentials(certfile: str | None, keyfile: str | None) -> grpc.ServerCredentials | None:
    if not certfile and not keyfile:
        return None
    if not certfile or not keyfile:
        raise StartupError("--ssl-certfile and --ssl-keyfile must be given together")
    chain, key = _read_certificates("--ssl-certfile", Path(certfile), Path(keyfile))
    return grpc.ssl_server_credentials([(key, chain)])


def _read_certificates(flag: str, chain: Path, key: Path, *authorities: Path) -> list[bytes]:
    """gRPC would report a bad file only as a port that it cannot bind."""
    try:
        contents = [path.read_bytes() for path in (chain, key, *authorities)]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, key, password="")
        for authority in authorities:
            context.load_verify_locations(authority)
    except ssl.SSLError as error:
        problem = "PEM files, with an unencrypted key that matches the certificate"
        raise StartupError(f"{flag} needs {problem} ({error.reason or 'not PEM'})") from error
    except OSError as error:
        raise StartupError(f"{flag}: {first_line(error)}") from error
    return contents


def _check_membership(chain: Path, key: Path, authority: Path) -> None:
    """A handshake with ourselves. Between roles, a bad certificate would only look like silence."""
    ends, to_server, to_client = [], ssl.MemoryBIO(), ssl.MemoryBIO()
    for protocol, pipes, name in (
        (ssl.PROTOCOL_TLS_CLIENT, (to_client, to_server), _CLUSTER_NAME),
        (ssl.PROTOCOL_TLS_SERVER, (to_server, to_client), None),
    ):
        context = ssl.SSLContext(protocol)
        context.load_cert_chain(chain, key)
        context.load_verify_locations(authority)
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        ends.append(context.wrap_bio(*pipes, server_side=not name, server_hostname=name))
    try:
        for end in ends * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        raise StartupError(
            f"--cluster-tls needs a current certificate from ca.crt, with the DNS name"
            f" {_CLUSTER_NAME}, for both clients and servers:"
            f" {getattr(error, 'verify_message', error.reason)}"
        ) from error
