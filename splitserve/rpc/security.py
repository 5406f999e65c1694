"""API keys and TLS certificates, both for a gateway's callers and between our own processes."""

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

# Workers are reached by addresses that change, so their certificates all have this one DNS name.
_CLUSTER_NAME = "splitserve"
# Pings end the streams of a peer that is frozen or cut off, and so free what it holds.
_KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
_HANDSHAKE_ROUND_TRIPS = 3  # enough for every version of TLS


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """Return the gRPC metadata or HTTP headers that carry an API key. With no key, return ()."""
    if not key:
        return ()
    return (("authorization", f"Bearer {key}"),)


def is_authorized(authorization: str, key: str | None) -> bool:
    """Return whether an Authorization header has the API key. With no key set, return True."""
    if key is None:
        return True
    scheme, _, presented = authorization.partition(" ")
    # Hashes are compared, so that the time taken tells nothing of the key, not even its length.
    presented_hash = hashlib.sha256(presented.strip().encode()).digest()
    key_hash = hashlib.sha256(key.encode()).digest()
    return hmac.compare_digest(presented_hash, key_hash) and scheme.lower() == "bearer"


class RequireKey(grpc.aio.ServerInterceptor):
    """Refuses every gRPC call that lacks the key.

    `refusal` is the message of the UNAUTHENTICATED error.
    """

    def __init__(self, key: str | None, refusal: str) -> None:
        self._key = key
        self._refusal = refusal

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        authorization = dict(details.invocation_metadata or ()).get("authorization", "")
        if is_authorized(authorization, self._key):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: Any) -> Any:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._refusal)


class Cluster:
    """Makes gRPC channels and servers for our own processes, by --cluster-token and --cluster-tls.

    Every call on such a channel must pass `metadata`, which holds the token.
    """

    def __init__(self, config: RoleConfig) -> None:
        self._token = config.cluster_token
        self.metadata = bearer(config.cluster_token)
        self._client_credentials: grpc.ChannelCredentials | None = None
        self._server_credentials: grpc.ServerCredentials | None = None
        if config.cluster_tls:
            self._load_tls(Path(config.cluster_tls))

    def channel(self, address: str) -> grpc.aio.Channel:
        """Return a new gRPC channel to another of our processes."""
        options: list[tuple[str, int | str]] = [
            *network.CHANNEL_OPTIONS,
            *_KEEPALIVE_OPTIONS,
            # With a connection of its own, a new channel is a new attempt after a partition.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if not self._client_credentials:
            return grpc.aio.insecure_channel(address, options)
        options.append(("grpc.ssl_target_name_override", _CLUSTER_NAME))
        return grpc.aio.secure_channel(address, self._client_credentials, options)

    def server(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        """Return a gRPC server for our other processes, not yet started, and its port."""
        return network.grpc_server(
            host=host,
            port=port,
            flag="--port",
            guard=RequireKey(self._token, "the cluster token is missing or wrong"),
            tls=self._server_credentials,
            more_options=_KEEPALIVE_OPTIONS,
        )

    def _load_tls(self, folder: Path) -> None:
        """Set up mutual TLS, in which one certificate serves as both client and server."""
        chain_path = folder / "tls.crt"
        key_path = folder / "tls.key"
        authority_path = folder / "ca.crt"
        chain, key, authority = _read_certificates(
            "--cluster-tls", chain_path, key_path, authority_path
        )
        _check_membership(chain_path, key_path, authority_path)
        self._client_credentials = grpc.ssl_channel_credentials(
            root_certificates=authority, private_key=key, certificate_chain=chain
        )
        self._server_credentials = grpc.ssl_server_credentials(
            [(key, chain)], root_certificates=authority, require_client_auth=True
        )


def gateway_credentials(certfile: str | None, keyfile: str | None) -> grpc.ServerCredentials | None:
    """Return the TLS credentials of a gateway's public gRPC port, or None if it has no TLS."""
    if not certfile and not keyfile:
        return None
    if not certfile or not keyfile:
        raise StartupError("--ssl-certfile and --ssl-keyfile must be given together")
    chain, key = _read_certificates("--ssl-certfile", Path(certfile), Path(keyfile))
    return grpc.ssl_server_credentials([(key, chain)])


def _read_certificates(flag: str, chain: Path, key: Path, *authorities: Path) -> list[bytes]:
    """Check PEM files, and return their contents in the order given.

    An error names `flag`, the command-line flag that gave the files. They are checked here because
    gRPC would report a bad file only as a port that it cannot bind.
    """
    try:
        contents = [path.read_bytes() for path in (chain, key, *authorities)]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, key, password="")  # Without this, OpenSSL would prompt.
        for authority in authorities:
            context.load_verify_locations(authority)
    except ssl.SSLError as error:
        expected = "PEM files, with an unencrypted key that matches the certificate"
        raise StartupError(f"{flag} needs {expected} ({error.reason or 'not PEM'})") from error
    except OSError as error:
        raise StartupError(f"{flag}: {first_line(error)}") from error
    return contents


def _check_membership(chain: Path, key: Path, authority: Path) -> None:
    """Raise unless our other processes will accept a certificate, by a TLS handshake in memory.

    Without this check, a bad certificate would only look like a peer that does not answer.
    """

    def mutual_tls_context(protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.load_cert_chain(chain, key)
        context.load_verify_locations(authority)
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    to_server = ssl.MemoryBIO()
    to_client = ssl.MemoryBIO()
    client = mutual_tls_context(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
        incoming=to_client, outgoing=to_server, server_hostname=_CLUSTER_NAME
    )
    server = mutual_tls_context(ssl.PROTOCOL_TLS_SERVER).wrap_bio(
        incoming=to_server, outgoing=to_client, server_side=True
    )
    try:
        for _ in range(_HANDSHAKE_ROUND_TRIPS):
            for side in (client, server):
                with contextlib.suppress(ssl.SSLWantReadError):  # It is the other side's turn.
                    side.do_handshake()
    except ssl.SSLError as error:
        reason = getattr(error, "verify_message", error.reason)
        raise StartupError(
            f"--cluster-tls needs a current certificate from ca.crt, with the DNS name"
            f" {_CLUSTER_NAME}, for both clients and servers: {reason}"
        ) from error
