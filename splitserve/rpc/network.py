"""Addresses, ports and gRPC settings that every role shares."""

import errno
import ipaddress
import socket
from collections.abc import Sequence

import grpc
import psutil

from splitserve.errors import StartupError

_MESSAGE_BYTES = 64 << 20
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # A long prompt's scores come in one message.
    ("grpc.enable_http_proxy", 0),
    # gRPC's own backoff grows to two minutes, and a restarted worker would sit unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: str) -> tuple[str, int]:
    """Split HOST:PORT, where an IPv6 host may be in brackets. Raise ValueError for other text."""
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def address_toward(host: str) -> str | None:
    """Our own, on the route to a host. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def interface_of(host: str) -> str | None:
    wanted = {each[4][0] for each in socket.getaddrinfo(host, None)}
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if wanted & {a.address for a in own}), None)


def reachable(host: str) -> str:
    """Where a local client finds a server that is bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int, flag: str) -> socket.socket:
    """A bound socket. Until it listens it only reserves the port: a server can still bind it."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} on {host} is busy: choose another with {flag}"
            ) from error
        raise StartupError(f"cannot listen on {address(host, port)}: {error.strerror}") from error
    return bound


def grpc_server(
    host: str,
    port: int,
    flag: str,
    guard: grpc.aio.ServerInterceptor,
    tls: grpc.ServerCredentials | None,
    more_options: Sequence[tuple[str, int]] = (),
) -> tuple[grpc.aio.Server, int]:
    """A server that has not been started, and its port."""
    # With gRPC's default, a second server on a busy port would silently take half its traffic.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", _MESSAGE_BYTES)]
    server = grpc.aio.server(interceptors=[guard], options=[*options, *more_options])
    with bind(host, port, flag) as reservation:
        port = reservation.getsockname()[1]
        try:
            if tls:
                server.add_secure_port(address(host, port), tls)
            else:
                server.add_insecure_port(address(host, port))
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address(host, port)}: see {flag}") from error
    return server, port
